"""Finds the text model in a config, and its family."""

from dataclasses import dataclass

from rope_kernels.checks.options import flag
from rope_kernels.configs.families import FAMILIES, UNLISTED, Family
from rope_kernels.configs.section import Section, text
from rope_kernels.configs.source import ConfigSource, load

_TEXT_MODEL_KEYS = ("text_config", "thinker_config", "llm_config", "language_config")


@dataclass(frozen=True)
class Model:
    config: Section
    model_type: str | None
    family: Family


def read_model(source: ConfigSource) -> Model:
    config = Section(load(source))
    model_types = [config.get(text, "model_type")]
    while key := next(filter(config.has, _TEXT_MODEL_KEYS), None):
        config = config.child(key)
        model_types.append(config.get(text, "model_type"))

    # A listed wrapper fixes its text model, whatever that calls itself. Any other, such as LLaVA, leaves it open.
    listed = [name for name in model_types if name and name.removesuffix("_text") in FAMILIES]
    if listed:
        model = Model(config, listed[0], FAMILIES[listed[0].removesuffix("_text")])
    else:
        model = Model(config, model_types[-1], UNLISTED)

    if not model.family.has_rope:
        raise ValueError(f"config has model_type {model.model_type!r}, whose text model has no RoPE")
    for key in ("alibi", "mla_use_nope"):
        if config.get(flag, key):
            raise ValueError(f"config sets {config.path(key)}, so the model has no RoPE")
    return model
