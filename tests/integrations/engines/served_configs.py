"""Configs, under the keys that each model has, for the small layers that the engines' tests build."""

from tests.integrations.engines import fp8_checkpoints, models

_KEYS = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"
BASE = {key: models.SETTINGS[key] for key in (*_KEYS, "rms_norm_eps")} | {"rope_theta": 1000.0}
_ROPE = {"rope_type": "default", "rope_theta": 1000.0}
_GEMMA = {
    "head_dim": 256, "global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE},
}  # fmt: skip
_MIMO = {"head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.707, "partial_rotary_factor": 0.334}
_GQA = {
    "MiMo V2": {"model_type": "mimo_v2", **_MIMO},
    "Hy3": {"model_type": "hy_v3", "head_dim": 128},
    "Qwen3.5": {"model_type": "qwen3_5_text", "head_dim": 256, "intermediate_size": 128},
    "Qwen3-Next": {"model_type": "qwen3_next", "head_dim": 256},
    "Nemotron 3": {"model_type": "nemotron_h", "head_dim": 128},
    "gpt-oss": {"model_type": "gpt_oss", "rope_parameters": _ROPE},
    "Gemma 4": {"model_type": "gemma4_text", **_GEMMA},
}
MLA_TYPES = {
    "DeepSeek V3.2": "deepseek_v32", "GLM-5": "glm_moe_dsa", "GLM-5 Next": "glm5_next_text", "Kimi K3": "kimi_linear",
}  # fmt: skip

# The keys of the layers beside attention. No two sizes are alike, so that one shape does not pass for another.
DELTA_NET = {
    "linear_num_key_heads": 2, "linear_key_head_dim": 64, "linear_num_value_heads": 6, "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4, "hidden_act": "silu",
}  # fmt: skip
DELTA_ATTENTION = {"num_heads": 5, "head_dim": 128, "short_conv_kernel_size": 4}
MAMBA = {"mamba_num_heads": 12, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 40}
SITU = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
KIMI_TOWER = {"vision_config": {"vt_num_attention_heads": 2, "vt_hidden_size": 64, "qkv_hidden_size": 144}}


def gqa(model, form=None):
    """`form` is that of its FP8 weights, if it has any."""
    return BASE | _GQA[model] | ({"quantization_config": fp8_checkpoints.CONFIGS[form]} if form else {})
