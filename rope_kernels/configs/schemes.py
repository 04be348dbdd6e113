"""How a config with no nested RoPE dict gives each layer type its own theta and scaling."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rope_kernels.configs.model import Model

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class LayerScheme:
    theta_keys: Mapping[str, str]  # By layer type.
    scaled: tuple[str, ...]  # The layer types that a flat dict applies to.
    aliases: Mapping[str, str] = field(default_factory=dict)


SCHEMES = {
    "gemma3": LayerScheme({SLIDING: "rope_local_base_freq", FULL: "rope_theta"}, (FULL,)),
    "olmo3": LayerScheme({SLIDING: "rope_theta", FULL: "rope_theta"}, (FULL,)),
    "sliding_window": LayerScheme({SLIDING: "swa_rope_theta", FULL: "rope_theta"}, (FULL,)),
    "modernbert": LayerScheme({SLIDING: "local_rope_theta", FULL: "global_rope_theta"}, (SLIDING, FULL)),
    "deepseek_v4": LayerScheme(
        {"main": "rope_theta", "compress": "compress_rope_theta"},
        ("compress",),
        {SLIDING: "main", "compressed_sparse_attention": "compress", "heavily_compressed_attention": "compress"},
    ),
}


def find_scheme(model: Model) -> LayerScheme | None:
    if model.family.layer_scheme:
        return SCHEMES[model.family.layer_scheme]
    # A second theta key identifies the scheme. Otherwise an unknown model's layers would all get the first theta.
    for scheme in SCHEMES.values():
        if any(key != "rope_theta" and model.config.has(key) for key in scheme.theta_keys.values()):
            return scheme
    return None
