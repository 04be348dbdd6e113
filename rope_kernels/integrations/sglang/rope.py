"""`RotaryEmbedding`, MLA's included, with the KV write where the caller asks for it."""

from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.calls import fused, rotate
from rope_kernels.integrations.engines.seams import Seam, instead

FORWARD = "sglang.srt.layers.rotary_embedding.base.RotaryEmbedding.forward_cuda"


def rotary_embedding(
    layer: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    offsets: Tensor | None = None,
    fused_set_kv_buffer_arg: Any = None,
) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        raise ValueError("positions have offsets")
    if layer.use_fallback_kernel:
        layer._match_cos_sin_cache_dtype(query)
    geometry, write = (layer.head_size, layer.cos_sin_cache, layer.is_neox_style), fused_set_kv_buffer_arg
    if write is None:
        rotate(positions, query, key, query, key, *geometry)
        return query, key
    k_cache, v_cache = (x.view(len(x), 1, -1, layer.head_size) for x in (write.k_buffer, write.v_buffer))
    fused(query, key, *geometry, qk_norm=False, cache_dtype=key.dtype).execute(
        query,
        key,
        write.value,
        positions=positions,
        cos_sin=layer.cos_sin_cache,
        q_out=query,
        k_out=key,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=write.cache_loc,
    )
    return query, key


SEAM = Seam({FORWARD: instead(rotary_embedding)}, sources={FORWARD: "14ca20f4"})
