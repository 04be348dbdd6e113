"""`apply_rotary_pos_emb`, and its gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rope_kernels.checks.options import integer
from rope_kernels.checks.views import require_floats, require_shape, require_tensor
from rope_kernels.ops.batched.op import BatchedRoPEForward
from rope_kernels.runtime import tracing
from rope_kernels.runtime.dispatch import Binding, function

Run = Callable[..., None]


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
    *,
    interleaved: bool = False,
    pdl: bool = True,
) -> tuple[Tensor, Tensor]:
    """Rotate Q and K in one launch, with the arguments of transformers' function. It is differentiable in both.

    The result is `x * cos + rotate_half(x) * sin`, in FP32 with one rounding, and in the dtype of `q`.

    Args:
        q: `[B, heads, S, head_dim]`, with any strides.
        k: Likewise, with its own head count.
        cos: `[B or 1, S, rotary_dim]` in any float dtype, with a column for each channel, so each angle twice. The
            channels past `rotary_dim` are copied.
        sin: Likewise.
        unsqueeze_dim: The axis of the heads: 1, or 2 for `[B, S, heads, head_dim]`.
        interleaved: Pair adjacent channels, instead of channel i with i + rotary_dim / 2. A pair's two columns of
            `cos` and `sin` are then adjacent too, as `repeat_interleave` gives them.
        pdl: See `Forward`.

    Returns:
        New Q and K, with their axes in the order that those of `q` and `k` have in memory.

    Raises:
        TypeError: An argument is of the wrong kind, or `q` and `k` differ in dtype.
        ValueError: Shapes or devices disagree, or `cos` or `sin` requires grad.

    Examples:
        >>> q, k = torch.randn(2, 8, 5, 64, requires_grad=True), torch.randn(2, 2, 5, 64)
        >>> angles = torch.rand(1, 5, 32).repeat(1, 1, 2)
        >>> q_out, k_out = rk.apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())
        >>> q_out.square().sum().backward()
        >>> torch.allclose(q.grad, 2 * q, atol=1e-5)
        True
    """
    for name, tensor in (("q", q), ("k", k)):
        if not isinstance(tensor, Tensor):
            require_tensor(name, tensor)
    if not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad)):
        return _rotated(_batched.call, q, k, cos, sin, unsqueeze_dim, interleaved, False, pdl)
    # Dynamo does not let a backward pass read strides, so it records an op, and AOTAutograd traces what is inside.
    is_compiling = tracing.is_compiling()
    rotate = torch.ops.rope_kernels.apply_rotary_pos_emb if is_compiling else partial(_tracked, _batched.call)
    q_out, k_out = rotate(q, k, require_tensor("cos", cos), require_tensor("sin", sin), unsqueeze_dim, interleaved, pdl)
    return q_out, k_out


def _tracked(run: Run, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, axis: int, interleaved: bool, pdl: bool) -> Any:
    return _Rotation.apply(run, q, k, cos, sin, (axis, interleaved, False, pdl))  # type: ignore[no-untyped-call]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, options: Any) -> Any:
        axis, interleaved, inverse, pdl = options
        ctx.save_for_backward(cos, sin)
        ctx.run, ctx.opposite = run, (axis, interleaved, not inverse, pdl)
        return _rotated(run, q, k, cos, sin, *options)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> Any:
        # A sum's gradient is one expanded number, which the kernel cannot read in vectors.
        grads = [grad if grad.stride(-1) == 1 else grad.contiguous() for grad in (q_grad, k_grad)]
        rotated = _Rotation.apply(ctx.run, *grads, *ctx.saved_tensors, ctx.opposite)  # type: ignore[no-untyped-call]
        return None, *rotated, None, None, None


def _rotated(run: Run, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: int) -> tuple[Tensor, Tensor]:
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    run({"q": q, "k": k, "cos": cos, "sin": sin, "q_out": q_out, "k_out": k_out}, options)
    return q_out, k_out


@function("q", {"q_out": (), "k_out": ()})
def _batched(views: Any, axis: int, interleaved: bool, inverse: bool, pdl: bool) -> Binding:
    def arrange(name: str, tensor: Any) -> Any:
        return tensor.unsqueeze(2) if name in ("cos", "sin") else tensor.transpose(axis, 2)

    def shape(batch: object, length: object, head_dim: object) -> tuple[Any, ...]:
        return (batch, "heads", length, head_dim) if axis == 1 else (batch, length, "heads", head_dim)

    axis = integer("unsqueeze_dim", axis + 4 if axis in (-3, -2) else axis, maximum=2)
    require_shape(views.q, shape("batch", "length", "head_dim"))
    batch, length, heads, head_dim = arrange("q", views.q).shape
    require_shape(views.k, shape(batch, length, head_dim))
    require_shape(views.cos, (batch, length, "rotary_dim"), (1, length, "rotary_dim"))
    require_shape(views.sin, views.cos.shape)
    options = {
        "num_heads": int(heads),
        "num_kv_heads": integer("the heads of k", int(views.k.shape[axis])),
        "head_dim": int(head_dim),
        "rotary_dim": int(views.cos.shape[2]),
        "interleaved": interleaved,
        "inverse": inverse,
        "table_dtype": require_floats(views.cos, views.sin),
        "dtype": require_floats(views.q, views.k),
        "pdl": pdl,
    }
    sources = {name: name for name in ("q", "q_out", "k", "k_out", "sin")} | {"table": "cos"}
    return Binding("apply_rotary_pos_emb", BatchedRoPEForward, options, sources, arrange)


tracing.define_composite(
    "apply_rotary_pos_emb(Tensor q, Tensor k, Tensor cos, Tensor sin, int unsqueeze_dim, bool interleaved, bool pdl) "
    "-> (Tensor, Tensor)",
    partial(_tracked, _batched.trace),
)
