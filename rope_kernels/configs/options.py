"""The constructor keywords of each op, from a config and the caller's overrides."""

from collections.abc import Callable, Mapping
from typing import Any

from rope_kernels.checks.options import integer
from rope_kernels.configs import geometry
from rope_kernels.configs.families import UNLISTED
from rope_kernels.configs.frequencies import CONTEXT_KEYS, read_frequencies
from rope_kernels.configs.layers import Layer, distinct_layer_types, read_layer
from rope_kernels.configs.model import read_model
from rope_kernels.configs.norm import norm_options
from rope_kernels.configs.section import count
from rope_kernels.configs.source import ConfigSource

Options = dict[str, Any]


def rope_options(config: ConfigSource, layer_type: str | None, overrides: Mapping[str, Any]) -> Options:
    """Return the keywords of `RoPEForward`."""
    return _read(_add_rope, config, layer_type, overrides)


def fused_options(config: ConfigSource, layer_type: str | None, overrides: Mapping[str, Any]) -> Options:
    """Return the keywords of `FusedRoPEForward`."""
    return _read(_add_fused, config, layer_type, overrides)


def tail_options(config: ConfigSource, layer_type: str | None, overrides: Mapping[str, Any]) -> Options:
    """Return the keywords of `TailRoPEForward`."""
    return _read(_add_tail, config, layer_type, overrides)


def _read(
    add: Callable[[Layer, Options], None], config: ConfigSource, layer_type: str | None, overrides: Mapping[str, Any]
) -> Options:
    model = read_model(config)

    def options_of(name: str | None) -> Options:
        options = dict(overrides)
        add(read_layer(model, name), options)
        return options

    choices = distinct_layer_types(model)
    if layer_type is not None or not choices:
        return options_of(layer_type)
    first, *others = map(options_of, choices)
    if any(other != first for other in others):
        raise ValueError(
            f"layer_type must be one of {', '.join(map(repr, choices))}, since the config's layers differ, got None"
        )
    return first


def _fill(options: Options, keyword: str, read: Callable[[], Any]) -> None:
    """Read a keyword from the config only if it is not overridden, so that an override excuses a missing key."""
    if keyword not in options:
        options[keyword] = read()


def _add_table(layer: Layer, options: Options) -> None:
    if "frequencies" in options and options["frequencies"] is None:  # The caller brings the table.
        return
    _fill(options, "max_positions", lambda: layer.config.require(count, *CONTEXT_KEYS, override="max_positions"))
    _fill(options, "frequencies", lambda: read_frequencies(layer, integer("max_positions", options["max_positions"])))


def _add_rope(layer: Layer, options: Options) -> None:
    _fill(options, "num_kv_heads", lambda: geometry.num_kv_heads(layer, options))
    _fill(options, "num_heads", lambda: geometry.num_heads(layer))
    _fill(options, "head_dim", lambda: geometry.head_dim(layer))
    head_dim = integer("head_dim", options["head_dim"])
    _fill(options, "rotary_dim", lambda: geometry.rotary_dim(layer, head_dim))
    if geometry.turns_last_channels(layer) and options["rotary_dim"] is not None:
        _fill(options, "rotary_offset", lambda: max(head_dim - integer("rotary_dim", options["rotary_dim"]), 0))
    _fill(options, "interleaved", lambda: geometry.interleaved(layer))
    _fill(options, "mrope_section", lambda: geometry.mrope_section(layer))
    if options["mrope_section"] is not None:
        _fill(options, "mrope_interleaved", lambda: geometry.mrope_interleaved(layer))
    if layer.family.inverse:
        options.setdefault("inverse", True)
    _add_table(layer, options)


def _add_fused(layer: Layer, options: Options) -> None:
    _add_rope(layer, options)
    options.update(norm_options(layer, options) | options)


def _add_tail(layer: Layer, options: Options) -> None:
    # Of an unlisted model the pairing is not known, so the caller's choice of op decides.
    adjacent = geometry.interleaved(layer) or (layer.family is UNLISTED and not layer.config.has("rope_interleave"))
    if not (adjacent and geometry.turns_last_channels(layer)) or geometry.mrope_section(layer):
        raise ValueError(
            "config must be of a model that turns the last channels of a head in adjacent pairs by one position, as "
            f"DeepSeek V4 does, got model_type {layer.model_type!r}. Use RoPEForward.from_config."
        )
    _fill(options, "num_heads", lambda: geometry.num_heads(layer))
    _fill(options, "head_dim", lambda: geometry.whole_head_dim(layer))
    _fill(options, "rotary_dim", lambda: geometry.rotary_dim(layer, integer("head_dim", options["head_dim"])))
    _add_table(layer, options)
