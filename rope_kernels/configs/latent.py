"""Reads the row that latent attention caches: its two widths and its norm."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from rope_kernels.checks.options import flag
from rope_kernels.configs import geometry
from rope_kernels.configs.families import UNKNOWN
from rope_kernels.configs.family import Norm
from rope_kernels.configs.frequencies import rotary_fraction
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.model import HEAD_KEYS, Model
from rope_kernels.configs.norm import OtherNormError
from rope_kernels.configs.section import count
from rope_kernels.configs.warning import Assumption
from rope_kernels.tables.frequencies import Frequencies, Proportional

LAYER_KEYS = (*HEAD_KEYS, "kv_lora_rank", "rms_norm_eps")
_MLA_KEYS = ("kv_lora_rank", "qk_rope_head_dim", "compress_rope_theta")
_FACTOR = "sqrt(hidden_size / kv_lora_rank)"


def require_latent(model: Model, overrides: Mapping[str, Any]) -> None:
    family = model.family
    if family.latent or family.layer_scheme == "deepseek_v4":
        return
    if family is UNKNOWN and ("latent_dim" in overrides or any(map(model.config.has, _MLA_KEYS))):
        return
    lack = f" and no {model.config.path('kv_lora_rank')}" if family is UNKNOWN else ""
    raise ValueError(
        f"config must be of a model with latent attention (MLA), got model_type {model.model_type!r}{lack}. "
        "Use FusedRoPEForward.from_config."
    )


def _caches_whole_head(layer: Layer) -> bool:
    """Whether the cached row is DeepSeek V4's one KV head, normalized whole and ending in the rotary channels."""
    return layer.is_deepseek_v4 and not layer.family.latent


def rotary_dim(layer: Layer) -> int:
    config = layer.config
    if _caches_whole_head(layer) and (head_dim := config.get(count, "head_dim")):
        return geometry.rotary_dim(layer, head_dim)
    return config.require(partial(count, minimum=0), "qk_rope_head_dim", override="rotary_dim")


def latent_dim(layer: Layer, rotary_dim: int) -> int:
    if _caches_whole_head(layer):
        return (
            layer.config.require(partial(count, minimum=rotary_dim + 1), "head_dim", override="latent_dim") - rotary_dim
        )
    return layer.config.require(count, "kv_lora_rank", override="latent_dim")


def norm_span(layer: Layer) -> str:
    if layer.family.norm is Norm.UNSUPPORTED:
        raise OtherNormError(
            f"model_type {layer.model_type!r} gives k_pe a norm of its own and multiplies the normalized latent by "
            f"{_FACTOR}, which the op does not. Pass norm=None and do both yourself, or pass norm='latent', "
            "normalize k_pe first and put the factor in weight."
        )
    return "row" if _caches_whole_head(layer) else "latent"


def zero_frequencies(rotary_dim: int) -> Frequencies:
    """Return frequencies that are all 0, for a NoPE model. The fraction is half a pair, which rounds down to none."""
    return Frequencies(scaling=Proportional(fraction=1 / rotary_dim))


def assumptions(layer: Layer, options: Mapping[str, Any]) -> Iterator[Assumption]:
    switch = layer.family.latent_scale_switch
    if switch and layer.config.get(flag, switch) is not False:
        yield Assumption(
            f"model_type {layer.model_type!r} multiplies the normalized latent by {_FACTOR}, which the op does not. "
            "Assumed: weight has that factor in it, as in vLLM and SGLang.",
            ("norm",),
        )
    if layer.rotates and not _caches_whole_head(layer):
        for key in _other_widths(layer, options["rotary_dim"]):
            yield Assumption(
                f"{key} gives another width than {layer.config.path('qk_rope_head_dim')}. "
                "Assumed: all of k_pe rotates.",
                ("rotary_dim",),
            )


def _other_widths(layer: Layer, width: int) -> Iterator[str]:
    config = layer.config
    for section in (layer.rope, config):
        if section.get(count, "rotary_dim") not in (None, width):
            yield section.path("rotary_dim")
    if stated := rotary_fraction(layer):
        key, fraction = stated
        # Models differ in the head that the fraction is a share of.
        nope, whole = (config.get(partial(count, minimum=0), name) or 0 for name in ("qk_nope_head_dim", "head_dim"))
        if all(round(head * fraction) != width for head in (width, nope + width, whole)):
            yield key
