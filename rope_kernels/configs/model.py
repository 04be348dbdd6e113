"""Finds the text model in a config, and its family."""

from dataclasses import dataclass, replace

from rope_kernels.checks.options import flag
from rope_kernels.configs import aliases
from rope_kernels.configs.drafts import apply_draft, unwrap_eagle
from rope_kernels.configs.families import UNKNOWN, find_family
from rope_kernels.configs.family import Family
from rope_kernels.configs.section import Section, text
from rope_kernels.configs.source import ConfigSource, load

_TEXT_MODEL_KEYS = ("text_config", "thinker_config", "llm_config", "language_config", "transformer_layer_config")
_MLA_WIDTHS = ("qk_nope_head_dim", "qk_rope_head_dim")
HEAD_KEYS = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "v_head_dim",
    "qk_rope_head_dim",
    "qk_nope_head_dim",
)


@dataclass(frozen=True)
class Model:
    config: Section
    wrappers: tuple[Section, ...]  # The configs that it lies in, outermost first.
    model_type: str | None
    family: Family
    layer_keys: tuple[str, ...] = HEAD_KEYS  # Those that a layer type may have its own values of.
    tp_size: int = 1  # The ranks that share its heads.


def read_model(source: ConfigSource) -> Model:
    levels = [unwrap_eagle(Section(load(source)))]
    while key := next(filter(levels[-1].has, _TEXT_MODEL_KEYS), None):
        levels.append(levels[-1].child(key))
    model_types = [level.get(text, "model_type") for level in levels]

    # The outermost known type decides the family. An unknown wrapper, such as LLaVA, defers to its text model.
    listed = [(name, family) for name in model_types if (family := find_family(name))]
    model_type, family = listed[0] if listed else (next(filter(None, reversed(model_types)), None), UNKNOWN)
    model_type, family = apply_draft(levels[0], model_type, family)
    config = _with_attention_keys(aliases.with_standard_keys(levels[-1]))
    model = Model(config, tuple(levels[:-1]), model_type, family)
    has_no_mla = config.get(flag, "use_mla") is False or all(config.values.get(key) == 0 for key in _MLA_WIDTHS)
    return _without_mla(model) if has_no_mla else model


def _without_mla(model: Model) -> Model:
    """Return the model with plain attention and no MLA keys, for a config that disables MLA, as DeepSeek-OCR's does."""
    config, family = model.config, model.family
    if family.latent and not family.optional_mla:
        raise ValueError(
            f"model_type {model.model_type!r} always has latent attention (MLA), but {config.path('use_mla')} is "
            f"false or {' and '.join(_MLA_WIDTHS)} are 0"
        )
    unused = [*_MLA_WIDTHS, "kv_lora_rank"]
    # transformers' MLA classes copy qk_rope_head_dim to head_dim.
    if family.latent or config.values.get("head_dim") == config.values.get("qk_rope_head_dim"):
        unused += ["head_dim"]
    if family.latent or config.has("qk_rope_head_dim"):
        unused += ["v_head_dim", "rope_interleave"]
    return replace(model, config=config.without(*unused), family=Family() if family.latent else family)


def _with_attention_keys(config: Section) -> Section:
    """Return the config with DBRX's and ChatGLM's attention keys under their standard names."""
    own = config.child_if_mapping("attn_config").renamed(num_key_value_heads="kv_n_heads", rope_theta="rope_theta")
    if config.values.get("multi_query_attention"):
        own = own.updated(config.renamed(num_key_value_heads="multi_query_group_num"))
    stated = [standard[0] for standard in (aliases.KV_HEADS, aliases.THETA) if any(map(config.has, standard))]
    return config.updated(own.without(*stated))


def why_no_rope(model: Model) -> str | None:
    config, family = model.config, model.family
    if not family.has_rope:
        return f"config has model_type {model.model_type!r}, whose text model has no RoPE"
    if family.rope_switch:
        key, value = family.rope_switch
        if config.values.get(key) != value:
            return (
                f"model_type {model.model_type!r} has no RoPE unless {config.path(key)} is {value!r}, "
                f"got {config.values.get(key)!r}"
            )
    for key in ("alibi", "mla_use_nope"):
        if config.get(flag, key):
            return f"config sets {config.path(key)}, so the model has no RoPE"
    return None
