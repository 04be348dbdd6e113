"""The four formats, as users name them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from rope_kernels.checks.options import finite, flag, integer, one_of
from rope_kernels.checks.views import show
from rope_kernels.quantization import arithmetic, layouts
from rope_kernels.quantization.tensors import require_dtype, require_scale_shape
from rope_kernels.spec import Layout, Quantizer

MAX_TOKEN_WIDTH = 2**16


class Format(ABC):
    """The base class of the formats, which are frozen and hashable. Values are `[M, W]`, or `[E, M, W]` by expert.

    Examples:
        >>> fp8, y = rk.FP8(), torch.randn(4, 256)
        >>> codes, scales = fp8.quantize(y)
        >>> isinstance(fp8, rk.Format), torch.allclose(fp8.dequantize(codes, scales), y, rtol=1 / 16, atol=1e-4)
        (True, True)
    """

    def allocate(self, shape: Sequence[int], device: torch.device | str | int = "cuda") -> tuple[Tensor, Tensor | None]:
        """Zeroed codes and scales for values of that shape. The scales of `StaticFP8` are `None`.

        Raises:
            TypeError: The shape is no sequence.
            ValueError: The shape has neither two axes nor three, or a width that the format does not take.
        """
        if not isinstance(shape, Sequence):
            raise TypeError(f"shape must be a sequence of sizes, got {shape!r}")
        quantizer = self._for_shape("shape", shape)
        codes = torch.zeros(layouts.codes_shape(quantizer, shape), dtype=layouts.codes_dtype(quantizer), device=device)
        return codes, layouts.new_scales(quantizer, shape, device, zeroed=True)

    def quantize(self, y: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The codes and scales of `y`, in plain PyTorch. An op with `quantize=` gives the same bits.

        Args:
            y: Floating-point values.
            scale: For `StaticFP8` and `NVFP4`, an FP32 tensor of one element, or `[E]`.

        Raises:
            TypeError: A tensor is missing, or has the wrong dtype.
            ValueError: A shape or a device is wrong, or the format has no use for `scale`.
        """
        if not (isinstance(y, Tensor) and y.is_floating_point()):
            raise TypeError(f"y must be a floating-point tensor, got {getattr(y, 'dtype', type(y).__name__)}")
        quantizer = self._for_shape("y", y.shape)
        self._require_scale(scale, y)
        codes, stored = arithmetic.encode(quantizer, y.detach(), scale)
        scales = layouts.new_scales(quantizer, y.shape, y.device, zeroed=True)
        if scales is not None and stored is not None:
            layouts.write(quantizer, scales, stored, padding=False)
        return codes.contiguous(), scales

    def dequantize(self, codes: Tensor, scales: Tensor | None, scale: Tensor | None = None) -> Tensor:
        """The FP32 values that codes and scales stand for. Codes may be by head. Errors are those of `quantize`."""
        require_dtype("codes", codes, layouts.codes_dtype(self._quantizer()))
        if codes.dim() == 3 and isinstance(scales, Tensor) and scales.dim() == 2:
            return torch.unflatten(self.dequantize(codes.flatten(1), scales, scale), 1, (codes.shape[1], -1))
        shape = (*codes.shape[:-1], *(width * (1 + self._quantizer().is_fp4) for width in codes.shape[-1:]))
        quantizer = layouts.for_scales(self._for_shape("codes", shape), scales)
        self._require_scale(scale, codes)
        if not quantizer.has_scales:
            if scales is not None:
                raise ValueError(f"scales must be None for {self}, which takes scale, got {type(scales).__name__}")
            return arithmetic.decode(quantizer, codes, None, scale)
        require_dtype("scales", scales, layouts.scales_dtype(quantizer))
        assert scales is not None
        if scales.shape != (wanted := layouts.scales_shape(quantizer, shape)):
            raise ValueError(f"scales must have shape {show(wanted)}, got {show(scales.shape)}")
        _require_device("scales", scales, codes)
        return arithmetic.decode(quantizer, codes, layouts.read(quantizer, scales, shape), scale)

    @abstractmethod
    def _quantizer(self) -> Quantizer: ...

    def _for_width(self, name: str, width: int) -> Quantizer:
        quantizer = self._quantizer()
        if quantizer.group and width % quantizer.group:
            raise ValueError(f"{name} must be a multiple of {quantizer.group} for {self}, got {width}")
        if quantizer.is_per_token and width > MAX_TOKEN_WIDTH:
            raise ValueError(f"{name} must be at most {MAX_TOKEN_WIDTH} for a scale per token, got {width}")
        return quantizer

    def _for_shape(self, name: str, shape: Sequence[int]) -> Quantizer:
        if len(shape) not in (2, 3) or shape[-1] < 1 or min(shape) < 0:
            raise ValueError(f"{name} must be [rows, width] or [experts, rows, width], got {show(shape)}")
        return self._for_width("the width", shape[-1])

    def _require_scale(self, scale: Tensor | None, values: Tensor) -> None:
        if self._quantizer().takes_scale:
            require_dtype("scale", scale, torch.float32)
            assert scale is not None
            require_scale_shape("scale", scale.shape, values.shape[:-2])
            _require_device("scale", scale, values)
        elif scale is not None:
            raise ValueError(f"scale must be None for {self}, which finds its own scales, got {type(scale).__name__}")


@dataclass(frozen=True)
class StaticFP8(Format):
    """E4M3 codes of y / `scale`, with no scales of its own. It keeps a NaN, and saturates an infinity.

    Examples:
        >>> rk.StaticFP8().quantize(torch.tensor([[3.0, 1000.0]]), torch.tensor([2.0]))[0].float()
        tensor([[  1.5000, 448.0000]])
    """

    def _quantizer(self) -> Quantizer:
        return Quantizer("static")


@dataclass(frozen=True)
class FP8(Format):
    """E4M3 codes, with a scale for each group. MXFP8 is `FP8(32, power_of_two=True, layout="tiled")`.

    Attributes:
        group: The neighbouring values that share a scale: 32, 64, 128, or `None` for a whole row.
        power_of_two: Round each scale up to a power of two, as UE8M0 is.
        floor: The least that a group's largest magnitude counts as, from 1e-30 to 1e30.
        layout: `"rows"` or `"columns"` for FP32 scales. With `power_of_two`, `"packed"` or `"tiled"` for bytes.
            The first two then hold bytes too, in a call whose `scales_out` is uint8.

    Examples:
        >>> codes, scales = rk.FP8(128, layout="columns").allocate((6, 512), "cpu")
        >>> scales.shape, scales.stride()
        (torch.Size([6, 4]), (1, 8))
    """

    group: int | None = 128
    _: KW_ONLY
    power_of_two: bool = False
    floor: float = 1e-10
    layout: Layout = "rows"

    def __post_init__(self) -> None:
        if self.group is not None:
            object.__setattr__(self, "group", one_of("group", integer("group", self.group), (32, 64, 128)))
        object.__setattr__(self, "floor", finite("floor", self.floor))
        if not 1e-30 <= self.floor <= 1e30:
            raise ValueError(f"floor must be from 1e-30 to 1e30, got {self.floor}")
        one_of("layout", self.layout, get_args(Layout))
        if self.group is None and self.layout != "rows":
            raise ValueError(f"layout must be 'rows' for a scale per token, got {self.layout!r}")
        if not flag("power_of_two", self.power_of_two) and self.layout in ("packed", "tiled"):
            raise ValueError(f"layout={self.layout!r} stores exponents alone, so it needs power_of_two=True")

    def _quantizer(self) -> Quantizer:
        return Quantizer("fp8", self.group, self.power_of_two, self.floor, self.layout)


@dataclass(frozen=True, kw_only=True)
class MXFP4(Format):
    """E2M1 codes, two a byte, with a UE8M0 scale for each 32.

    Attributes:
        layout: `"rows"`, `"columns"`, `"packed"` or `"tiled"`.

    Examples:
        >>> [tensor.shape for tensor in rk.MXFP4().quantize(torch.randn(3, 64))]
        [torch.Size([3, 32]), torch.Size([3, 2])]
    """

    layout: Layout = "rows"

    def __post_init__(self) -> None:
        one_of("layout", self.layout, get_args(Layout))

    def _quantizer(self) -> Quantizer:
        return Quantizer("mxfp4", 32, True, 6 * 2.0**-126, self.layout)


@dataclass(frozen=True, kw_only=True)
class NVFP4(Format):
    """E2M1 codes, two a byte, with an E4M3 scale for each 16 and one `scale` over all: y ≈ code × scales × `scale`.

    Attributes:
        layout: `"rows"`, `"columns"`, `"packed"` or `"tiled"`.

    Examples:
        >>> codes, scales = rk.NVFP4().quantize(torch.full((1, 16), 3.0), torch.tensor([0.25]))
        >>> scales.view(torch.float8_e4m3fn).item(), hex(codes[0, 0])
        (2.0, '0x77')
    """

    layout: Layout = "rows"

    def __post_init__(self) -> None:
        one_of("layout", self.layout, get_args(Layout))

    def _quantizer(self) -> Quantizer:
        return Quantizer("nvfp4", 16, layout=self.layout)


def checked_format(quantize: object, name: str, width: int) -> Format | None:
    """Check an op's `quantize` option against the width of a row. `name` is the option that gives that width."""
    if quantize is not None:
        require_format(quantize)._for_width(name, width)
    return quantize  # type: ignore[return-value]


def has_byte_option(quantize: Format | None) -> bool:
    """Whether the format leaves it to each call to have bytes for its scales."""
    return bool(quantize and quantize._quantizer().has_byte_option)


def require_format(quantize: object) -> Format:
    if not isinstance(quantize, Format):
        raise TypeError(f"quantize must be a format such as rk.FP8(), or None, got {quantize!r}")
    return quantize


def format_to_tuple(quantize: Format | None) -> tuple[Any, ...]:
    """A format as five plain values, which torch.compile can guard on and write into a graph."""
    return (None,) * 5 if quantize is None else tuple(require_format(quantize)._quantizer())[:5]


def format_from_tuple(
    kind: str | None, group: int | None, power_of_two: bool, floor: float, layout: Layout
) -> Format | None:
    if kind == "fp8":
        return FP8(group, power_of_two=power_of_two, floor=floor, layout=layout)
    if kind == "static":
        return StaticFP8()
    return None if kind is None else {"mxfp4": MXFP4, "nvfp4": NVFP4}[kind](layout=layout)


def _require_device(name: str, tensor: Tensor, values: Tensor) -> None:
    if tensor.device != values.device:
        raise ValueError(f"{name} must be on {values.device}, as the values are, got {tensor.device}")
