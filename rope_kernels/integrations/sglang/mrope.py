"""The Triton kernel of `MRotaryEmbedding`, which rotates by three axes."""

from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.calls import mrope_options, rotate
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap

FORWARD = "sglang.srt.layers.rotary_embedding.mrope.MRotaryEmbedding.forward_triton"


def mrope(layer: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    if layer.mrope_interleaved_glm:
        raise Unsupported("GLM orders its axes in its own way")
    layer._match_cos_sin_cache_dtype(query)
    table = layer.cos_sin_cache
    rotate(positions, query, key, query, key, layer.head_size, table, layer.is_neox_style, **mrope_options(layer))
    return query, key


HOOKS = HookSet({FORWARD: Swap(mrope)})
