"""How many rows a model's table needs."""

from rope_kernels.configs.aliases import CONTEXT, ORIGINAL_CONTEXT
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.section import count
from rope_kernels.tables.cos_sin import MAX_POSITIONS
from rope_kernels.tables.frequencies import DynamicNTK, Linear, LongRoPE, Scaling, YaRN

# No config bounds a video's length in seconds. This is vLLM's allowance.
_VIDEO_TIME_FACTOR = 4


def context_length(layer: Layer) -> int:
    return layer.config.require(count, *CONTEXT, override="max_positions")


def table_rows(layer: Layer, scaling: Scaling | None, has_mrope: bool) -> int:
    context = context_length(layer)
    if isinstance(scaling, DynamicNTK | LongRoPE):  # More rows would change their frequencies.
        return context
    rows = max(context, _stretched_context(layer, scaling))
    if has_mrope and layer.family.mrope_counts_seconds:
        rows *= _VIDEO_TIME_FACTOR
    return max(context, int(min(rows, MAX_POSITIONS)))


def _stretched_context(layer: Layer, scaling: Scaling | None) -> float:
    """A scaling is often added to a config whose max_position_embeddings stays the trained length."""
    if isinstance(scaling, YaRN):
        return scaling.factor * scaling.original_max_positions
    # A model that scales only some layer types, as Gemma-3 does, was trained so and states its whole length.
    if isinstance(scaling, Linear) and layer.scheme is None:
        return scaling.factor * (layer.rope.get(count, ORIGINAL_CONTEXT) or context_length(layer))
    return 0
