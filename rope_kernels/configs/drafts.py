"""Draft models for speculative decoding, whose class fixes their attention whatever their `model_type` says."""

from dataclasses import replace

from rope_kernels.configs.families import FAMILIES, UNKNOWN
from rope_kernels.configs.family import Family
from rope_kernels.configs.section import Section, text

# The type whose attention a draft has, by its speculators_model_type or its architecture.
_GROUPS = {
    "llama": "Eagle3LlamaForCausalLM LlamaForCausalLMEagle3",
    "qwen3": """dflash dflash2 dspark dspine DFlashDraftModel DFlash2DraftModel DSpineDraftModel Eagle3Qwen3ForCausalLM
    DFlashQwen3XPressModel LiLiCorrDraftModel Qwen3DSparkModel Qwen3OmniDSparkModel""",
}
_ATTENTION = {name: FAMILIES[model_type] for model_type, group in _GROUPS.items() for name in group.split()}


def unwrap_eagle(config: Section) -> Section:
    """Return the model in vLLM's EAGLE wrapper, with the wrapper's keys on top. Any other config is returned as is."""
    if config.values.get("model_type") != "eagle" or not config.has("model"):
        return config
    return config.child("model").updated(config.without("model", "model_type"))


def apply_draft(config: Section, model_type: str | None, family: Family) -> tuple[str | None, Family]:
    """Return the type and the family, corrected if the top-level config is a draft's."""
    algorithm, architectures = config.get(text, "speculators_model_type"), config.values.get("architectures")
    if algorithm == "eagle3":
        return model_type, family
    for name in architectures if not algorithm and isinstance(architectures, list | tuple) else [algorithm]:
        if isinstance(name, str) and name in _ATTENTION:
            # The defaults of absent keys still come from the model type.
            return model_type, replace(_ATTENTION[name], explicit_heads=family.explicit_heads)
    return (algorithm, UNKNOWN) if algorithm else (model_type, family)
