"""Where in SGLang's pool a layer's K and V go."""

from typing import Any

from sglang.srt.layers.attention.fused_set_kv_buffer import enable_fused_set_kv_buffer
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

# The slots that a layer last asked for, that layer, and the slots less one.
_last: tuple[Tensor, int, Tensor] | None = None


def write_target(attn: Any, batch: Any) -> dict[str, Tensor]:
    """The fused op's caches and slots, or nothing if the write must stay with the attention backend."""
    pool = get_token_to_kv_pool()
    plain_pool = type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache
    # SGLang itself writes early for any layer whose attention holds the RoPE, as in its diffusion models.
    caches = attn.attn_type == AttentionType.DECODER or attn.rotary_emb is not None
    plain_layer = caches and attn.allow_fused_kv_store and attn.k_scale is None
    if not (plain_pool and plain_layer and batch.out_cache_loc is not None and enable_fused_set_kv_buffer(batch)):
        return {}
    # Padding rows have slot 0, which SGLang keeps clean. With the caches one row on, theirs is -1, which is skipped.
    k_buffer, v_buffer = pool.get_kv_buffer(attn.layer_id)
    slots = _less_one(batch.out_cache_loc, attn.layer_id)
    return {"k_cache": k_buffer[1:, None], "v_cache": v_buffer[1:, None], "slots": slots}


def _less_one(slots: Tensor, layer_id: int) -> Tensor:
    """One subtraction serves a pass through the layers. The next pass makes its own, so that a graph captures it."""
    global _last
    last = _last
    shifted = last[2] if last and last[0] is slots and last[1] < layer_id else slots - 1
    _last = slots, layer_id, shifted
    return shifted
