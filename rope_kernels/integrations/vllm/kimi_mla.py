"""Kimi K3's decode kernels, which join Q and write the cache. The FP8 one takes reciprocal scales, and stays."""

from functools import partial

from torch import Tensor

from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import cache_latent, pages_of
from rope_kernels.ops.latent.cache import CacheFormat


def kimi_k3_decode_insert(
    cache_format: CacheFormat,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    q_out: Tensor,
    cache: Tensor,
    slots: Tensor,
    page_size: int,
    positions: Tensor | None = None,
    table: Tensor | None = None,
) -> None:
    pages = pages_of(page_size, cache)
    cache_latent(
        kv_c, k_pe, pages, slots, cache_format, positions=positions, table=table, q_pe=q_pe, q_nope=q_nope, q_out=q_out
    )


_SCHEMA = (
    "_C::fused_kimi_k3_mla_decode_q_concat_{}_insert(Tensor ql_nope, Tensor q_pe, Tensor kv_c_normed, Tensor k_pe, "
    "Tensor! mqa_q, Tensor! k_cache, Tensor slot_mapping, int cache_block_size, Tensor? position_ids=None, "
    "Tensor? cos_sin_cache=None) -> ()"
)
HOOKS = HookSet(
    {
        _SCHEMA.format("kv_cache"): Swap(partial(kimi_k3_decode_insert, None)),
        _SCHEMA.format("ds_mla"): Swap(partial(kimi_k3_decode_insert, "v3.2")),
    }
)
