"""`rotary_embedding`."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from rope_kernels.checks.options import flag, integer
from rope_kernels.checks.views import View, require_floats, require_shape
from rope_kernels.ops.rope.op import RoPEForward
from rope_kernels.runtime import tracing
from rope_kernels.runtime.dispatch import Binding, function

SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    *,
    pdl: bool = True,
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
        pdl: See `Forward`.

    Raises:
        TypeError: An argument is of the wrong kind, or `key` and `query` differ in dtype.
        ValueError: Shapes or devices disagree, `query` and `key` overlap, or a tensor requires grad.

    Examples:
        >>> angles = torch.arange(64.0)[:, None] * torch.logspace(0, -4, 32)
        >>> cache = torch.cat([angles.cos(), angles.sin()], dim=1)
        >>> query, key = torch.randn(2, 5, 8 * 64), torch.randn(2, 5, 2 * 64)
        >>> rk.rotary_embedding(torch.arange(10).view(2, 5), query, key, 64, cache, True)
    """
    tensors = {"query": query, "key": key, "positions": positions, "cos_sin_cache": cos_sin_cache}
    _rotary_embedding.call(tensors, (head_size, is_neox, rope_dim_offset, inverse, pdl))


@function("query", {"key": (), "query": ()}, optional=["key"])
def _rotary_embedding(views: Any, head_size: int, is_neox: bool, offset: int, inverse: bool, pdl: bool) -> Binding:
    positions, table = views.positions, views.cos_sin_cache
    dtype, table_dtype = require_floats(views.query, views.key), require_floats(table)
    require_shape(positions, ("tokens",), ("batch", "sequence"))
    require_shape(table, ("max_positions", "rotary_dim"))
    if positions.dtype not in SIGNED_INTEGERS:
        raise TypeError(f"positions must have dtype torch.int32 or torch.int64, got {positions.dtype}")
    head_size = integer("head_size", head_size)
    options = {
        "num_heads": _count_heads(views.query, positions, head_size),
        "num_kv_heads": _count_heads(views.key, positions, head_size) if views.key else 0,
        "head_dim": head_size,
        "rotary_dim": int(table.shape[1]),
        "rotary_offset": integer("rope_dim_offset", offset, minimum=0),
        "interleaved": not flag("is_neox", is_neox),
        "inverse": inverse,
        # The order that vLLM's kernel compiles to, so that a swap changes no bit.
        "fma_order": "cos" if inverse and dtype.itemsize > table_dtype.itemsize else "complex",
        "dtype": dtype,
        "table_dtype": table_dtype,
        "pdl": pdl,
    }

    def arrange(name: str, tensor: Any) -> Any:
        return tensor if name == "cos_sin_cache" else tensor.flatten(0, len(positions.shape) - 1)

    sources = {"q": "query", "q_out": "query", "k": "key", "k_out": "key"}
    sources |= {"positions": "positions", "cos_sin": "cos_sin_cache"}
    return Binding("rotary_embedding", RoPEForward, options, sources, arrange)


def _count_heads(view: View, positions: View, head_size: int) -> int:
    leading = positions.shape
    require_shape(view, (*leading, "heads", head_size), (*leading, f"heads * {head_size}"))
    channels = int(prod(view.shape[len(leading) :]))
    return integer(f"the channels of a token of {view.name}", channels, multiple_of=head_size) // head_size


def _traced(positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, table: Tensor, *options: int) -> None:
    tensors = {"query": query, "key": key, "positions": positions, "cos_sin_cache": table}
    _rotary_embedding.trace(tensors, (head_size, *options, True))


tracing.define_writer(
    "rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox, int rope_dim_offset, bool inverse) -> ()",
    _traced,
)
