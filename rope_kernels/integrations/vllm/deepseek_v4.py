"""The kernels that rotate and cache DeepSeek V4's rows, where Q needs no norm and no padding."""

from typing import Any

import torch
from torch import Tensor

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import STATIC, cache_latent, pages_of, v4_pages, v4_parts


def deepseek_v4_kv_rope_insert(
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    page_size: int,
    scale: Tensor | None = None,
    mxfp8: bool = False,
) -> None:
    """Rotate the KV row and cache it, in the format that the cache's dtype gives."""
    if cache.dtype is torch.uint8:
        _insert(kv, _packed(page_size, cache, mxfp8), slots, positions, table, cache_format="v4")
    elif cache.dtype is torch.float8_e4m3fn:
        _insert(kv, pages_of(page_size, cache), slots, positions, table, cache_format=STATIC, cache_scale=scale)
    else:
        _insert(kv, pages_of(page_size, cache), slots, positions, table)


def deepseek_v4_quant_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    padded_heads: int,
    eps: float,
    page_size: int,
    q_norm: bool = True,
    mxfp8: bool = False,
    q_turns: bool = True,
    q_in_chunks: bool = False,
) -> Tensor:
    """Returns a new Q, or with `padded_heads=0` an empty tensor, whatever the other options of Q are."""
    if padded_heads and (q_norm or not q_turns or q_in_chunks or padded_heads != q.shape[1]):
        raise Unsupported(
            f"Q must need its rotation alone, got {q_norm=}, {q_turns=}, {q_in_chunks=} and "
            f"{q.shape[1]} heads to pad to {padded_heads}"
        )
    pages = _packed(page_size, cache, mxfp8)
    if not padded_heads:
        _insert(kv, pages, slots, positions, table, cache_format="v4")
        return q.new_empty(0)
    (q_nope, q_pe), q_out = v4_parts(q), q.new_empty(q.shape)
    _insert(kv, pages, slots, positions, table, cache_format="v4", q_pe=q_pe, q_nope=q_nope, q_out=q_out)
    return q_out


def deepseek_v4_bf16_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    eps: float,
    page_size: int,
    q_norm: bool = True,
) -> None:
    if q_norm:
        raise Unsupported("Q must need its rotation alone, got q_norm=True")
    _, q_pe = v4_parts(q)
    _insert(kv, pages_of(page_size, cache), slots, positions, table, q_pe=q_pe, q_out=q_pe)


def _packed(page_size: int, cache: Tensor, mxfp8: bool) -> Tensor:
    if mxfp8:
        raise Unsupported("no cache format has rows of MXFP8")
    return v4_pages(page_size, cache)


def _insert(kv: Tensor, pages: Tensor, slots: Tensor, positions: Tensor, table: Tensor, **more: Any) -> None:
    cache_latent(*v4_parts(kv), pages, slots, positions=positions, table=table, short_slots=True, **more)


_PLACES = "Tensor kv, Tensor! k_cache, Tensor slot_mapping, Tensor position_ids, Tensor cos_sin_cache"
HOOKS = HookSet(
    {
        f"_C::fused_deepseek_v4_kv_rope_insert({_PLACES}, int cache_block_size, Tensor? fp8_scale=None, "
        "bool kv_mxfp8=False) -> ()": Swap(deepseek_v4_kv_rope_insert),
        f"_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(Tensor q_in, {_PLACES}, int q_head_padded, float eps, "
        "int cache_block_size, bool apply_q_norm=True, bool kv_mxfp8=False, bool apply_q_rope=True, "
        "bool is_q_interleaved=False) -> Tensor": Swap(deepseek_v4_quant_insert),
        f"_C::fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert(Tensor! q, {_PLACES}, float eps, "
        "int cache_block_size, bool apply_q_norm=True) -> ()": Swap(deepseek_v4_bf16_insert),
    }
)
