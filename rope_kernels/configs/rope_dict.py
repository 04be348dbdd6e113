"""Picks one layer type's keys out of `rope_parameters` and `rope_scaling`, flat or nested."""

from collections.abc import Mapping

from rope_kernels.configs.aliases import ROPE_DICTS, SCALING_TYPE, with_standard_keys
from rope_kernels.configs.schemes import LayerScheme
from rope_kernels.configs.section import Section, common_value, list_of, text

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def nested_layer_types(config: Section) -> list[str]:
    return next(filter(None, (_entries(config.child(key)) for key in ROPE_DICTS)), [])


def is_null_entry(config: Section, layer_type: str) -> bool:
    return any(config.child(key).values.get(layer_type, {}) is None for key in ROPE_DICTS)


def read_rope_dict(config: Section, scheme: LayerScheme | None, layer_type: str | None) -> Section:
    parameters, scaling = (_layer_part(config, key, scheme, layer_type) for key in ROPE_DICTS)
    return with_standard_keys(_merged(parameters, scaling))


def without_scaling(rope: Section) -> Section:
    return rope.without(*(key for key in rope.values if key not in _NOT_SCALING))


def _entries(rope: Section) -> list[str]:
    return [key for key, value in rope.values.items() if isinstance(value, Mapping)]


def _layer_part(config: Section, key: str, scheme: LayerScheme | None, layer_type: str | None) -> Section:
    rope = config.child(key)
    if layer_type is not None and _entries(rope):
        own = rope.child(layer_type)
        # Plain values beside the layers are their defaults, but a layer's own type replaces every alias of it.
        defaults = rope.without(*_entries(rope), *(SCALING_TYPE if any(map(own.has, SCALING_TYPE)) else ()))
        return own.updated(defaults).updated(own)
    scaled = config.get(list_of(text), "yarn_only_types") or (scheme.scaled if scheme else None)
    if scaled is not None and layer_type not in scaled:
        rope = without_scaling(rope)
    # A flat dict's theta stands for the top-level rope_theta, so it is not the theta of the other layer type.
    if scheme and scheme.theta_keys.get(layer_type or "", "rope_theta") != "rope_theta":
        rope = rope.without("rope_theta")
    return rope


def _merged(parameters: Section, scaling: Section) -> Section:
    """Return `rope_parameters` and `rope_scaling` as one dict. A converted or edited file may have both."""
    for key in parameters.values.keys() & scaling.values.keys() - {"type", "rope_type"}:
        common_value({section.path(key): section.values[key] for section in (parameters, scaling)})
    # Type names have synonyms, so each is kept to be compared once it is understood.
    old_names = scaling.renamed(scaling_type="type", scaling_rope_type="rope_type")
    return scaling.updated(parameters).updated(old_names)
