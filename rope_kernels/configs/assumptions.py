"""Lists what had to be assumed to build an op from a config."""

from collections.abc import Iterator, Mapping
from typing import Any

from rope_kernels.configs import latent
from rope_kernels.configs.aliases import ROPE_DICTS, SCALING_TYPE
from rope_kernels.configs.families import UNKNOWN
from rope_kernels.configs.family import Norm
from rope_kernels.configs.frequencies import scaling_names
from rope_kernels.configs.layer_lists import is_list
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.model import Model
from rope_kernels.configs.warning import Assumption


def assumptions(
    model: Model, layer: Layer, options: Mapping[str, Any], *, layer_type_given: bool
) -> Iterator[Assumption]:
    """Yield the assumptions behind `options`. A caller who gave a layer type expects the op to fit all its layers."""
    if layer.family is UNKNOWN:
        yield _unknown_type(layer, options)
    if "latent_dim" in options:
        yield from latent.assumptions(layer, options)
    if "qk_norm" in options and layer.family.norm is Norm.K_ONLY:
        yield Assumption(
            f"model_type {layer.model_type!r} normalizes K but not Q, and the op normalizes both or neither. "
            "Assumed: no norm, with K normalized before the op, as in vLLM.",
            ("qk_norm",),
        )
    if layer_type_given and layer.nope and layer.rotates:
        yield Assumption(
            f"By {layer.nope.cause}, only some layers of layer_type {layer.name!r} have RoPE, and the op is theirs.",
            ("rotary_dim",),
        )
    if layer.family.image_rope_2d:
        yield Assumption(
            f"model_type {layer.model_type!r} rotates image tokens by two axes. Assumed: text alone.",
            ("mrope_section",),
        )
    for level in (*model.wrappers, model.config):
        sparse = level.child_if_mapping("sparse_attention_config")
        if sparse.values.get("sparse_main_rope_mode") == "page2d":  # Unlimited-OCR 2.
            yield Assumption(
                f"By {sparse.path('sparse_main_rope_mode')}, the last pairs rotate by a page number. "
                "Assumed: one position a token.",
                ("mrope_section",),
            )
    if layer.rotates:
        yield from _missing_rope_dict(layer)
        yield from _wrapper_scaling(model, layer)


def _unknown_type(layer: Layer, options: Mapping[str, Any]) -> Assumption:
    subject = f"model_type {layer.model_type!r} is not known" if layer.model_type else "config has no model_type"
    if "latent_dim" in options:
        return _unknown_latent_type(subject, layer, options)
    if "interleaved" not in options:  # The tail op, whose pairing is fixed.
        assumed = f"the last {options['rotary_dim']} channels rotate in adjacent pairs"
        return Assumption(f"{subject}. Assumed: {assumed}.", ("rotary_dim",))
    width = options["rotary_dim"] if options["rotary_dim"] is not None else options["head_dim"]
    pairs = "adjacent" if options["interleaved"] else "NeoX"
    axes = "MRoPE" if options["mrope_section"] else "one position a token"
    assumed = f"{width} of {options['head_dim']} channels rotate in {pairs} pairs, by {axes}"
    if "qk_norm" not in options:
        return Assumption(f"{subject}. Assumed: {assumed}.", ("interleaved",))
    norm = "after an RMS norm of each head" if options["qk_norm"] else "with no norm of Q and K"
    return Assumption(f"{subject}. Assumed: {assumed}, {norm}.", ("interleaved", "qk_norm"))


def _unknown_latent_type(subject: str, layer: Layer, options: Mapping[str, Any]) -> Assumption:
    norm = f"an RMS norm of the {options['norm']}, times its weight" if options["norm"] else "no norm"
    if not layer.rotates:
        return Assumption(f"{subject}. Assumed: {norm}.", ("norm",))
    pairs = "adjacent" if options["interleaved"] else "NeoX"
    return Assumption(f"{subject}. Assumed: k_pe rotates in {pairs} pairs, with {norm}.", ("interleaved", "norm"))


def _missing_rope_dict(layer: Layer) -> Iterator[Assumption]:
    config = layer.config
    has_several_thetas = layer.scheme is not None or is_list(config, "rope_theta")
    if layer.family.has_default_rope_dict and not has_several_thetas and not any(map(config.values.get, ROPE_DICTS)):
        yield Assumption(
            f"config has no {config.path('rope_parameters')}, where transformers gives model_type "
            f"{layer.model_type!r} values of its own. Assumed: the top-level keys alone.",
            ("frequencies",),
        )


def _wrapper_scaling(model: Model, layer: Layer) -> Iterator[Assumption]:
    if layer.scheme is not None and layer.name not in layer.scheme.scaled:
        return
    own = ("default", "mrope", None, *scaling_names(layer).values())
    for wrapper in model.wrappers:
        for key in ROPE_DICTS:
            rope = wrapper.values.get(key)
            if isinstance(rope, Mapping) and any(rope.get(name) not in own for name in SCALING_TYPE):
                yield Assumption(
                    f"config sets {wrapper.path(key)}, which is not read: the text model's keys are in "
                    f"{model.config.prefix[:-1]}.",
                    ("frequencies",),
                )
