"""Reads a layer's theta and scaling."""

from collections.abc import Callable
from typing import Any

from rope_kernels.checks.options import finite, flag, one_of, positive
from rope_kernels.configs.aliases import CONTEXT, FRACTION, ORIGINAL_CONTEXT, SCALING_TYPE, THETA
from rope_kernels.configs.layer_lists import is_list
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.section import common_value, count, list_of, missing_key_error, text
from rope_kernels.tables.frequencies import Frequencies
from rope_kernels.tables.scalings import (
    DynamicNTK,
    Linear,
    Llama3,
    LongRoPE,
    Proportional,
    Scaling,
    YaRN,
    yarn_amplitude,
)

_TRAINED_CONTEXT = "max_trained_positions"
# The engines' names for YaRN as DeepSeek has it. They differ only in a factor on the softmax scale.
_DEEPSEEK_YARN = ("deepseek_yarn", "deepseek_llama_scaling")
_SYNONYMS = {"su": "longrope", **dict.fromkeys(_DEEPSEEK_YARN, "yarn")}
_YARN_SHAPE_KEYS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# What each scaling reads in the dict. Any other key there is reported.
_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor", "alpha", _TRAINED_CONTEXT),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "apply_yarn_scaling", "truncate", *_YARN_SHAPE_KEYS),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"),
    "proportional": ("factor",),
}


def scaling_names(layer: Layer) -> dict[str, str]:
    """Return `{key path: scaling name}` for each type key in the RoPE dict."""
    return {layer.rope.path(key): name for key in SCALING_TYPE if (name := layer.rope.get(text, key)) is not None}


def scaling_keys(layer: Layer) -> set[str]:
    """Return the keys of the RoPE dict that its scaling reads."""
    if _is_deepseek_yarn(layer):
        return {"factor", *_YARN_SHAPE_KEYS}
    names = [_standard_name(layer, name) for key in SCALING_TYPE if isinstance(name := layer.rope.values.get(key), str)]
    keys = {key for name in names for key in _KEYS.get(name, ())}
    if layer.rope.values.get("apply_yarn_scaling") is False:
        keys.add("attn_factor")
    if "dynamic" in names and layer.rope.values.get("alpha"):  # Hunyuan's files have these, and its code does not.
        keys.update(_YARN_SHAPE_KEYS)
    return keys


def rotary_fraction(layer: Layer) -> tuple[str, float] | None:
    """Return the key that gives the rotating share of a head, and its value."""
    if not any(map(layer.rope.has, FRACTION)):
        key = "partial_rotary_factors"
        if listed := layer.per_layer(_fraction, key, "rotary_dim"):
            return layer.config.path(key), listed
    for section in (layer.rope, layer.config):
        if fraction := section.get(_fraction, *FRACTION):
            return section.path(next(filter(section.has, FRACTION))), fraction
    return None


def _fraction(name: str, value: object) -> float:
    fraction = positive(name, value)
    if fraction > 1:
        raise ValueError(f"{name} must be at most 1, got {fraction}")
    return fraction


def read_frequencies(layer: Layer, max_positions: int) -> Frequencies:
    if layer.family.learned_frequencies:
        raise ValueError(
            f"model_type {layer.model_type!r} learns its frequencies, so its config does not give the table. "
            "Pass frequencies=None, and the model's table to execute."
        )
    scaling = _READERS[_scaling_type(layer)](layer, max_positions)
    return Frequencies(_theta(layer), scaling)


def _theta(layer: Layer) -> float:
    config = layer.config
    keys = THETA if layer.theta_key == "rope_theta" else (layer.theta_key,)
    return (
        (None if layer.family.layer_theta_is_flag else layer.per_layer(finite, "layer_rope_theta", "frequencies"))
        or layer.rope.get(positive, "rope_theta")
        or layer.family.theta
        or (layer.per_layer(positive, "rope_theta", "frequencies") if is_list(config, "rope_theta") else None)
        or config.require(positive, *keys, override="frequencies")
    )


def _standard_name(layer: Layer, name: str) -> str:
    return "longrope" if name == "yarn" and layer.family.yarn_means_longrope else _SYNONYMS.get(name, name)


def _is_deepseek_yarn(layer: Layer) -> bool:
    return any(layer.rope.values.get(key) in _DEEPSEEK_YARN for key in SCALING_TYPE)


def _scaling_type(layer: Layer) -> str:
    names = {path: one_of(path, name, (*_READERS, *_SYNONYMS, "mrope")) for path, name in scaling_names(layer).items()}
    # "mrope" is about positions, and leaves the scaling to any other key.
    name = common_value({path: _standard_name(layer, name) for path, name in names.items() if name != "mrope"})
    if name is None and any(map(layer.rope.has, ("factor", "alpha", "short_factor", "long_factor"))):
        raise missing_key_error(layer.rope.path("rope_type"), "frequencies")
    return name or "default"


def _number(layer: Layer, key: str) -> float:
    return layer.rope.require(positive, key, override="frequencies")


def _context(layer: Layer) -> int:
    return layer.config.require(count, *CONTEXT, override="frequencies")


def _original_context(layer: Layer) -> int:
    sections = (layer.rope, layer.config)  # Phi-3 keeps it at the top level.
    length = common_value(
        {section.path(ORIGINAL_CONTEXT): section.get(count, ORIGINAL_CONTEXT) for section in sections}
    )
    if length is None:
        raise missing_key_error(layer.rope.path(ORIGINAL_CONTEXT), "frequencies")
    return length


def _dynamic(layer: Layer, max_positions: int) -> Scaling:
    if layer.rope.get(finite, "alpha"):
        return DynamicNTK(alpha=_number(layer, "alpha"))
    trained = layer.rope.get(count, _TRAINED_CONTEXT) or layer.config.get(count, _TRAINED_CONTEXT)
    return DynamicNTK(factor=_number(layer, "factor"), original_max_positions=trained or _context(layer))


def _llama3(layer: Layer, max_positions: int) -> Scaling:
    return Llama3(
        factor=_number(layer, "factor"),
        original_max_positions=_original_context(layer),
        low_freq_factor=_number(layer, "low_freq_factor"),
        high_freq_factor=_number(layer, "high_freq_factor"),
    )


def _yarn(layer: Layer, max_positions: int) -> Scaling:
    rope, original = layer.rope, _original_context(layer)
    # transformers reads a null factor, unlike an absent one, as the ratio of the two context lengths.
    is_null = "factor" in rope.values and not rope.has("factor")
    factor = _context(layer) / original if is_null else _number(layer, "factor")

    optional: dict[str, Any] = {key: beta for key in ("beta_fast", "beta_slow") if (beta := rope.get(finite, key))}
    if rope.has("truncate") and not _is_deepseek_yarn(layer):
        optional["truncate"] = rope.get(flag, "truncate")
    return YaRN(factor=factor, original_max_positions=original, amplitude=_yarn_amplitude(layer, factor), **optional)


def _yarn_amplitude(layer: Layer, factor: float) -> float | None:
    """Return the factor on cos and sin, or `None` for YaRN's own."""
    rope, is_deepseek = layer.rope, _is_deepseek_yarn(layer)
    mscale, mscale_all_dim = rope.get(finite, "mscale"), rope.get(finite, "mscale_all_dim")
    if not is_deepseek and (stated := rope.get(positive, "attention_factor")):
        return stated
    if not is_deepseek and rope.get(flag, "apply_yarn_scaling") is False:
        return rope.get(positive, "attn_factor") or 1.0
    if layer.is_deepseek_v4:
        return 1.0
    if is_deepseek or (mscale and mscale_all_dim):  # transformers ignores either one alone.
        return yarn_amplitude(factor, 1 if mscale is None else mscale) / yarn_amplitude(factor, mscale_all_dim or 0)
    return None


def _longrope(layer: Layer, max_positions: int) -> Scaling:
    rope, original = layer.rope, _original_context(layer)
    mscale_key = "long_mscale" if max_positions > original else "short_mscale"  # Phi-3.5-MoE's amplitudes.
    return LongRoPE(
        factor=rope.get(positive, "factor") or _context(layer) / original,
        original_max_positions=original,
        short_factors=rope.require(list_of(positive), "short_factor", override="frequencies"),
        long_factors=rope.require(list_of(positive), "long_factor", override="frequencies"),
        amplitude=rope.get(positive, "attention_factor", mscale_key),
    )


def _proportional(layer: Layer, max_positions: int) -> Scaling:
    stated = rotary_fraction(layer)
    return Proportional(fraction=stated[1] if stated else 1.0, factor=layer.rope.get(positive, "factor") or 1.0)


_READERS: dict[str, Callable[[Layer, int], Scaling | None]] = {
    "default": lambda layer, max_positions: None,
    "linear": lambda layer, max_positions: Linear(factor=_number(layer, "factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
