"""Reads the lists that have an entry for each layer."""

from collections.abc import Sequence
from typing import TypeVar

from rope_kernels.configs.section import Check, Section, list_of, text

# In each of these, whatever its name says, a zero marks a layer without RoPE.
ROPE_FLAG_LISTS = ("no_rope_layers", "use_rope_layers", "layer_rope_theta")
VALUE_LISTS = (
    "layer_rope_theta",
    "rope_theta",
    "partial_rotary_factors",
    "num_attention_heads_per_layer",
    "num_key_value_heads_per_layer",
)

T = TypeVar("T")
LayerIndices = Sequence[int] | None  # The indices of some layers, or None for all.


def listed_layer_types(config: Section) -> tuple[str, ...]:
    return config.get(list_of(text), "layer_types") or ()


def indices_of(config: Section, layer_type: str | None) -> LayerIndices:
    if layer_type is None or not (listed := listed_layer_types(config)):
        return None
    return [index for index, name in enumerate(listed) if name == layer_type]


def is_list(config: Section, key: str) -> bool:
    return isinstance(config.values.get(key), list | tuple) and bool(config.values[key])


def entries(config: Section, key: str, check: Check[T], indices: LayerIndices) -> dict[int, T]:
    """Return these layers' entries by index, or none if the key holds no list."""
    values = list_of(check)(config.path(key), config.values[key]) if is_list(config, key) else ()
    if indices is None or not values:
        return dict(enumerate(values))
    if indices and indices[-1] >= len(values):
        raise ValueError(f"{config.path(key)} must have an entry for layer {indices[-1]}, got {len(values)} entries")
    return {index: values[index] for index in indices}


def shared_entry(config: Section, key: str, check: Check[T], indices: LayerIndices, override: str) -> T | None:
    """Return the entry that all these layers have."""
    first_with: dict[T, int] = {}
    for index, value in entries(config, key, check, indices).items():
        first_with.setdefault(value, index)
    if len(first_with) > 1:
        listing = " but ".join(f"{value!r} for layer {index}" for value, index in list(first_with.items())[:2])
        raise ValueError(
            f"{config.path(key)} gives {listing}, and {config.path('layer_types')} does not tell them apart. "
            f"Build an op for each, with {override}=."
        )
    return next(iter(first_with), None)
