"""The one-call RoPE functions."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rope_kernels.checks.tensors import require_tensor
from rope_kernels.functional.bindings import bind_rotary_embedding, bind_tail_rope, bind_vision_rope
from rope_kernels.functional.dispatch import dispatch
from rope_kernels.functional.library import register, trace


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate `query` and `key` in place. The arguments are those of vLLM's op of this name.

    Args:
        positions: int32 or int64, `[T]` or `[B, S]`. See `RoPEForward.execute` for those outside the table.
        query: The axes of `positions`, then `heads * head_size` or `heads, head_size`.
        key: Likewise, with its own head count and strides, or None.
        head_size: Channels in a head.
        cos_sin_cache: `[max_positions, rotary_dim]`, cosines then sines, in FP32, BF16 or FP16.
        is_neox: Pair channel i with i + rotary_dim / 2, instead of adjacent channels.
        rope_dim_offset: The first channel that turns.
        inverse: Turn by the opposite angle.

    Raises:
        TypeError: An argument is of the wrong kind, or `key` and `query` differ in dtype.
        ValueError: Shapes or devices disagree, `query` and `key` overlap, or a tensor requires grad.

    Examples:
        >>> angles = torch.arange(64.0)[:, None] * torch.logspace(0, -4, 32)
        >>> cache = torch.cat([angles.cos(), angles.sin()], dim=1)
        >>> query, key = torch.randn(2, 5, 8 * 64), torch.randn(2, 5, 2 * 64)
        >>> rk.rotary_embedding(torch.arange(10).view(2, 5), query, key, 64, cache, True)
    """
    options = (head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse)
    if not is_compiling():
        _rotary_embedding(positions, query, key, *options)
        return
    # With a dynamic token count, Inductor miscompiles one op that writes two inputs which are views of one buffer.
    for tensor in (query,) if key is None else (query, key):
        trace("rotary_embedding", positions, tensor, None, *options)


def vision_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate adjacent pairs of Q and K by complex factors, as MoonViT does.

    Args:
        q: `[..., T, heads, head_dim]`, such as a view of packed QKV.
        k: Shaped like `q`.
        freqs_cis: complex64 `[..., T, head_dim / 2]`.

    Returns:
        New contiguous Q and K.

    Raises:
        TypeError: An argument is of the wrong kind, or `q` and `k` differ in dtype.
        ValueError: Shapes or devices disagree, or a tensor requires grad.

    Examples:
        >>> q, k, v = torch.randn(6, 3, 12, 128).unbind(1)
        >>> q_out, k_out = rk.vision_rope(q, k, torch.polar(torch.ones(6, 64), torch.rand(6, 64)))
    """
    if is_compiling():
        q_out, k_out = trace("vision_rope", q, k, freqs_cis)
        return q_out, k_out
    return _vision_rope(q, k, freqs_cis)


def tail_rope(x: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, inverse: bool = False) -> Tensor:
    """Rotate the last channels of each head in adjacent pairs, as DeepSeek V4 does.

    Args:
        x: `[T, heads, head_dim]` or `[T, head_dim]`.
        cos: FP32 `[T, rotary_dim / 2]`.
        sin: Shaped like `cos`.
        out: Exactly `x`, which touches the tail alone, or a separate tensor of its shape. By default a new one.
        inverse: Turn by the opposite angle.

    Returns:
        `out`.

    Raises:
        TypeError: An argument is of the wrong kind, or `out` and `x` differ in dtype.
        ValueError: Shapes or devices disagree, `out` overlaps an input, or a tensor requires grad.

    Examples:
        >>> x, angles = torch.randn(4, 8, 512), torch.rand(4, 32)
        >>> torch.equal(rk.tail_rope(x, angles.cos(), angles.sin())[..., :448], x[..., :448])
        True
    """
    compiling = is_compiling()
    if out is None:
        result: Tensor = trace("tail_rope", x, cos, sin, inverse) if compiling else _tail_rope(x, cos, sin, inverse)
        return result
    if compiling:
        trace("tail_rope_into", x, cos, sin, out, inverse)
    else:
        _tail_rope_into(x, cos, sin, out, inverse)
    return out


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, *options: int
) -> None:
    dispatch(bind_rotary_embedding, (query, query, key, key, positions, table, None), head_size, *options)


def _vision_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    q_out, k_out = _new_like("q", q), _new_like("k", k)
    if isinstance(freqs_cis, Tensor) and freqs_cis.is_conj():
        freqs_cis = freqs_cis.resolve_conj()
    dispatch(bind_vision_rope, (q, q_out, k, k_out, None, freqs_cis, None))
    return q_out, k_out


def _tail_rope(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    out = _new_like("x", x)
    _tail_rope_into(x, cos, sin, out, inverse)
    return out


def _tail_rope_into(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, inverse: bool) -> None:
    dispatch(bind_tail_rope, (x, out, None, None, None, cos, sin), inverse)


def _new_like(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        require_tensor(name, tensor)
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


register(
    "rotary_embedding",
    "(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, bool is_neox, "
    "int rope_dim_offset, bool inverse) -> ()",
    _rotary_embedding,
)
register(
    "vision_rope",
    "(Tensor q, Tensor k, Tensor freqs_cis) -> (Tensor, Tensor)",
    _vision_rope,
    lambda q, k, _: (_new_like("q", q), _new_like("k", k)),
)
register(
    "tail_rope",
    "(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor",
    _tail_rope,
    lambda x, *_: _new_like("x", x),
)
register("tail_rope_into", "(Tensor x, Tensor cos, Tensor sin, Tensor(a!) out, bool inverse) -> ()", _tail_rope_into)
