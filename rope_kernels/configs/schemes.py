"""The ways in which flat keys describe several types of layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rope_kernels.configs.model import Model

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Scheme:
    theta_keys: Mapping[str, str]  # By layer type.
    scaled: tuple[str, ...]  # The layer types that a flat dict applies to.
    aliases: Mapping[str, str] = field(default_factory=dict)


SCHEMES = {
    "gemma3": Scheme({SLIDING: "rope_local_base_freq", FULL: "rope_theta"}, (FULL,)),
    "olmo3": Scheme({SLIDING: "rope_theta", FULL: "rope_theta"}, (FULL,)),
    "sliding_window": Scheme({SLIDING: "swa_rope_theta", FULL: "rope_theta"}, (FULL,)),
    "modernbert": Scheme({SLIDING: "local_rope_theta", FULL: "global_rope_theta"}, (SLIDING, FULL)),
    "deepseek_v4": Scheme(
        {"main": "rope_theta", "compress": "compress_rope_theta"},
        ("compress",),
        {SLIDING: "main", "compressed_sparse_attention": "compress", "heavily_compressed_attention": "compress"},
    ),
}


def find_scheme(model: Model) -> Scheme | None:
    if model.family.layer_scheme:
        return SCHEMES[model.family.layer_scheme]
    # A second theta gives the scheme away, so that an unlisted model's layers do not all get the first.
    for scheme in SCHEMES.values():
        if any(key != "rope_theta" and model.config.has(key) for key in scheme.theta_keys.values()):
            return scheme
    return None
