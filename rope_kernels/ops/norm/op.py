"""The norm's options and tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rope_kernels.checks.options import finite, flag, integer, not_negative
from rope_kernels.checks.tensors import Rows, Table, TensorSpec, Weight
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.ops.fused.reference import rms_norm
from rope_kernels.ops.norm.spec import MAX_WIDTH, NormSpec
from rope_kernels.quantization import layouts
from rope_kernels.quantization.formats import Format, checked_format, has_byte_option
from rope_kernels.quantization.reference import quantize_into
from rope_kernels.quantization.tensors import codes_spec, scale_specs
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.forward import Forward
from rope_kernels.spec import Norm


class NormForward(Forward):
    """RMSNorm of each row, with the residual add before it and a quantizer after it, in one launch.

    r is x, or with `residual` it is R(x + residual), which is stored back there. Then
    y = R(r · rsqrt(mean(r²) + eps) · (weight + weight_offset)), in FP32, where R is one rounding to `dtype`.

    Args:
        width: Values in a row, up to 32768.
        eps: Added to the mean of the squares.
        weight_offset: Added to the weight. Gemma's is 1.
        residual: `execute` takes a residual.
        residual_out: With `residual`, `execute` takes a tensor of its own for r, and only reads the residual.
        quantize: A `Format`. The outputs are then its codes and scales of y.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: A value is out of range, or the format does not take the width.

    Examples:
        >>> norm = rk.NormForward(width=4096, residual=True, quantize=rk.FP8()).prepare("cpu")
        >>> (x, residual), weight = torch.randn(2, 4, 4096).bfloat16(), torch.ones(4096).bfloat16()
        >>> codes, scales = rk.FP8().allocate(x.shape, "cpu")
        >>> norm.execute(x, weight=weight, residual=residual, out=codes, scales_out=scales)
    """

    def __init__(
        self,
        *,
        width: int,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        residual: bool = False,
        residual_out: bool = False,
        quantize: Format | None = None,
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        super().__init__(dtype=dtype, alignment=alignment, pdl=pdl)
        self._width = integer("width", width, maximum=MAX_WIDTH)
        self._eps, self._weight_offset = not_negative("eps", eps), finite("weight_offset", weight_offset)
        self._residual, self._residual_out = flag("residual", residual), flag("residual_out", residual_out)
        if residual_out and not residual:
            raise ValueError("residual_out must be False when residual is, got True")
        self._quantize = checked_format(quantize, "width", self._width)

    def execute(
        self,
        x: Tensor,
        *,
        weight: Tensor,
        out: Tensor,
        residual: Tensor | None = None,
        residual_out: Tensor | None = None,
        scales_out: Tensor | None = None,
        scale: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[..., width]`, with one stride between all its rows. With `quantize` it has two axes.
            weight: `[width]`, in `dtype`.
            out: Like `x`, or with `quantize` the codes. It is exactly `x`, or shares no element with another argument.
            residual: With that option, like `x`, and sharing no element with another argument. It is read, and gets r.
            residual_out: With that option, it gets r instead. It is exactly `residual`, or a separate tensor like it.
            scales_out: The scales of a format that has them, in its layout. The format's `allocate` makes both outputs.
            scale: For `StaticFP8` and `NVFP4`, an FP32 tensor of one element.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "x": x, "weight": weight, "out": out, "residual": residual, "residual_out": residual_out,
            "scales_out": scales_out, "scale": scale,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _modes(self) -> list[bool]:
        """Whether `scales_out` is bytes."""
        return [False, True] if has_byte_option(self._quantize) else [False]

    def _mode(self, given: Mapping[str, Any]) -> bool:
        return layouts.are_bytes(given.get("scales_out"))

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        spec, width = self._spec(self._alignment, mode), self._width
        rows: TensorSpec = Rows(self._dtype, width, vector=spec.vector)
        out = rows.output("x")
        if quantizer := spec.quantizer:
            rows = Table(self._dtype, "tokens", width, vector=spec.vector)
            codes = Table(layouts.codes_dtype(quantizer), "tokens", quantizer.code_bytes(width))
            out = codes_spec(codes, spec, quantizer, width)
        residual = rows if self._residual_out else rows.output()
        return {
            "x": rows,
            "weight": Weight(self._dtype, width, vector=spec.vector),
            "out": out,
            "residual": residual.only_if(self._residual, "the option residual is False"),
            "residual_out": rows.output("residual").only_if(self._residual_out, "the option residual_out is False"),
            **scale_specs(quantizer, width),
        }

    def _spec(self, access: int, mode: bool) -> NormSpec:
        norm = Norm(of_qk=True, of_v=False, weighted=True, eps=self._eps, weight_offset=self._weight_offset)
        quantizer = self._quantize._quantizer()._replace(as_bytes=mode) if self._quantize else None
        residuals = self._residual, self._residual_out
        return NormSpec(STORAGE_TYPES[self._dtype], access, self._width, norm, *residuals, quantizer)

    def _reference(self, tensors: Any) -> None:
        spec, r = self._spec(self._alignment, False), tensors.x
        if self._residual:
            target = tensors.residual_out if self._residual_out else tensors.residual
            r = target.copy_(r.float() + tensors.residual.float())
        y = rms_norm(r, spec.norm, tensors.weight).to(r.dtype)
        if spec.quantizer:
            quantize_into(spec.quantizer, y, tensors.out, tensors.scales_out, tensors.scale, padding=True)
        else:
            tensors.out.copy_(y)
