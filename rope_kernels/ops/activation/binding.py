"""From a one-call activation to its op."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from torch import Tensor

from rope_kernels.checks.views import View, require_floats, require_shape, require_tensor, show
from rope_kernels.dtypes import INDEX_DTYPES
from rope_kernels.ops.activation.formulas import ACTIVATIONS
from rope_kernels.ops.activation.op import ActivationForward
from rope_kernels.quantization.formats import Format, format_from_tuple, format_to_tuple
from rope_kernels.quantization.function import new_outputs
from rope_kernels.quantization.tensors import require_codes, require_quantized
from rope_kernels.runtime import tracing
from rope_kernels.runtime.description import restore
from rope_kernels.runtime.dispatch import Binding, function


class QuantizeOptions(TypedDict, total=False):
    quantize: Format | None
    scales_out: Tensor | None
    scale: Tensor | None
    counts: Tensor | None


QUANTIZE_KEYWORDS = tuple(QuantizeOptions.__annotations__)


def activate(
    x: Tensor,
    up: Tensor | None,
    out: Tensor | None,
    gated: bool,
    options: tuple[Any, ...],
    more: Mapping[str, Any] | None = None,
) -> Any:
    """Run an activation. `options` are its name or formula, `round_activation`, `pdl`, and its parameters."""
    if more:
        return _activate_with(x, up, out, gated, options, more)
    if out is None:
        out = _new_output(x, gated and up is None)
    _activation.call({"x": x, "up": up, "out": out}, options)
    return out


def _activate_with(
    x: Tensor, up: Tensor | None, out: Tensor | None, gated: bool, options: tuple[Any, ...], more: Mapping[str, Any]
) -> Any:
    for name in more:
        if name not in QUANTIZE_KEYWORDS:
            raise TypeError(f"{options[0]}() got an unexpected keyword argument {name!r}")
    quantize, scales_out, counts = more.get("quantize"), more.get("scales_out"), more.get("counts")
    if quantize is None and out is None:
        out = _new_output(x, gated and up is None)
    elif quantize is not None and (out is None or scales_out is None):
        shape = _output_shape(require_tensor("x", x).shape, gated and up is None)
        _require_axes(shape, counts is not None)
        out, scales_out = new_outputs(quantize, x, shape, shape, out, scales_out)
    tensors = {"x": x, "up": up, "out": out, "scales_out": scales_out, "scale": more.get("scale"), "counts": counts}
    _activation_with.call(tensors, (*format_to_tuple(quantize), *options))
    return out if quantize is None else (out, scales_out)


def _require_axes(shape: Sequence[int], masked: bool) -> None:
    if len(shape) != 2 + masked:
        axes = "three axes with counts" if masked else "two axes with quantize and no counts"
        raise ValueError(f"x must have {axes}, got {len(shape)}")


def _new_output(x: Tensor, packed: bool) -> Tensor:
    if not isinstance(x, Tensor):
        require_tensor("x", x)
    return x.new_empty(*_output_shape(x.shape, packed))  # twice as fast as with a tuple


def _output_shape(shape: Sequence[int], packed: bool) -> tuple[int, ...]:
    if not shape:
        raise ValueError("x must have at least one axis, got a scalar")
    *leading, inputs = shape
    if packed and inputs % 2:
        raise ValueError(f"x must have an even last axis for a gated activation, got shape {show(shape)}")
    return (*leading, inputs // 2 if packed else inputs)


@function("x", {"out": ("x", "up")}, optional=["up"])
def _activation(views: Any, *options: Any) -> Binding | None:
    binding, shape = _bind_inputs(views, views.out, *options)
    require_shape(views.out, shape)
    return binding if shape[-1] else None


@function("x", {"out": ("x", "up"), "scales_out": ()}, optional=["up", "scales_out", "scale", "counts"])
def _activation_with(views: Any, *options: Any) -> Binding | None:
    """Bind a call that quantizes or is masked. The format comes first in the options."""
    quantize, counts = format_from_tuple(*options[:5]), views.counts
    binding, shape = _bind_inputs(views, None if quantize else views.out, *options[5:])
    if quantize or counts:
        _require_axes(shape, bool(counts))
    quantizer = quantize._for_width("the width", int(shape[-1])) if quantize else None
    require_codes(quantizer, views.out, shape)
    require_quantized(quantizer, views, shape)
    if counts:
        require_shape(counts, shape[:1])
        if counts.dtype not in INDEX_DTYPES:
            raise TypeError(f"counts must have dtype torch.int32 or torch.int64, got {counts.dtype}")
    if not (shape[-1] or quantize):
        return None
    return binding._replace(options=binding.options | {"quantize": quantize, "masked": bool(counts)})


def _bind_inputs(
    views: Any, plain_out: View | None, name: str, round_activation: bool, pdl: bool, *values: float | None
) -> tuple[Binding, tuple[int, ...]]:
    """The binding that the inputs give, and the shape of the result."""
    built_in = name in ACTIVATIONS
    formula = ACTIVATIONS[name] if built_in else restore(name)
    dtype, gated = require_floats(views.x, views.up, plain_out), formula.gating != "plain"
    shape = _output_shape(views.x.shape, gated and not views.up)
    if views.up and not gated:
        raise ValueError(f"up must be None for {formula.name}, which is not gated, got a Tensor")
    if views.up:
        require_shape(views.up, shape)
    options = {"name": name, **dict(zip(formula.defaults, values, strict=True))} if built_in else {"name": formula}
    options |= {"width": int(shape[-1]), "round_activation": round_activation, "dtype": dtype, "pdl": pdl}
    return Binding(formula.name, ActivationForward, options, {name: name for name in vars(views)}), shape


def _define(name: str) -> None:
    gated, defaults = ACTIVATIONS[name].gating != "plain", ACTIVATIONS[name].defaults.items()
    options = ", ".join(["bool round_activation", *(f"float{'?' * (value is None)} {key}" for key, value in defaults)])
    tracing.define_op(
        f"{name}(Tensor x, {options}) -> Tensor",
        lambda x, rounded, *values: activate(x, None, None, gated, (name, rounded, True, *values)),
        lambda x, *_: _new_output(x, gated),
    )
    tracing.define_writer(
        f"{name}_into(Tensor x, Tensor(a!) out, {options}) -> ()",
        lambda x, out, rounded, *values: _activation.trace(
            {"x": x, "up": None, "out": out}, (name, rounded, True, *values)
        ),
    )


for _name in ACTIVATIONS:
    _define(_name)
