"""The scales of FP8 operands on the host: the tensors that a projection takes, and what they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rope_kernels import arguments
from rope_kernels.checks.tensors import Scale, Sizes, TensorSpec
from rope_kernels.checks.views import View, require_shape
from rope_kernels.ops.projection.spec import SCALE_BLOCK, WeightFormat
from rope_kernels.quantization import layouts
from rope_kernels.quantization.arithmetic import code_values
from rope_kernels.quantization.formats import FP8, Format, StaticFP8
from rope_kernels.quantization.tensors import GroupScales, require_scale_shape
from rope_kernels.spec import Index, Quantizer
from rope_kernels.tiling import ceil_div


@dataclass(frozen=True)
class WeightScales(TensorSpec):
    """The scales of a `[rows, columns]` weight, with any strides."""

    record = arguments.WeightScalesArg
    format: WeightFormat | None
    rows: int
    columns: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        if self.format == "fp8_block":
            require_shape(view, (ceil_div(self.rows, SCALE_BLOCK), ceil_div(self.columns, SCALE_BLOCK)))
            return view.strides
        if self.format == "fp8_channel":
            require_shape(view, (self.rows,), (self.rows, 1))
            return view.strides[0], 0
        require_scale_shape(view.name, view.shape, ())
        return 0, 0


def checked_x_format(x_format: object, weight_format: WeightFormat | None, in_features: int) -> Format | None:
    if x_format is None:
        return None
    if not isinstance(x_format, Format):
        raise TypeError(f"x_format must be a format such as rk.FP8(), or None, got {x_format!r}")
    if not (isinstance(x_format, StaticFP8) or (isinstance(x_format, FP8) and x_format.group in (None, SCALE_BLOCK))):
        raise ValueError(f"x_format must be StaticFP8(), FP8(None) or FP8({SCALE_BLOCK}), got {x_format}")
    if weight_format is None:
        raise ValueError(f"x_format must be None when weight_format is, got {x_format}")
    x_format._for_width("in_features", in_features)
    return x_format


def scale_specs(
    weight_format: WeightFormat | None, x_quantizer: Quantizer | None, rows: int, columns: int
) -> dict[str, TensorSpec]:
    of_weight = WeightScales(torch.float32, weight_format, rows, columns, hint=f"weight_format is {weight_format!r}.")
    of_x: TensorSpec = Scale()
    if x_quantizer and x_quantizer.has_scales:
        of_x = GroupScales(layouts.scales_dtype(x_quantizer), x_quantizer, columns, option="x_format")
    return {
        "weight_scale": of_weight.only_if(weight_format, "weight_format is None"),
        "x_scale": of_x.only_if(x_quantizer, "x_format is None"),
    }


def weight_values(weight_format: WeightFormat | None, weight: Tensor, scale: Tensor) -> Tensor:
    """The weight in float64, in which a code times its scale is exact."""
    if weight_format is None:
        return weight.double()
    if weight_format == "fp8_block":
        scale = scale.repeat_interleave(SCALE_BLOCK, 0)[: len(weight)].repeat_interleave(SCALE_BLOCK, 1)
        return weight.double() * scale[:, : weight.shape[1]]
    return weight.double() * scale.reshape(-1, 1)


def x_values(quantizer: Quantizer | None, x: Tensor, scale: Tensor) -> Tensor:
    """`x` in float64."""
    if quantizer is None:
        return x.double()
    if not quantizer.has_scales:
        return x.double() * scale.reshape(1, 1)
    quantizer = layouts.for_scales(quantizer, scale)
    steps = code_values(quantizer, layouts.read(quantizer, scale, x.shape), None)
    return (torch.unflatten(x.double(), 1, (steps.shape[1], -1)) * steps[..., None]).flatten(1)
