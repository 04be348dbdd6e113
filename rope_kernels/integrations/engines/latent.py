"""The latent op, for the engines' MLA kernels. As in `calls`, each function raises one of `REFUSALS` or succeeds."""

from functools import cache

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import count_heads, prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.ops.latent.cache import CacheFormat
from rope_kernels.ops.latent.spec import PACKED_ROWS, NormSpan
from rope_kernels.runtime.devices import is_capturing

STATIC = rk.StaticFP8()


def cache_latent(
    latent: Tensor,
    k_pe: Tensor,
    pages: Tensor,
    slots: Tensor,
    cache_format: CacheFormat = None,
    *,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    is_neox: bool = False,
    short_slots: bool = False,
    norm: NormSpan | None = None,
    weight: Tensor | None = None,
    eps: float = 0.0,
    q_pe: Tensor | None = None,
    q_nope: Tensor | None = None,
    q_out: Tensor | None = None,
    q_scale: Tensor | None = None,
    cache_scale: Tensor | None = None,
    k_pe_out: Tensor | None = None,
) -> None:
    """With neither `positions` nor a `table`, nothing turns."""
    rotary_dim = k_pe.shape[-1]
    if (positions is None) != (table is None):
        raise Unsupported("positions and a table go together")
    op = prepared(
        rk.LatentRoPEForward,
        latent,
        num_heads=count_heads(q_pe, rotary_dim),
        latent_dim=latent.shape[-1],
        rotary_dim=rotary_dim,
        nope_dim=0 if q_nope is None else q_nope.shape[-1],
        interleaved=not is_neox,
        **({"norm": norm, "eps": eps} if norm else {}),
        q_format=None if q_scale is None else STATIC,
        cache_format=cache_format,
        short_slots=short_slots,
        **({"rotate": False} if table is None else {"table_dtype": table.dtype}),
        fma_order="complex",
    )
    op.execute(
        q_pe,
        latent,
        k_pe,
        positions=positions,
        cos_sin=table,
        q_out=q_out,
        cache=pages,
        slots=slots,
        q_nope=q_nope,
        weight=weight,
        k_pe_out=k_pe_out,
        q_scale=q_scale,
        cache_scale=cache_scale,
    )


@cache
def unit_scale(device: torch.device) -> Tensor:
    """An FP32 scale of 1. It is kept, as a CUDA graph may capture it, and is ready for every stream on return."""
    if is_capturing(device):  # it would have its value only after a replay
        raise Unsupported("the first call came during the capture of a CUDA graph")
    return torch.ones((), dtype=torch.float32, device="cpu").to(device)


def pages_of(size: int, pages: Tensor) -> Tensor:
    """The op takes the size of a page from the cache's shape, where the engines' kernels are told it."""
    if pages.dim() != 3 or pages.shape[1] != size:
        raise Unsupported(f"the cache must have pages of {size} rows, got shape {list(pages.shape)}")
    return pages


def v4_pages(size: int, pages: Tensor) -> Tensor:
    """DeepSeek V4's packed cache, which may come as the bytes of each page, with padding after them."""
    width = PACKED_ROWS["v4"].width
    if pages.dim() == 2 and pages.shape[1] >= size * width:
        pages = pages[:, : size * width].unflatten(1, (size, width))
    return pages_of(size, pages)


def v4_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The channels of DeepSeek V4's row or Q that stay, and those that turn."""
    start = PACKED_ROWS["v4"].latent_dim
    return x[..., :start], x[..., start:]
