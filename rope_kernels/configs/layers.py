"""Finds a config's layer types, and gathers the keys that apply to one."""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rope_kernels.checks.options import one_of
from rope_kernels.configs import layer_lists
from rope_kernels.configs.family import Family
from rope_kernels.configs.layer_heads import config_of_layer_type, heads_may_differ
from rope_kernels.configs.model import Model, why_no_rope
from rope_kernels.configs.nope_layers import NopeLayers, find_nope_layers
from rope_kernels.configs.rope_dict import is_null_entry, nested_layer_types, read_rope_dict, without_scaling
from rope_kernels.configs.schemes import FULL, SCHEMES, SLIDING, LayerScheme, find_scheme
from rope_kernels.configs.section import Check, Section, count, list_of, text

T = TypeVar("T")

_NOT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent")
# Molmo 2 lists the layers that get its scaling by index, and has no layer types for them.
_BY_SCALING = ("scaled", "unscaled")


@dataclass(frozen=True)
class Layer:
    """The part of a config that applies to one layer type."""

    name: str | None
    config: Section
    rope: Section  # Its rope_parameters or rope_scaling.
    scheme: LayerScheme | None
    indices: layer_lists.LayerIndices  # Its layers that rotate, or all its layers if none does.
    nope: NopeLayers | None
    has_rope: bool  # Whether any layer of the model can rotate.
    model_type: str | None
    family: Family
    tp_size: int

    @property
    def theta_key(self) -> str:
        """The key of theta in `config`, for a `rope` that has none."""
        return self.scheme.theta_keys.get(self.name or "", "rope_theta") if self.scheme else "rope_theta"

    @property
    def is_deepseek_v4(self) -> bool:
        return self.scheme is SCHEMES["deepseek_v4"]

    @property
    def rotates(self) -> bool:
        return self.has_rope and not (self.nope and self.nope.all_layers)

    def nope_error(self, advice: str) -> ValueError:
        """Return the error for a layer type that is all NoPE, ending in `advice`."""
        assert self.nope is not None
        layers = f"the layers of layer_type {self.name!r} have" if self.name else "every layer has"
        return ValueError(f"By {self.nope.cause}, {layers} no RoPE{advice}")

    def per_layer(self, check: Check[T], key: str, override: str) -> T | None:
        """Return this layer type's value in a per-layer list, or `None` if `key` holds no list."""
        return layer_lists.shared_entry(self.config, key, check, self.indices, override)


def rope_layer_types(model: Model) -> list[str]:
    """Return the layer types with RoPE, or none if the config treats all layers alike."""
    nopes = {name: find_nope_layers(model, name) for name in _distinct_layer_types(model)}
    return [name for name, nope in nopes.items() if not (nope and nope.all_layers)]


def all_layer_types(model: Model) -> list[str | None]:
    """Return the layer types that differ, with or without RoPE, or only `None`."""
    return [*_distinct_layer_types(model)] or [None]


def read_layer(model: Model, layer_type: str | None) -> Layer:
    scheme = find_scheme(model)
    if layer_type is not None:
        layer_type = _checked_layer_type(model, scheme, layer_type)
    listed_type = None if layer_type in _BY_SCALING else layer_type
    nope = find_nope_layers(model, listed_type)
    indices = nope.rope_layers if nope and not nope.all_layers else layer_lists.indices_of(model.config, listed_type)
    rope = read_rope_dict(model.config, scheme, layer_type)
    return Layer(
        name=layer_type,
        config=config_of_layer_type(model, layer_type),
        rope=rope if _is_scaled(model.config, rope, layer_type, indices) else without_scaling(rope),
        scheme=scheme,
        indices=indices,
        nope=nope,
        has_rope=why_no_rope(model) is None,
        model_type=model.model_type,
        family=model.family,
        tp_size=model.tp_size,
    )


def _distinct_layer_types(model: Model) -> list[str]:
    config = model.config
    if nested := nested_layer_types(config):
        return nested
    if scheme := find_scheme(model):
        return list(scheme.theta_keys)
    if heads_may_differ(model) or config.values.get("yarn_only_types"):
        return _listed_attention_types(config) or [SLIDING, FULL]
    if _scales_only_some(config):
        return list(_BY_SCALING)
    has_lists = any(layer_lists.is_list(config, key) for key in layer_lists.VALUE_LISTS)
    return _listed_attention_types(config) if has_lists else []


def _listed_attention_types(config: Section) -> list[str]:
    return [name for name in dict.fromkeys(layer_lists.listed_layer_types(config)) if name not in _NOT_ATTENTION]


def _checked_layer_type(model: Model, scheme: LayerScheme | None, layer_type: str) -> str:
    text("layer_type", layer_type)
    if scheme:
        layer_type = scheme.aliases.get(layer_type, layer_type)
    is_null = is_null_entry(model.config, layer_type)
    if is_null and model.family.nope_global_layers:
        return layer_type
    if is_null or layer_type in _NOT_ATTENTION:
        raise ValueError(f"layer_type must be a layer that has RoPE, got {layer_type!r}")
    choices = _distinct_layer_types(model)
    if not choices or choices == list(_BY_SCALING):
        listed = list(dict.fromkeys(layer_lists.listed_layer_types(model.config)))
        choices = listed and choices + listed
    return one_of("layer_type", layer_type, choices) if choices else layer_type


def _scaled_layers(config: Section) -> set[int] | None:
    indices = config.get(list_of(partial(count, minimum=0)), "rope_scaling_layers")
    return None if indices is None else set(indices)


def _scales_only_some(config: Section) -> bool:
    scaled = _scaled_layers(config)
    return bool(scaled) and len(scaled or ()) != config.get(count, "num_hidden_layers")


def _is_scaled(config: Section, rope: Section, layer_type: str | None, indices: layer_lists.LayerIndices) -> bool:
    scaled = _scaled_layers(config)
    if scaled is None:
        return True
    if layer_type in _BY_SCALING:
        return layer_type == "scaled"
    if not _scales_only_some(config) or not rope.has("factor"):
        return bool(scaled)
    if indices is None or len({index in scaled for index in indices}) > 1:
        raise ValueError(
            f"layer_type must be one of 'scaled', 'unscaled', since {config.path('rope_scaling_layers')} lists only "
            f"some layers, got {layer_type!r}"
        )
    return not scaled.isdisjoint(indices)
