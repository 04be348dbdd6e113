"""The constructor keywords of each op, from a config and the caller's overrides."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from rope_kernels.checks.options import integer, positive
from rope_kernels.configs import geometry, latent
from rope_kernels.configs.aliases import EPS
from rope_kernels.configs.assumptions import assumptions
from rope_kernels.configs.families import UNKNOWN
from rope_kernels.configs.frequencies import read_frequencies
from rope_kernels.configs.layers import Layer, read_layer, rope_layer_types
from rope_kernels.configs.model import Model, read_model, why_no_rope
from rope_kernels.configs.norm import norm_options, without_amplitude
from rope_kernels.configs.source import ConfigSource
from rope_kernels.configs.table_length import context_length, table_rows
from rope_kernels.configs.unread import unread_keys
from rope_kernels.configs.warning import Assumption, warn

Options = dict[str, Any]
Overrides = Mapping[str, Any]


def rope_options(config: ConfigSource, layer_type: str | None, overrides: Overrides, tp_size: int = 1) -> Options:
    """Return the keywords of `RoPEForward`."""
    return _read(_add_rope, _model_with_rope(config), layer_type, overrides, tp_size)


def fused_options(config: ConfigSource, layer_type: str | None, overrides: Overrides, tp_size: int = 1) -> Options:
    """Return the keywords of `FusedRoPEForward`."""
    return _read(_add_fused, _model_with_rope(config), layer_type, overrides, tp_size)


def tail_options(config: ConfigSource, layer_type: str | None, overrides: Overrides, tp_size: int = 1) -> Options:
    """Return the keywords of `TailRoPEForward`."""
    return _read(_add_tail, _model_with_rope(config), layer_type, overrides, tp_size)


def latent_options(config: ConfigSource, layer_type: str | None, overrides: Overrides, tp_size: int = 1) -> Options:
    """Return the keywords of `LatentRoPEForward`."""
    model = read_model(config)
    latent.require_latent(model, overrides)
    return _read(_add_latent, replace(model, layer_keys=latent.LAYER_KEYS), layer_type, overrides, tp_size)


def _model_with_rope(config: ConfigSource) -> Model:
    model = read_model(config)
    if reason := why_no_rope(model):
        raise ValueError(reason)
    return model


def _read(
    add: Callable[[Layer, Options], None], model: Model, layer_type: str | None, overrides: Overrides, tp_size: int
) -> Options:
    model = replace(model, tp_size=integer("tp_size", tp_size))
    assumed: list[Assumption] = []

    def options_of(name: str | None) -> Options:
        layer, options = read_layer(model, name), dict(overrides)
        add(layer, options)
        assumed.extend(assumptions(model, layer, options, layer_type_given=layer_type is not None))
        assumed.extend(unread_keys(layer, options))
        return options

    choices = rope_layer_types(model) if layer_type is None else []
    first, *others = map(options_of, choices) if choices else [options_of(layer_type)]
    if any(other != first for other in others):
        raise ValueError(
            f"layer_type must be one of {', '.join(map(repr, choices))}, since the config's layers differ, got None"
        )
    warn(assumed, overrides)
    return first


def _fill(options: Options, keyword: str, read: Callable[[], Any]) -> None:
    """Set a keyword that is not overridden. `read` is lazy, so that an overridden keyword's keys may be missing."""
    if keyword not in options:
        options[keyword] = read()


def _add_table(layer: Layer, options: Options) -> None:
    if "frequencies" in options and options["frequencies"] is None:  # The caller brings the table.
        return
    length = options["max_positions"] if "max_positions" in options else context_length(layer)
    _fill(options, "frequencies", lambda: read_frequencies(layer, integer("max_positions", length)))
    scaling = getattr(options["frequencies"], "scaling", None)
    _fill(options, "max_positions", lambda: table_rows(layer, scaling, bool(options.get("mrope_section"))))


def _require_rope(layer: Layer, options: Options) -> None:
    if layer.nope and not layer.rotates and "rotary_dim" not in options:
        raise layer.nope_error(". Skip the op there, or use FusedRoPEForward.")


def _add_heads(layer: Layer, options: Options) -> None:
    _fill(options, "num_kv_heads", lambda: geometry.num_kv_heads(layer, options))
    _fill(options, "num_heads", lambda: geometry.num_heads(layer))
    _fill(options, "head_dim", lambda: geometry.head_dim(layer))


def _add_axes(layer: Layer, options: Options) -> None:
    _fill(options, "mrope_section", lambda: geometry.mrope_section(layer))
    if options["mrope_section"] is not None:
        _fill(options, "mrope_interleaved", lambda: geometry.mrope_interleaved(layer))


def _assumes_adjacent(layer: Layer) -> bool:
    """Whether to assume adjacent pairs: the type is unknown, and the caller chose one of DeepSeek's ops."""
    return layer.family is UNKNOWN and not layer.config.has("rope_interleave")


def _add_rope(layer: Layer, options: Options) -> None:
    _require_rope(layer, options)
    _add_heads(layer, options)
    head_dim = integer("head_dim", options["head_dim"])
    _fill(options, "rotary_dim", lambda: geometry.rotary_dim(layer, head_dim))
    if geometry.rotates_last_channels(layer) and options["rotary_dim"] is not None:
        _fill(options, "rotary_offset", lambda: max(head_dim - integer("rotary_dim", options["rotary_dim"]), 0))
    _fill(options, "interleaved", lambda: geometry.interleaved(layer))
    _add_axes(layer, options)
    if layer.family.inverse:
        options.setdefault("inverse", True)
    _add_table(layer, options)


def _add_fused(layer: Layer, options: Options) -> None:
    given = set(options)
    if not layer.rotates:
        options.setdefault("rotary_dim", 0)
    if options.get("rotary_dim") == 0:
        _add_heads(layer, options)
        options.setdefault("interleaved", False)
        options.setdefault("mrope_section", None)
        if options.get("frequencies") is None:  # There is no table for it to size.
            options.pop("max_positions", None)
        else:
            _add_table(layer, options)
    else:
        _add_rope(layer, options)
    options.update(norm_options(layer, options) | options)
    if "frequencies" not in given:
        options.update({key: value for key, value in without_amplitude(layer, options).items() if key not in given})
    wants_v = options.get("cache_dtype") is not None and "v_head_dim" not in options
    if wants_v and (width := geometry.v_head_dim(layer)) not in (None, options["head_dim"]):
        options["v_head_dim"] = width


def _add_tail(layer: Layer, options: Options) -> None:
    adjacent = geometry.interleaved(layer) or _assumes_adjacent(layer)
    if not (adjacent and geometry.rotates_last_channels(layer)) or geometry.mrope_section(layer):
        raise ValueError(
            "config must be of a model that rotates the last channels of a head in adjacent pairs by one position, as "
            f"DeepSeek V4 does, got model_type {layer.model_type!r}. Use RoPEForward.from_config."
        )
    _require_rope(layer, options)
    _fill(options, "num_heads", lambda: geometry.num_heads(layer))
    _fill(options, "head_dim", lambda: geometry.whole_head_dim(layer))
    _fill(options, "rotary_dim", lambda: geometry.rotary_dim(layer, integer("head_dim", options["head_dim"])))
    _add_table(layer, options)


def _add_latent(layer: Layer, options: Options) -> None:
    if layer.has_rope and not layer.rotates and "frequencies" not in options:
        raise layer.nope_error(", and may have no k_pe. Skip the op there.")
    _fill(options, "rotary_dim", lambda: latent.rotary_dim(layer))
    rotary_dim = integer("rotary_dim", options["rotary_dim"], minimum=0)
    # With no q_pe, the op has work for Q only if it is to copy q_nope.
    _fill(options, "num_heads", lambda: geometry.num_heads(layer) if rotary_dim or options.get("nope_dim") else 0)
    _fill(options, "latent_dim", lambda: latent.latent_dim(layer, rotary_dim))
    _fill(options, "norm", lambda: latent.norm_span(layer))
    if options["norm"] is not None:
        # As vLLM and SGLang do. Most of transformers' MLA classes keep 1e-6 whatever the config says.
        _fill(options, "eps", lambda: layer.config.require(positive, *EPS, override="eps"))
    if not rotary_dim:
        options |= {"frequencies": None, "max_positions": None}
        return
    if layer.has_rope:
        _fill(options, "interleaved", lambda: _assumes_adjacent(layer) or geometry.interleaved(layer))
        _add_axes(layer, options)
    else:
        options.setdefault("frequencies", latent.zero_frequencies(rotary_dim))
    _add_table(layer, options)
