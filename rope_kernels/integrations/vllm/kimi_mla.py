"""Kimi K3's decode kernels, which join Q and write the cache."""

from functools import partial
from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import STATIC, Served, cache_latent, pages_of
from rope_kernels.integrations.vllm.mla_cache import require_format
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
    **scaling: Any,
) -> None:
    of_q: dict[str, Any] = {"q_pe": q_pe, "q_nope": q_nope, "q_out": q_out}
    pages = pages_of(page_size, cache)
    cache_latent(kv_c, k_pe, pages, slots, cache_format, positions=positions, table=table, **of_q, **scaling)


def kimi_k3_decode_fp8_insert(*arguments: Any) -> None:
    """The reciprocals of Q's scale and of the cache's come after the slots."""
    *before, q_scale, cache_scale, page_size, positions, table = arguments
    options = {"reciprocal_q_scale": True, "reciprocal_cache_scale": True}
    scaling = {"q_scale": q_scale, "cache_scale": cache_scale, "options": options}
    kimi_k3_decode_insert(STATIC, *before, page_size=page_size, positions=positions, table=table, **scaling)  # type: ignore[misc]


def fuse(layer: Any) -> Served:
    require_format(layer.kv_cache_dtype)
    return Served("in CUDA graphs of decode steps, Q's join + KV write in one launch")


_SCHEMA = (
    "_C::fused_kimi_k3_mla_decode_q_concat_{}_insert(Tensor ql_nope, Tensor q_pe, Tensor kv_c_normed, Tensor k_pe, "
    "Tensor! mqa_q, Tensor! k_cache, Tensor slot_mapping, {}int cache_block_size, Tensor? position_ids=None, "
    "Tensor? cos_sin_cache=None) -> ()"
)
HOOKS = HookSet(
    {
        _SCHEMA.format("kv_cache", ""): Swap(partial(kimi_k3_decode_insert, None)),
        _SCHEMA.format("ds_mla", ""): Swap(partial(kimi_k3_decode_insert, "v3.2")),
        _SCHEMA.format("kv_cache_fp8", "Tensor q_scale_inv, Tensor cache_scale_inv, "): Swap(kimi_k3_decode_fp8_insert),
    }
)
