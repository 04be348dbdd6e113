"""The tensors of a quantized output, as an op declares them and as a function checks them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, ClassVar

import torch

from rope_kernels import arguments
from rope_kernels.checks.errors import ShapeError
from rope_kernels.checks.symbols import any_of
from rope_kernels.checks.tensors import Scale, Sizes, TensorSpec
from rope_kernels.checks.views import View, require_shape, show
from rope_kernels.quantization import layouts
from rope_kernels.spec import Index, Quantizer, Spec

TILED_ALIGNMENT = 16


@dataclass(frozen=True)
class GroupScales(TensorSpec):
    """The scales of `[tokens, width]` values, in the quantizer's layout."""

    record: ClassVar[Any] = arguments.GroupScalesArg
    quantizer: Quantizer
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        require_scales(self.quantizer, view, (sizes["tokens"], self.width))
        return (view.strides[self.quantizer.is_column_major],)


@dataclass(frozen=True)
class ExpertGroupScales(GroupScales):
    """The scales of `[experts, rows, width]` values."""

    record = arguments.ExpertsArg

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        require_scales(self.quantizer, view, (sizes["experts"], sizes["rows"], self.width))
        return view.strides[1 + self.quantizer.is_column_major], view.strides[0]


@dataclass(frozen=True)
class ExpertScale(TensorSpec):
    """One value, or one for each expert."""

    record = arguments.ExpertScaleArg
    dtype: torch.dtype = torch.float32

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        require_scale_shape(view.name, view.shape, [sizes["experts"]])
        return (0 if prod(view.shape) == 1 else view.strides[0],)


def codes_spec(rows: TensorSpec, spec: Spec, quantizer: Quantizer, width: int) -> TensorSpec:
    """The spec of an output of codes shaped as `rows`, in which `width` values are contiguous."""
    access = spec.code_access(quantizer)
    vector = gcd(quantizer.code_bytes(width), access)
    return rows.output(vector=vector, narrowing=spec.access // access, option="quantize")


def scale_specs(
    quantizer: Quantizer | None, width: int, *, masked: bool = False, kept: bool = True
) -> dict[str, TensorSpec]:
    """The specs of `scales_out` and `scale`. `kept` is false in a round trip, which stores no scales."""
    if quantizer is None:
        return dict.fromkeys(("scales_out", "scale"), Scale().only_if(False, "quantize is None"))
    grid = (ExpertGroupScales if masked else GroupScales)(layouts.scales_dtype(quantizer), quantizer, width)
    return {
        "scales_out": grid.output(option="quantize").only_if(
            kept and quantizer.has_scales, "the format is StaticFP8" if kept else "round_trip is True"
        ),
        "scale": (ExpertScale() if masked else Scale()).only_if(
            quantizer.takes_scale, "the format finds its own scales"
        ),
    }


def require_scales(quantizer: Quantizer, view: View, values: Sequence[Index]) -> None:
    """Check the shape and layout of scales. A wrong one is no reason to fall back: the GEMM would misread it."""
    require_shape(view, layouts.scales_shape(quantizer, values))
    if not all(view.shape):
        return
    axis = len(view.shape) - 1 - quantizer.is_column_major
    fits = any_of([view.strides[axis] == view.dtype.itemsize, view.shape[axis] == 1])
    wanted = f"have stride 1 between its {'rows' if quantizer.is_column_major else 'columns'}"
    if quantizer.layout == "tiled":
        starts = [view.address, *(stride for size, stride in view.axes[:-2] if size != 1)]
        fits = fits and view.strides[-2] == view.shape[-1] and all(start % TILED_ALIGNMENT == 0 for start in starts)
        wanted = f"be contiguous and start on {TILED_ALIGNMENT} bytes"
    if not fits:
        raise ShapeError(
            f"{view.name} must {wanted} for layout={quantizer.layout!r}, got {view.layout}: "
            "the format's allocate() makes one"
        )


def require_scale_shape(name: str, shape: Sequence[Index], experts: Sequence[Index]) -> None:
    if prod(shape) != 1 and not (experts and tuple(shape) == tuple(experts)):
        each = f", or shape {show(experts)}" if experts else ""
        raise ShapeError(f"{name} must have one element{each}, got shape {show(shape)}")


def require_codes(quantizer: Quantizer | None, out: View, values: Sequence[Index]) -> None:
    """Check that `out` fits a result of that shape: its codes, or with no quantizer the result itself."""
    if quantizer:
        require_dtype("out", out, layouts.codes_dtype(quantizer))
    require_shape(out, layouts.codes_shape(quantizer, values) if quantizer else values)


def require_quantized(quantizer: Quantizer | None, views: Any, values: Sequence[Index], *, kept: bool = True) -> None:
    """Check a one-call function's `scales_out` and `scale`, for values of that shape."""
    quantizer = quantizer and layouts.for_scales(quantizer, views.scales_out)
    for name, declared in scale_specs(quantizer, 0, kept=kept).items():
        view = getattr(views, name)
        if view and declared.refused:
            raise ValueError(f"{name} must be None when {declared.refused}, got a Tensor")
        if not declared.refused:
            require_dtype(name, view, declared.dtype)
    if quantizer and views.scales_out:
        require_scales(quantizer, views.scales_out, values)
    if views.scale:
        require_scale_shape("scale", views.scale.shape, values[:-2])


def require_dtype(name: str, tensor: Any, dtype: object) -> None:
    if not isinstance(tensor, (View, torch.Tensor)):
        raise TypeError(f"{name} must be a torch.Tensor, got {'None' if tensor is None else type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
