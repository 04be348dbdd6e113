"""The one-call tail RoPE."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from rope_kernels.checks.options import flag
from rope_kernels.checks.views import View, require_floats, require_shape, require_tensor, show
from rope_kernels.ops.tail.op import TailRoPEForward
from rope_kernels.quantization.formats import Format, format_from_tuple, format_to_tuple
from rope_kernels.quantization.function import may_quantize, new_outputs
from rope_kernels.quantization.tensors import require_codes, require_quantized
from rope_kernels.runtime import tracing
from rope_kernels.runtime.dispatch import Binding, function, new_like


@may_quantize
def tail_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    out: Tensor | None = None,
    inverse: bool = False,
    pdl: bool = True,
    quantize: Format | None = None,
    round_trip: bool = False,
    scales_out: Tensor | None = None,
    scale: Tensor | None = None,
) -> Any:
    """Rotate the last channels of each head in adjacent pairs, as DeepSeek V4 does.

    Args:
        x: `[T, heads, head_dim]` or `[T, head_dim]`.
        cos: FP32 `[T, rotary_dim / 2]`.
        sin: Shaped like `cos`.
        out: Exactly `x`, which touches the tail alone, or a separate tensor of its shape. By default a new one.
        inverse: Turn by the opposite angle.
        pdl: See `Forward`.
        quantize: See `TailRoPEForward`.
        round_trip: See `TailRoPEForward`.
        scales_out: See `TailRoPEForward.execute`. By default a new tensor.
        scale: See `TailRoPEForward.execute`.

    Returns:
        `out`. With `quantize` and no round trip, the codes in `out` and their scales.

    Raises:
        TypeError: An argument is of the wrong kind, or `out` and `x` differ in dtype.
        ValueError: Shapes or devices disagree, `out` overlaps an input, or a tensor requires grad.

    Examples:
        >>> x, angles = torch.randn(4, 8, 512), torch.rand(4, 32)
        >>> torch.equal(rk.tail_rope(x, angles.cos(), angles.sin())[..., :448], x[..., :448])
        True
    """
    gives_codes = quantize is not None and round_trip is not True
    if quantize is not None and gives_codes:
        if require_tensor("x", x).dim() not in (2, 3):
            raise ValueError(f"x must have two axes or three, got shape {show(x.shape)}")
        out, scales_out = new_outputs(quantize, x, x.shape, _as_rows(x.shape), out, scales_out)
    elif out is None:
        out = new_like("x", x)
    tensors = {"x": x, "cos": cos, "sin": sin, "out": out}
    if quantize is None and round_trip is False and scales_out is None and scale is None:
        _tail_rope.call(tensors, (inverse, pdl))
    else:
        more = {"scales_out": scales_out, "scale": scale}
        _quantized_tail_rope.call({**tensors, **more}, (inverse, pdl, round_trip, *format_to_tuple(quantize)))
    return (out, scales_out) if gives_codes else out


@function("x", {"out": ("x",)})
def _tail_rope(views: Any, inverse: bool, pdl: bool) -> Binding:
    binding = _bind_inputs(views, views.out, inverse, pdl)
    require_shape(views.out, views.x.shape)
    return binding


@function("x", {"out": ("x",), "scales_out": ()}, optional=["scales_out", "scale"])
def _quantized_tail_rope(views: Any, inverse: bool, pdl: bool, round_trip: bool, *format_tuple: Any) -> Binding:
    quantize, shape = format_from_tuple(*format_tuple), views.x.shape
    gives_codes = not flag("round_trip", round_trip) and quantize is not None
    binding = _bind_inputs(views, None if gives_codes else views.out, inverse, pdl)
    quantizer = quantize._for_width("head_dim", binding.options["head_dim"]) if quantize else None
    rows = _as_rows(shape)
    is_flat = gives_codes and len(views.out.shape) == 2  # as `allocate` makes it
    require_codes(quantizer if gives_codes else None, views.out, rows if is_flat else shape)
    require_quantized(quantizer, views, rows, kept=not round_trip)
    return binding._replace(options=binding.options | {"quantize": quantize, "round_trip": round_trip})


def _as_rows(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0], prod(shape[1:])


def _bind_inputs(views: Any, plain_out: View | None, inverse: bool, pdl: bool) -> Binding:
    x, dtype = views.x, require_floats(views.x, plain_out)
    require_floats(views.cos, views.sin)
    require_shape(x, ("tokens", "heads", "head_dim"), ("tokens", "head_dim"))
    require_shape(views.cos, (x.shape[0], "rotary_dim / 2"))
    require_shape(views.sin, views.cos.shape)
    options = {
        "num_heads": int(x.shape[1]) if len(x.shape) == 3 else 1,
        "head_dim": int(x.shape[-1]),
        "rotary_dim": 2 * int(views.cos.shape[1]),
        "inverse": inverse,
        "dtype": dtype,
        "pdl": pdl,
    }
    return Binding("tail_rope", TailRoPEForward, options, {name: name for name in vars(views)})


tracing.define_op(
    "tail_rope(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor",
    lambda x, cos, sin, inverse: tail_rope(x, cos, sin, inverse=inverse),
    lambda x, *_: new_like("x", x),
)
tracing.define_writer(
    "tail_rope_into(Tensor x, Tensor cos, Tensor sin, Tensor(a!) out, bool inverse) -> ()",
    lambda x, cos, sin, out, inverse: _tail_rope.trace({"x": x, "cos": cos, "sin": sin, "out": out}, (inverse, True)),
)
