"""Reads a layer's heads, which of their channels rotate, and how those are paired and positioned."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rope_kernels.checks.options import flag, integer
from rope_kernels.configs.aliases import HEADS, HIDDEN_SIZE, KV_HEADS
from rope_kernels.configs.defaults import default_value
from rope_kernels.configs.frequencies import rotary_fraction, scaling_names
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.section import common_value, count, list_of, missing_key_error


def is_latent(layer: Layer) -> bool:
    """Whether this is MLA, where the rotating channels are a slice apart from the rest of the head."""
    return layer.family.latent or (layer.config.has("qk_rope_head_dim") and not layer.is_deepseek_v4)


def rotates_last_channels(layer: Layer) -> bool:
    return layer.is_deepseek_v4 or is_latent(layer)


def has_gated_q(layer: Layer) -> bool:
    return layer.family.gated_q and layer.config.get(flag, "attn_output_gate") is not False


def num_heads(layer: Layer) -> int:
    """Return one rank's Q heads."""
    listed = layer.per_layer(count, "num_attention_heads_per_layer", "num_heads")
    heads = listed or layer.config.require(count, *HEADS, override="num_heads")
    if heads % layer.tp_size:
        raise ValueError(f"tp_size must divide the model's {heads} attention heads, got {layer.tp_size}")
    return heads // layer.tp_size


def num_kv_heads(layer: Layer, overrides: Mapping[str, Any]) -> int:
    """Return one rank's KV heads. With fewer heads than ranks, each rank has a copy of one."""
    heads, tp_size = _stated_kv_heads(layer), layer.tp_size
    if heads is None:  # Without grouping, K has as many heads as Q, also in a tensor-parallel shard.
        return integer("num_heads", overrides["num_heads"]) if "num_heads" in overrides else num_heads(layer)
    if heads % tp_size and tp_size % heads:
        raise ValueError(f"tp_size must divide the model's {heads} KV heads or be a multiple of them, got {tp_size}")
    return max(1, heads // tp_size)


def _stated_kv_heads(layer: Layer) -> int | None:
    config = layer.config
    if rotates_last_channels(layer):
        return 1
    if config.get(flag, "multi_query") and not config.get(flag, "new_decoder_architecture"):  # Falcon-7B.
        return 1
    if stated := layer.per_layer(count, "num_key_value_heads_per_layer", "num_kv_heads") or config.get(
        count, *KV_HEADS
    ):
        return stated
    if layer.family.explicit_heads and "num_key_value_heads" not in config.values:
        raise missing_key_error(config.path("num_key_value_heads"), "num_kv_heads")
    default, heads = _default(layer, "num_key_value_heads"), config.values.get("num_attention_heads")
    if default and isinstance(heads, int) and heads % default == 0:  # Otherwise the model could not run with it.
        return default
    return None


def head_dim(layer: Layer) -> int:
    """Return the width of a head, which for MLA is the slice that rotates."""
    width = _stated_head_dim(layer)
    if width is not None:
        return width
    config = layer.config
    if is_latent(layer):
        raise missing_key_error(config.path("qk_rope_head_dim"), "head_dim")
    derivation = "" if layer.family.explicit_heads else " (nor hidden_size and num_attention_heads)"
    raise missing_key_error(config.path("head_dim") + derivation, "head_dim")


def whole_head_dim(layer: Layer) -> int:
    """Return the width of a Q head, including MLA's NoPE channels."""
    nope = layer.config.require(count, "qk_nope_head_dim", override="head_dim") if is_latent(layer) else 0
    return nope + head_dim(layer)


def v_head_dim(layer: Layer) -> int | None:
    """Return the width of a V head, if it is not K's. MLA's V is not the op's, and DeepSeek V4's is its K."""
    width = None if rotates_last_channels(layer) else layer.config.get(count, "v_head_dim")
    return None if width == _stated_head_dim(layer) else width


def _stated_head_dim(layer: Layer) -> int | None:
    config = layer.config
    if is_latent(layer):
        return config.get(count, "qk_rope_head_dim")
    if config.has("head_dim") or layer.family.explicit_heads:
        return config.get(count, "head_dim")
    if default := _default(layer, "head_dim"):
        return default
    hidden_size, heads = config.get(count, *HIDDEN_SIZE), config.get(count, *HEADS)
    return hidden_size // heads if hidden_size and heads else None


def rotary_dim(layer: Layer, op_head_dim: int) -> int:
    """Return how many channels rotate. A partial width stays the model's when `head_dim` is overridden."""
    config = layer.config
    if is_latent(layer):
        return _stated_head_dim(layer) or op_head_dim
    if "proportional" in scaling_names(layer).values():  # Its fraction zeroes frequencies and narrows nothing.
        return op_head_dim

    model_head_dim = _stated_head_dim(layer) or op_head_dim
    values_by_key = {config.path(key): config.get(count, key) for key in ("rotary_dim", "qk_rope_head_dim")}
    if layer.rope.has("rotary_dim"):
        values_by_key[layer.rope.path("rotary_dim")] = layer.rope.get(count, "rotary_dim")
    if stated := rotary_fraction(layer):
        name, fraction = stated
        values_by_key[f"{name} ({fraction} of {model_head_dim})"] = int(model_head_dim * fraction)
    width = common_value(values_by_key) or _default(layer, "rotary_dim")
    if width is None and layer.is_deepseek_v4:
        raise missing_key_error(config.path("qk_rope_head_dim"), "rotary_dim")
    if width is None:
        width = int(model_head_dim * (layer.family.rotary_fraction or 1))
    return op_head_dim if width == model_head_dim else width


def interleaved(layer: Layer) -> bool:
    stated = layer.config.get(flag, "rope_interleave")
    if stated is not None and layer.family.reads_rope_interleave:
        return stated
    return bool(common_value({layer.config.path("rope_interleave"): stated, _by_type(layer): layer.family.interleaved}))


def mrope_section(layer: Layer) -> tuple[int, ...] | None:
    family = layer.family
    if family.unsupported_mrope or (family.unsupported_mrope_if_stated and layer.rope.has("mrope_section")):
        raise ValueError(
            f"model_type {layer.model_type!r} has an MRoPE that is neither chunked nor interleaved. "
            "For text alone, pass mrope_section=None."
        )
    section = layer.rope.get(list_of(partial(count, minimum=0)), "mrope_section") or family.mrope_section
    if family.mrope_shares:
        fixed = tuple(int(share * head_dim(layer) / 2) for share in family.mrope_shares)
        return common_value({layer.rope.path("mrope_section"): section, _by_type(layer): fixed})
    if section is None and "mrope" in scaling_names(layer).values():
        raise missing_key_error(layer.rope.path("mrope_section"), "mrope_section")
    return section


def mrope_interleaved(layer: Layer) -> bool:
    fixed = layer.family.mrope_interleaved if layer.family.mrope_section else None
    stated = layer.rope.get(flag, "mrope_interleaved")
    return bool(common_value({layer.rope.path("mrope_interleaved"): stated, _by_type(layer): fixed}))


def _default(layer: Layer, key: str) -> int | None:
    """Return transformers' default for an absent key. A null has none, since transformers then derives the value."""
    return None if key in layer.config.values else default_value(layer.model_type, key)


def _by_type(layer: Layer) -> str:
    return f"model_type {layer.model_type!r}"
