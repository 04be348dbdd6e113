"""Finds the head counts and widths of one layer type, where they differ from the top-level ones."""

from rope_kernels.checks.options import flag
from rope_kernels.configs.aliases import with_standard_keys
from rope_kernels.configs.defaults import default_value
from rope_kernels.configs.layer_lists import listed_layer_types
from rope_kernels.configs.model import Model
from rope_kernels.configs.schemes import FULL, SLIDING
from rope_kernels.configs.section import Section, common_value, count


def heads_may_differ(model: Model) -> bool:
    config = model.config
    return bool(
        config.has("global_head_dim") or config.child("per_layer_config").values or _sliding_heads(model).values
    )


def config_of_layer_type(model: Model, layer_type: str | None) -> Section:
    """Return the config with this layer type's head counts and widths at its top level."""
    config, family = model.config, model.family
    per_layer = _per_layer_heads(model, layer_type)
    if layer_type == SLIDING:
        return config.updated(_sliding_heads(model)).updated(per_layer)
    if layer_type != FULL:
        return config.updated(per_layer)
    wide = config.renamed(head_dim="global_head_dim")
    if family.global_kv_switch is None or config.get(flag, family.global_kv_switch):
        wide = wide.updated(config.renamed(num_key_value_heads="num_global_key_value_heads"))
    for key in wide.values:
        common_value({section.path(key): section.get(count, key) for section in (wide, per_layer)})
    if family.wide_global_heads and "per_layer_config" not in config.values:
        # The top-level head_dim is only the local layers', so it must not stand in for a missing global one.
        config = Section(
            {**config.values, "head_dim": None}, config.prefix, {"head_dim": config.path("global_head_dim")}
        )
    return config.updated(wide).updated(per_layer)


def _sliding_heads(model: Model) -> Section:
    config, keys, factor = model.config, model.layer_keys, model.family.sliding_kv_factor
    defaults = {}
    if "per_layer_config" not in config.values:
        defaults = {key: value for key in keys if (value := default_value(model.model_type, f"swa_{key}"))}
    if factor != 1:
        key = "num_key_value_heads"
        defaults[key] = factor * (config.get(count, key) or default_value(model.model_type, key) or 1)
    own = Section(defaults, config.prefix)
    return (
        own.updated(_only(with_standard_keys(config.child_if_mapping("attention_other_setting")), keys))
        .updated(config.renamed(num_attention_heads="num_sliding_attention_heads"))
        .updated(config.renamed(**{key: f"swa_{key}" for key in keys}))
    )


def _only(section: Section, keys: tuple[str, ...]) -> Section:
    return section.renamed(**{key: key for key in keys})


def _per_layer_heads(model: Model, layer_type: str | None) -> Section:
    config, keys = model.config, model.layer_keys
    per_layer = config.child("per_layer_config")
    entries = {key: per_layer.child(key) for key in per_layer.values}
    if layer_type is None or not any(_only(entry, keys).values for entry in entries.values()):
        return Section({})
    by_index = {int(key): entry for key, entry in entries.items() if key.isdecimal()}  # Saved as "05".
    if by_index:
        layer_types = listed_layer_types(config)
        if not layer_types:
            raise ValueError(f"config has no {config.path('layer_types')} to tell what {per_layer.prefix[:-1]} numbers")
        layers = [by_index.get(index, Section({})) for index, name in enumerate(layer_types) if name == layer_type]
    else:
        layers = [per_layer.child(layer_type)]
    views = [_only(config, keys).updated(layer) for layer in layers]
    for key in keys:
        common_value({view.path(key): view.values.get(key) for view in views})
    return _only(layers[0], keys) if layers else Section({})
