"""Reads the norm that a layer applies to Q, K and V."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rope_kernels.checks.options import finite, flag, positive
from rope_kernels.configs.aliases import EPS
from rope_kernels.configs.families import UNKNOWN
from rope_kernels.configs.family import Norm
from rope_kernels.configs.layers import Layer
from rope_kernels.tables.frequencies import table_amplitude

_NORM_SWITCHES = ("use_qk_norm", "qk_norm", "qk_layernorm")
_ACROSS_HEADS = ("olmo", "per_layer")  # Values of qk_norm_type.


class OtherNormError(ValueError):
    """The config is sound, but its model has a norm that our op does not, or may not, compute."""


def norm_options(layer: Layer, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fused op's norm keywords, leaving out those that would have no effect."""
    norm = layer.family.norm
    qk_norm = overrides["qk_norm"] if "qk_norm" in overrides else _has_qk_norm(layer)
    # The normalized V is written to the cache and nowhere else.
    v_norm = overrides.get("v_norm", layer.family.v_norm and overrides.get("cache_dtype") is not None)
    options = {"qk_norm": qk_norm, "v_norm": v_norm}
    if qk_norm:
        options["norm_weights"] = overrides.get("norm_weights", norm is not Norm.WEIGHTLESS)
        options["weight_offset"] = 1.0 if options["norm_weights"] and norm is Norm.ONE_PLUS_WEIGHT else 0.0
    if (qk_norm or v_norm) and "eps" not in overrides:
        options["eps"] = layer.config.require(positive, *EPS, override="eps")
    return options


def without_amplitude(layer: Layer, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `frequencies` and `eps` of a model whose norm follows RoPE, and so cancels the table's amplitude."""
    frequencies = options.get("frequencies")
    if not (layer.family.norm_after_rotation and options["qk_norm"] and frequencies):
        return {}
    if (amplitude := table_amplitude(frequencies)) == 1:
        return {}
    scaling = replace(frequencies.scaling, amplitude=1.0)
    return {"frequencies": replace(frequencies, scaling=scaling), "eps": finite("eps", options["eps"]) / amplitude**2}


def _has_qk_norm(layer: Layer) -> bool:
    config, family = layer.config, layer.family
    if family is UNKNOWN:
        for key in _NORM_SWITCHES:
            if config.values.get(key):
                raise OtherNormError(
                    f"config sets {config.path(key)}, but the norm of model_type {layer.model_type!r} is not known. "
                    "Pass qk_norm=, and weight_offset= if it is not 0."
                )
    if family.norm_switch and not config.require(flag, family.norm_switch, override="qk_norm"):
        return False
    if family.norm in (Norm.NONE, Norm.K_ONLY) or (family.norm_needs_rope and not layer.rotates):
        return False
    if family.norm is Norm.UNSUPPORTED or config.values.get("qk_norm_type") in _ACROSS_HEADS:
        raise OtherNormError(
            f"model_type {layer.model_type!r} does not normalize Q and K as the fused op does, head by head before "
            "the rotation. Pass qk_norm=False and apply the model's norm yourself."
        )
    return True
