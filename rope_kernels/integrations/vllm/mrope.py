"""`MRotaryEmbedding`, which otherwise gathers its angles before it launches."""

from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.calls import mrope_options, rotate
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap

FORWARD = "vllm.model_executor.layers.rotary_embedding.mrope.MRotaryEmbedding.forward_cuda"


def mrope(
    layer: Any, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if offsets is not None:
        raise Unsupported("positions have offsets")
    # vLLM works in place on three axes, and leaves its inputs alone on one.
    q, k = (query, key) if positions.dim() == 2 else (query.new_empty(query.shape), key.new_empty(key.shape))
    table = layer._match_cos_sin_cache_dtype(query)
    rotate(positions, query, key, q, k, layer.head_size, table, layer.is_neox_style, **mrope_options(layer))
    return q, k


HOOKS = HookSet({FORWARD: Swap(mrope)})
