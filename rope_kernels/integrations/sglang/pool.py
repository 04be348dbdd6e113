"""Where in SGLang's pool a layer's K and V go."""

from typing import Any

import torch
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool, window_write_locs
from sglang.srt.model_executor.forward_context import get_attn_backend, get_kv_layers
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from rope_kernels.dtypes import FP8_DTYPES
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.sglang.releases import BACKENDS


def known_backend(batch: Any) -> Any:
    """The backend that attends for this batch, from inside any that only choose one, or None if we do not know it."""
    backend = get_attn_backend()
    if type(backend).__name__ == "HybridLinearAttnBackend":
        backend = backend.full_attn_backend
    if type(backend).__name__ == "HybridAttnBackend":
        backend = backend._select_backend(batch.forward_mode)
    return backend if type(backend).__name__ in BACKENDS else None


def write_target(attn: Any, batch: Any, dtype: torch.dtype, one: Tensor) -> dict[str, Tensor]:
    """The fused op's caches, slots and scales. It raises if the write must stay with the attention backend.

    Args:
        dtype: That of K and V.
        one: The scale of a layer that has none.
    """
    # SGLang itself writes early for any layer whose attention holds the RoPE, as in its diffusion models.
    if not (attn.attn_type == AttentionType.DECODER or attn.rotary_emb is not None) or not attn.allow_fused_kv_store:
        raise Unsupported("its attention keeps the write to itself")
    if get_parallel().dcp_enabled or is_cp_active(batch) or batch.dcp_kv_mask is not None:
        raise Unsupported("with context parallelism, a rank writes only some tokens")
    if batch.out_cache_loc is None:
        raise Unsupported("the batch has no slots")
    layer, backend = get_kv_layers().read(attn.layer_id), known_backend(batch)
    pool = layer.view
    if type(pool) is not MHATokenToKVPool:
        raise Unsupported(f"its pool is a {type(pool).__name__}")
    if pool.is_quantized_kv_cache:
        raise Unsupported("its pool has scales for groups of values")
    if pool.kv_cache_layout != "nhd" or pool.dtype not in (dtype, *FP8_DTYPES):
        raise Unsupported(f"its pool is {pool.dtype}, in the layout {pool.kv_cache_layout}")
    # With any backend, SGLang's own RoPE kernel writes such a pool.
    if backend is None and not (layer.plain and pool.dtype is torch.bfloat16 and attn.k_scale is None):
        raise Unsupported(f"{type(get_attn_backend()).__name__} may scale or place K and V in its own way")
    k_buffer, v_buffer = layer.kv()
    slots = batch.out_cache_loc if layer.owner else _window_slots(layer, attn, batch, backend)
    target = {"k_cache": k_buffer[:, None], "v_cache": v_buffer[:, None], "slots": slots}
    if pool.dtype in FP8_DTYPES:
        target |= {"k_scale": _scale(attn.k_scale, one), "v_scale": _scale(attn.v_scale, one)}
    return target


def _window_slots(layer: Any, attn: Any, batch: Any, backend: Any) -> Tensor:
    """A sliding window has a pool of its own, and the backend has worked out its slots for this batch."""
    if is_in_prefill_graph_scope():
        raise Unsupported("a prefill's graph has no fixed place for the slots of a sliding window")
    if hasattr(backend, "_window_write_locs"):
        windows = backend._window_write_locs()
    else:
        windows = window_write_locs(backend.runner_ids, backend.forward_metadata.swa_out_cache_loc)
    if layer.route.sub_pool not in (windows or ()):
        raise Unsupported("its backend has no slots for the sliding window")
    slots: Tensor = layer._write_loc(attn, KVWriteLoc.for_batch(batch, window_locs=windows)).loc
    return slots


def _scale(scale: Any, one: Tensor) -> Tensor:
    if scale is None:
        return one
    if not isinstance(scale, Tensor) or (scale.dtype, scale.device, scale.numel()) != (one.dtype, one.device, 1):
        raise Unsupported("its scales are not FP32 values in the GPU's memory")
    return scale
