"""Picks the keys of one layer type out of a config, in either spelling."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rope_kernels.checks.options import flag, one_of
from rope_kernels.configs.families import Family
from rope_kernels.configs.model import Model
from rope_kernels.configs.section import Section, agreed, count, list_of, text

_ROPE_DICTS = ("rope_parameters", "rope_scaling")
_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "qk_rope_head_dim", "qk_nope_head_dim")


@dataclass(frozen=True)
class Scheme:
    """How the flat spelling describes several layer types."""

    theta_keys: Mapping[str, str]
    scaled: tuple[str, ...]  # The layer types that a flat dict applies to.
    aliases: Mapping[str, str] = field(default_factory=dict)


SCHEMES = {
    "gemma3": Scheme(
        {"sliding_attention": "rope_local_base_freq", "full_attention": "rope_theta"}, ("full_attention",)
    ),
    "olmo3": Scheme({"sliding_attention": "rope_theta", "full_attention": "rope_theta"}, ("full_attention",)),
    "sliding_window": Scheme(
        {"sliding_attention": "swa_rope_theta", "full_attention": "rope_theta"}, ("full_attention",)
    ),
    "modernbert": Scheme(
        {"sliding_attention": "local_rope_theta", "full_attention": "global_rope_theta"},
        ("sliding_attention", "full_attention"),
    ),
    "deepseek_v4": Scheme(
        {"main": "rope_theta", "compress": "compress_rope_theta"},
        ("compress",),
        {
            "sliding_attention": "main",
            "compressed_sparse_attention": "compress",
            "heavily_compressed_attention": "compress",
        },
    ),
}


@dataclass(frozen=True)
class Layer:
    """A config as one type of layer sees it."""

    config: Section
    rope: Section  # Its rope_parameters or rope_scaling.
    theta_key: str  # Where `config` has theta, if `rope` does not.
    is_deepseek_v4: bool
    model_type: str | None
    family: Family


def distinct_layer_types(model: Model) -> list[str]:
    """Return the rotating layer types that the config tells apart, if any."""
    for key in _ROPE_DICTS:
        rope = model.config.child(key)
        if _is_nested(rope):
            return list(filter(rope.has, rope.values))
    if scheme := _scheme(model):
        return list(scheme.theta_keys)
    if model.config.has("global_head_dim") or model.config.child("per_layer_config").values:
        listed = _listed_layer_types(model.config) or ("sliding_attention", "full_attention")
        return [name for name in dict.fromkeys(listed) if name != "linear_attention"]
    return []


def read_layer(model: Model, layer_type: str | None) -> Layer:
    scheme = _scheme(model)
    if layer_type is not None:
        layer_type = _checked_layer_type(model, scheme, layer_type)
    theta_key = scheme.theta_keys.get(layer_type or "", "rope_theta") if scheme else "rope_theta"
    parameters, scaling = (_rope_dict(model.config.child(key), scheme, layer_type, theta_key) for key in _ROPE_DICTS)
    return Layer(
        config=_with_own_heads(model, layer_type),
        rope=_merged(parameters, scaling),
        theta_key=theta_key,
        is_deepseek_v4=scheme is SCHEMES["deepseek_v4"],
        model_type=model.model_type,
        family=model.family,
    )


def _scheme(model: Model) -> Scheme | None:
    if model.family.layer_scheme:
        return SCHEMES[model.family.layer_scheme]
    # A second theta gives the scheme away, so that an unlisted model's layers do not all get the first.
    for scheme in SCHEMES.values():
        if any(key != "rope_theta" and model.config.has(key) for key in scheme.theta_keys.values()):
            return scheme
    return None


def _is_nested(rope: Section) -> bool:
    given = list(filter(rope.has, rope.values))
    nested = [key for key in given if isinstance(rope.values[key], Mapping)]
    if nested and nested != given:
        flat = next(key for key in given if key not in nested)
        raise ValueError(
            f"config has conflicting keys: {rope.path(nested[0])} is for one layer type, {rope.path(flat)} for all"
        )
    return bool(nested)


def _listed_layer_types(config: Section) -> tuple[str, ...]:
    return config.get(list_of(text), "layer_types") or ()


def _checked_layer_type(model: Model, scheme: Scheme | None, layer_type: str) -> str:
    text("layer_type", layer_type)
    if scheme:
        layer_type = scheme.aliases.get(layer_type, layer_type)
    is_null = any(model.config.child(key).values.get(layer_type, {}) is None for key in _ROPE_DICTS)
    if is_null or layer_type == "linear_attention":
        raise ValueError(f"layer_type must be a layer that has RoPE, got {layer_type!r}")
    choices = distinct_layer_types(model) or list(dict.fromkeys(_listed_layer_types(model.config)))
    return one_of("layer_type", layer_type, choices) if choices else layer_type


def _rope_dict(rope: Section, scheme: Scheme | None, layer_type: str | None, theta_key: str) -> Section:
    if layer_type is not None and _is_nested(rope):
        return rope.child(layer_type)
    if scheme is None:
        return rope
    # A flat dict's theta stands for the top-level rope_theta, so it is not the theta of the other layer type.
    keys = set(rope.values) if layer_type in scheme.scaled else {"rope_theta", "partial_rotary_factor"}
    if theta_key != "rope_theta":
        keys.discard("rope_theta")
    return Section({key: value for key, value in rope.values.items() if key in keys}, rope.prefix)


def _merged(parameters: Section, scaling: Section) -> Section:
    """Join the two spellings, which a converted or edited file may both have."""
    for key in parameters.values.keys() & scaling.values.keys() - {"type", "rope_type"}:
        agreed({section.path(key): section.values[key] for section in (parameters, scaling)})
    # Type names have synonyms, so each is kept to be compared once it is understood.
    old_names = scaling.renamed(scaling_type="type", scaling_rope_type="rope_type")
    return scaling.updated(parameters).updated(old_names)


def _with_own_heads(model: Model, layer_type: str | None) -> Section:
    """Return the config with this layer type's head counts and widths at its top level."""
    config = model.config
    per_layer = _per_layer_head_keys(config, layer_type)
    if layer_type != "full_attention":
        return config.updated(per_layer)
    wide = config.renamed(head_dim="global_head_dim")
    if config.get(flag, "attention_k_eq_v"):  # Gemma-4 ignores its global head count otherwise.
        wide = wide.updated(config.renamed(num_key_value_heads="num_global_key_value_heads"))
    for key in wide.values:
        agreed({section.path(key): section.get(count, key) for section in (wide, per_layer)})
    if model.family.wide_global_heads and "per_layer_config" not in config.values:
        # The top-level head_dim is only the local layers', so it must not stand in for a missing global one.
        config = Section(
            {**config.values, "head_dim": None}, config.prefix, {"head_dim": config.path("global_head_dim")}
        )
    return config.updated(wide).updated(per_layer)


def _per_layer_head_keys(config: Section, layer_type: str | None) -> Section:
    per_layer = config.child("per_layer_config")
    entries = {key: per_layer.child(key) for key in per_layer.values}
    if layer_type is None or not any(entry.has(key) for entry in entries.values() for key in _HEAD_KEYS):
        return Section({})
    by_index = {int(key): entry for key, entry in entries.items() if key.isdecimal()}  # Saved as "05".
    if by_index:
        layer_types = _listed_layer_types(config)
        if not layer_types:
            raise ValueError(f"config has no {config.path('layer_types')} to tell what {per_layer.prefix[:-1]} numbers")
        layers = [by_index.get(index, Section({})) for index, name in enumerate(layer_types) if name == layer_type]
    else:
        layers = [per_layer.child(layer_type)]
    views = [config.updated(layer) for layer in layers]
    for key in _HEAD_KEYS:
        agreed({view.path(key): view.values.get(key) for view in views})
    return layers[0].renamed(**{key: key for key in _HEAD_KEYS}) if layers else Section({})
