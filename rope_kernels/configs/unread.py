"""Finds the keys that may bear on the rotation or the norm, and that nothing reads."""

import re
from collections.abc import Iterator, Mapping
from reprlib import repr as short_repr
from typing import Any

from rope_kernels.configs import aliases
from rope_kernels.configs.frequencies import scaling_keys
from rope_kernels.configs.layer_lists import ROPE_FLAG_LISTS, VALUE_LISTS, is_list
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.model import HEAD_KEYS
from rope_kernels.configs.section import Section
from rope_kernels.configs.warning import Assumption

# The constructor keyword that an unread key bears on, by a pattern of the key's name. The first match counts.
_KEY_PATTERNS = {
    "qk_norm": r"(^|_)(qk|[qkv]|query|key)_?(layer|l2|rms|head)?_?norm|norm(alize)?_qk|gemma_norm",
    "mrope_section": r"mrope|xdrope",
    "interleaved": r"(rope|rotary).*(interleav|traditional)|interleav.*(rope|rotary)|neox_style",
    "rotary_dim": r"(rope|rotary).*(dim|pct|percent|fraction)|partial_ro(pe|tary)",
    "frequencies": r"(?<!p)rope|rotary|theta|yarn|ntk|(^|_)nope|alibi|xpos|pos(ition)?_emb\w*_type",
}
# For the latent op these come first. Some models also have a latent in their experts.
_LATENT_KEY_PATTERNS = {
    "eps": r"(kv|latent|mla)(?!.*moe).*eps",
    "norm": r"(kv|latent|mla)(?!.*moe).*norm|norm.*(kv|latent)|kv_lora.*scal|scal.*(kv_lora|latent)|zero_centered|"
    + _KEY_PATTERNS["qk_norm"],
}
_NORM_KEYWORDS = ("qk_norm", *_LATENT_KEY_PATTERNS)
# Keys of another part of the model, and the precision of a training run.
_UNRELATED = re.compile(r"^(index|vision|visual|vit|audio|image|mm)|indexer|fp32|fusion|fused")
# Features that are absent when their key is false.
_OFF_WHEN_FALSE = re.compile(r"alibi|ntk|yarn|nope|xpos|fope")

_READ_AT_TOP_LEVEL = {
    *aliases.ROPE_DICTS,
    *aliases.THETA,
    *aliases.FRACTION,
    *HEAD_KEYS,
    *(f"swa_{key}" for key in HEAD_KEYS),
    *("rope_interleave", "rope_scaling_layers", "rotary_dim", "yarn_only_types"),
}
_READ_IN_ROPE_DICT = {*aliases.SCALING_TYPE, *aliases.FRACTION, "rope_theta", "rotary_dim", "mrope_section"}
# Notes on the training, and a factor on Q that belongs to the attention kernel.
_HARMLESS_IN_ROPE_DICT = {aliases.ORIGINAL_CONTEXT, "max_position_embeddings", "finetuned", "llama_4_scaling_beta"}


def unread_keys(layer: Layer, options: Mapping[str, Any]) -> Iterator[Assumption]:
    implied = _implied_values(layer, options)
    patterns = _LATENT_KEY_PATTERNS | _KEY_PATTERNS if "latent_dim" in options else _KEY_PATTERNS
    for section, key, keyword in (
        *_unread_in_rope_dict(layer, options, patterns),
        *_unread_at_top_level(layer, patterns),
    ):
        value = section.values[key]
        if keyword in _NORM_KEYWORDS and keyword not in options:
            continue
        if keyword not in _NORM_KEYWORDS and not layer.rotates:
            continue
        if keyword in ("interleaved", "mrope_section") and keyword not in options:  # The tail op has neither.
            keyword = "rotary_dim"
        if value not in (None, [], {}, *implied.get(key, ())) and (
            value is not False or not _OFF_WHEN_FALSE.search(key)
        ):
            yield Assumption(f"config sets {section.path(key)} to {short_repr(value)}, which is not read.", (keyword,))


def _keyword_for(key: str, patterns: Mapping[str, str]) -> str | None:
    return next((keyword for keyword, pattern in patterns.items() if re.search(pattern, key.lower())), None)


def _unread_in_rope_dict(
    layer: Layer, options: Mapping[str, Any], patterns: Mapping[str, str]
) -> Iterator[tuple[Section, str, str]]:
    read = _READ_IN_ROPE_DICT | _HARMLESS_IN_ROPE_DICT | scaling_keys(layer)
    if options.get("mrope_section"):
        read.add("mrope_interleaved")
    if "alpha" in read and not layer.rope.has("alpha"):
        read.remove(aliases.ORIGINAL_CONTEXT)  # Dynamic NTK measures against another length.
    for key in layer.rope.values:
        if key not in read:
            yield (
                layer.rope,
                key,
                _keyword_for(key, patterns) or ("interleaved" if key == "interleaved" else "frequencies"),
            )


def _unread_at_top_level(layer: Layer, patterns: Mapping[str, str]) -> Iterator[tuple[Section, str, str]]:
    config, family = layer.config, layer.family
    read = _READ_AT_TOP_LEVEL | {*family.ignored_keys, *(layer.scheme.theta_keys.values() if layer.scheme else ())}
    read |= {key for key in (*ROPE_FLAG_LISTS, *VALUE_LISTS) if is_list(config, key)}
    if family.rope_switch:
        read.add(family.rope_switch[0])
    read.update(filter(None, (family.norm_switch, family.latent_scale_switch)))
    if family.nope_global_layers or config.values.get("no_rope_layers"):
        read.add("no_rope_layer_interval")  # Only the list's default.
    per_layer = config.child_if_mapping("per_layer_config")
    places = [(config, read), (config.child_if_mapping("attn_config"), set())]
    places += [(per_layer.child_if_mapping(name), set(HEAD_KEYS)) for name in per_layer.values]
    for section, known in places:
        for key in section.values:
            if (
                isinstance(key, str)
                and key not in known
                and not _UNRELATED.search(key)
                and (keyword := _keyword_for(key, patterns))
            ):
                yield section, key, keyword


def _implied_values(layer: Layer, options: Mapping[str, Any]) -> dict[str, tuple[object, ...]]:
    """Return, for each key, the values that agree with `options` and so need no warning."""
    adjacent, has_mrope = options.get("interleaved", True), bool(options.get("mrope_section"))
    has_norm = options.get("qk_norm", options.get("norm") == "row")  # Of each head.
    groups: dict[str, tuple[object, ...]] = {
        "rotary use_rope use_rotary_embedding use_rotary_embeddings use_rotary_pos_emb truncate": (True,),
        "position_embedding_type position_embeddings_type": (
            "rope",
            "rotary",
            "rope_gptj" if adjacent else "rope_gpt_neox",
        ),
        "rope_interleaved rope_traditional rotary_emb_interleaved": (adjacent,),
        "is_neox_style rope_is_neox_style": (not adjacent,),
        # Qwen3-Omni repeats its MRoPE order under this name.
        "interleaved": (options.get("mrope_interleaved") if has_mrope else adjacent,),
        "mrope_interleaved": (False,),
        "use_mrope": (has_mrope,),
        "use_qk_norm qk_norm qk_layernorm qk_layer_norms qk_normalization": (has_norm,),
        "q_head_norm": (has_norm,) if "qk_norm" in options else (False, True),  # The latent op never normalizes Q.
        "qk_norm_type": ("qwen3", "per_head") if has_norm else (),
        "use_gemma_norm": (options.get("weight_offset") == 1,),
        "factor attn_factor extrapolation_factor rope_ratio rope_scaling_factor rotary_scaling_factor": (1,),
        "mla_scale_kv_lora apply_mla_qkv_lora_rescale": (False,),
        "attention_factor": (getattr(getattr(options.get("frequencies"), "scaling", None), "amplitude", None),),
        "rope_type": ("default",),
        "rope_theta": (getattr(options.get("frequencies"), "theta", None),),
        aliases.ORIGINAL_CONTEXT: (layer.config.values.get("max_position_embeddings"),),
    }
    return {key: values for keys, values in groups.items() for key in keys.split()}
