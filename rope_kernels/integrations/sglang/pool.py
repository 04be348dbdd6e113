"""Where in SGLang's pool a layer's K and V go."""

from typing import Any

from sglang.srt.layers.attention.fused_set_kv_buffer import enable_fused_set_kv_buffer
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

# The slot of a batch's padding rows, which SGLang keeps clean.
PADDING_SLOT = 0


def write_target(attn: Any, batch: Any) -> dict[str, Tensor]:
    """The fused op's caches and slots, or nothing if the write must stay with the attention backend."""
    pool = get_token_to_kv_pool()
    plain_pool = type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache
    # SGLang itself writes early for any layer whose attention holds the RoPE, as in its diffusion models.
    caches = attn.attn_type == AttentionType.DECODER or attn.rotary_emb is not None
    plain_layer = caches and attn.allow_fused_kv_store and attn.k_scale is None
    if not (plain_pool and plain_layer and batch.out_cache_loc is not None and enable_fused_set_kv_buffer(batch)):
        return {}
    k_buffer, v_buffer = pool.get_kv_buffer(attn.layer_id)
    return {"k_cache": k_buffer[:, None], "v_cache": v_buffer[:, None], "slots": batch.out_cache_loc}
