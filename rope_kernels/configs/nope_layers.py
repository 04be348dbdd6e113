"""Finds the NoPE layers of a model whose other layers have RoPE."""

from dataclasses import dataclass

from rope_kernels.checks.options import finite
from rope_kernels.configs import layer_lists
from rope_kernels.configs.model import Model
from rope_kernels.configs.rope_dict import is_null_entry, nested_layer_types
from rope_kernels.configs.schemes import FULL
from rope_kernels.configs.section import list_of, text

_GLOBAL_LAYERS = (FULL, "indexed_attention")


@dataclass(frozen=True)
class NopeLayers:
    """The layers of one layer type that have no RoPE."""

    cause: str  # The key or the model type that says so, for messages.
    all_layers: bool
    rope_layers: layer_lists.LayerIndices  # Those that do have RoPE.


def find_nope_layers(model: Model, layer_type: str | None) -> NopeLayers | None:
    config, family = model.config, model.family
    indices = layer_lists.indices_of(config, layer_type)
    by_type = f"model_type {model.model_type!r}"
    # Without layer_types a list does not say which layers are meant, but the family may.
    if indices is None and layer_type is not None and family.nope_global_layers:
        if _is_nope_type(model, layer_type):
            return NopeLayers(by_type, not _dense_layers_rotate(model), None)
        if layer_type not in _GLOBAL_LAYERS:
            return None
    for key in layer_lists.ROPE_FLAG_LISTS:
        if switches := layer_lists.entries(config, key, _is_on, indices):
            rope_layers = [index for index, is_on in switches.items() if is_on]
            return (
                None
                if len(rope_layers) == len(switches)
                else NopeLayers(config.path(key), not rope_layers, rope_layers)
            )
    if not family.nope_global_layers:
        return None
    asked = [layer_type] if layer_type else layer_lists.listed_layer_types(config)
    if asked and all(_is_nope_type(model, name) for name in set(asked)):
        return NopeLayers(by_type, not _dense_layers_rotate(model), indices)
    return None


def _is_on(name: str, value: object) -> bool:
    return value if isinstance(value, bool) else finite(name, value) != 0


def _is_nope_type(model: Model, layer_type: str) -> bool:
    config, family = model.config, model.family
    if not family.nope_global_layers:
        return False
    if nested_layer_types(config):
        return is_null_entry(config, layer_type)
    has_no_window = family.window_key is not None and config.values.get(family.window_key, True) is None
    return layer_type in _GLOBAL_LAYERS and not has_no_window


def _dense_layers_rotate(model: Model) -> bool:
    config = model.config
    if not model.family.dense_layers_rotate or config.values.get("prefix_dense_sliding_window_pattern", 1) != 1:
        return False
    kinds = config.get(list_of(text), "mlp_layer_types")
    return "dense" in kinds if kinds else bool(config.values.get("first_k_dense_replace"))
