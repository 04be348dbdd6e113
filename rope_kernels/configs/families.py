"""What a model's code fixes and its config does not say, by `model_type`."""

from dataclasses import dataclass, replace
from enum import Enum, auto


class Norm(Enum):
    """What happens to Q and K before they turn."""

    NONE = auto()
    WEIGHT = auto()  # RMS norm of each head, times the weight.
    ONE_PLUS_WEIGHT = auto()
    WEIGHTLESS = auto()
    OTHER = auto()  # Across heads, a layer norm, or weighted after the rotation: not the fused op's.


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama."""

    interleaved: bool = False
    reads_rope_interleave: bool = False  # Whether that key may change the pairing.
    inverse: bool = False
    has_rope: bool = True
    latent: bool = False  # MLA: only a slice of each Q head turns, and all heads share one slice of K.
    states_heads: bool = False  # Absent head_dim and num_key_value_heads do not follow from the other keys.
    rotary_fraction: float | None = None  # For a config that states no width.
    theta: float | None = None  # For a model that has no key for it.
    learned_frequencies: bool = False
    yarn_means_longrope: bool = False
    layer_scheme: str | None = None  # A key of layers.SCHEMES.
    wide_global_heads: bool = False
    mrope_section: tuple[int, int, int] | None = None  # For a config that states none.
    mrope_interleaved: bool = False
    other_mrope: bool = False  # Neither chunked nor interleaved.
    norm: Norm = Norm.NONE
    norm_switch: str | None = None  # The key that turns the norm on.
    v_norm: bool = False


_ADJACENT = Family(interleaved=True)
_MLA = Family(interleaved=True, latent=True)
_QWEN3 = Family(states_heads=True, norm=Norm.WEIGHT)
_QWEN3_NEXT = Family(states_heads=True, rotary_fraction=0.25, norm=Norm.ONE_PLUS_WEIGHT)
_QWEN3_5 = replace(_QWEN3_NEXT, mrope_section=(11, 11, 10), mrope_interleaved=True)
_QWEN3_VL = Family(norm=Norm.WEIGHT, mrope_section=(24, 20, 20), mrope_interleaved=True)
_GEMMA3 = Family(states_heads=True, layer_scheme="gemma3", norm=Norm.ONE_PLUS_WEIGHT)

# Model types are listed without their "_text" suffix.
_GROUPS = {
    "axk1 deepseek_v3 glm4_moe_lite kimi_k2 kimi_k25 mistral4 sarvam_mla youtu": replace(
        _MLA, reads_rope_interleave=True
    ),
    "axk2 bailing_hybrid deepseek_v2 deepseek_v32 dots3_note glm_moe_dsa hy_v4 longcat_flash": _MLA,
    "hy_v4_vl": replace(_MLA, mrope_section=(24, 20, 20), mrope_interleaved=True),
    "mistral_large4": replace(_MLA, learned_frequencies=True),
    "minicpm3": Family(latent=True),
    # V4 weights only its KV head, so Q takes a weight of ones.
    "deepseek_v4 deepseek_v41": Family(
        interleaved=True, states_heads=True, layer_scheme="deepseek_v4", norm=Norm.WEIGHT
    ),
    "glm5_next kimi_k3 kimi_linear": Family(has_rope=False),
    "cohere": replace(_ADJACENT, norm=Norm.OTHER, norm_switch="use_qk_norm"),
    "blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher cohere2 ernie4_5_moe": _ADJACENT,
    "cohere2_moe ernie4_5 helium": replace(_ADJACENT, states_heads=True),
    "ergo": replace(_ADJACENT, norm=Norm.WEIGHT),
    "codegen gptj": replace(_ADJACENT, theta=10000.0),
    "glm glm4": replace(_ADJACENT, states_heads=True, rotary_fraction=0.5),
    "glm4_moe": Family(rotary_fraction=0.5, norm=Norm.WEIGHT, norm_switch="use_qk_norm"),
    "glm4v glm_ocr": replace(_ADJACENT, mrope_section=(8, 12, 12)),
    "glm4v_moe": Family(rotary_fraction=0.5, mrope_section=(8, 12, 12)),
    "glm_image": Family(mrope_section=(8, 12, 12)),
    # Llama 4 normalizes after the rotation, which keeps a head's length, so the order does not matter.
    "llama4": replace(_ADJACENT, states_heads=True, norm=Norm.WEIGHTLESS, norm_switch="use_qk_norm"),
    "gemma gemma2 gpt_oss": Family(states_heads=True),
    "gemma3": _GEMMA3,
    "gemma3n": replace(_GEMMA3, norm=Norm.WEIGHT, v_norm=True),
    "gemma4 gemma4_unified": Family(states_heads=True, wide_global_heads=True, norm=Norm.WEIGHT, v_norm=True),
    "minimax_m2": Family(states_heads=True, norm=Norm.OTHER),
    "minimax_m3 minimax_m3_vl": Family(states_heads=True, rotary_fraction=0.5, norm=Norm.ONE_PLUS_WEIGHT),
    "paddleocr_vl qwen2_5_omni qwen2_5_vl qwen2_vl": Family(mrope_section=(16, 24, 24)),
    "afmoe hy_v3 qwen3": _QWEN3,
    "apertus dots1 exaone4 exaone_moe lfm2 lfm2_moe qwen3_moe": Family(norm=Norm.WEIGHT),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5 qwen3_5_moe": _QWEN3_5,
    "qwen4 qwen4_exp qwen4_moe": replace(_QWEN3_5, rotary_fraction=None),
    "qwen3_vl": replace(_QWEN3_VL, states_heads=True),
    "qwen3_omni_moe qwen3_vl_moe": _QWEN3_VL,
    "cohere_compass cosmos3_edge": replace(_QWEN3_VL, norm=Norm.NONE),
    "ernie4_5_vl_moe": replace(_ADJACENT, other_mrope=True),
    "hunyuan_vl": Family(other_mrope=True, norm=Norm.OTHER),
    "chameleon flex_olmo hunyuan_v1_dense hunyuan_v1_moe olmo2 olmo_hybrid olmoe": Family(norm=Norm.OTHER),
    "olmo3": Family(layer_scheme="olmo3", norm=Norm.OTHER),
    "nanochat": Family(inverse=True, norm=Norm.WEIGHTLESS),
    "gpt_neox": Family(rotary_fraction=0.25),
    "nemotron recurrent_gemma": Family(rotary_fraction=0.5),
    "persimmon phi": Family(rotary_fraction=0.5, norm=Norm.OTHER, norm_switch="qk_layernorm"),
    "stablelm": Family(rotary_fraction=0.25, norm=Norm.OTHER, norm_switch="qk_layernorm"),
    "phi3 phi4_multimodal": Family(yarn_means_longrope=True),
}

FAMILIES = {model_type: family for group, family in _GROUPS.items() for model_type in group.split()}
UNLISTED = Family(reads_rope_interleave=True)
