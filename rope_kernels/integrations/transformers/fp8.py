"""transformers' FP8 linear layers: their scales, in the terms of `ProjectionForward`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import FP8Linear

import rope_kernels as rk
from rope_kernels.integrations.guards import is_plain
from rope_kernels.integrations.transformers.probing import LeftAlone
from rope_kernels.ops.projection.spec import SCALE_BLOCK, WeightFormat

E4M3 = torch.float8_e4m3fn
E4M3_MAX = torch.finfo(E4M3).max
# The served classes, and what each calls its weight's scale.
SCALE_NAMES: dict[type, str] = {FP8Linear: "weight_scale_inv", CompressedTensorsFP8Linear: "weight_scale"}


@dataclass(frozen=True)
class Scales:
    """The scales that an FP8 layer was checked with, and the formats that serve it. No `x_format` leaves x as it is."""

    name: str
    shape: tuple[int, ...]
    block_size: tuple[int, ...]
    is_static: bool
    weight_format: WeightFormat
    x_format: rk.Format | None

    def match(self, linear: Any, device: torch.device) -> bool:
        """Whether the layer still has such scales."""
        of_weight, of_x = getattr(linear, self.name), _static_scale(linear)
        return (
            _block_size(linear) == self.block_size
            and _is_fp32(of_weight, device)
            and tuple(of_weight.shape) == self.shape
            and (_is_fp32(of_x, device) and of_x.numel() == 1 if self.is_static else of_x is None)
        )

    def tensors(self, linear: Any) -> dict[str, Any]:
        return {"weight_scale": getattr(linear, self.name), "x_scale": _static_scale(linear) if self.x_format else None}

    def __str__(self) -> str:
        return f"{self.weight_format} weights and {'FP8' if self.x_format else '16-bit'} activations"


def scales_of(linear: Any, quantize_activations: bool) -> Scales:
    """The scales of a layer of a served class, or why the GEMM cannot read them."""
    name, block_size, static_scale = SCALE_NAMES[type(linear)], _block_size(linear), _static_scale(linear)
    scale = getattr(linear, name)
    if linear.weight.dtype != E4M3:
        raise LeftAlone(f"its weight is {linear.weight.dtype}, not E4M3")
    for each in (scale, static_scale):
        if each is not None and each.dtype != torch.float32:
            raise LeftAlone(f"its scales are {each.dtype}, not FP32")
    weight_format: WeightFormat
    if type(linear) is CompressedTensorsFP8Linear:
        weight_format, group = "fp8_channel", None
    elif block_size == (SCALE_BLOCK, SCALE_BLOCK):
        weight_format, group = "fp8_block", SCALE_BLOCK
    elif block_size in ((), linear.weight.shape):
        weight_format, group = "fp8_tensor", None
    else:
        raise LeftAlone(f"its blocks are {list(block_size)}, not {[SCALE_BLOCK] * 2}")
    is_static = static_scale is not None
    x_format = (rk.StaticFP8() if is_static else rk.FP8(group)) if quantize_activations else None
    return Scales(name, tuple(scale.shape), block_size, is_static, weight_format, x_format)


def lossless_input(linear: nn.Module, noise: Tensor) -> Tensor:
    """An input that the layer's quantizer keeps, so that a check need not allow for FP8's rounding."""
    codes = (128 * noise.float()).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3).float()
    codes[..., ::SCALE_BLOCK] = E4M3_MAX  # a quantizer that finds its own scales then finds 1 / 128
    scale = _static_scale(linear)
    return (codes * (1 / 128 if scale is None else scale.reshape(()))).to(noise.dtype)


def operands(scales: Scales, x: Tensor, weight_scale: Tensor, x_scale: Tensor | None) -> dict[str, Any]:
    """The op's `x` and scales, from the layer's."""
    if scales.x_format:
        x, found = _identity(x, quantize=scales.x_format, scale=x_scale)
        x_scale = x_scale if scales.is_static else found
    is_row = scales.weight_format == "fp8_channel"  # where the op takes a column
    return {"x": x, "weight_scale": weight_scale.T if is_row else weight_scale, "x_scale": x_scale}


@rk.activation
def _identity(m: Any, x: Any) -> Any:
    """With `quantize`, a quantizer in one launch."""
    return x


def _block_size(linear: nn.Module) -> tuple[int, ...]:
    return tuple(getattr(linear, "block_size", None) or ())


def _static_scale(linear: nn.Module) -> Any:
    return getattr(linear, "activation_scale", None)


def _is_fp32(x: Any, device: torch.device) -> bool:
    return is_plain(x) and x.dtype == torch.float32 and x.device == device
