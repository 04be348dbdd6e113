"""A config of each model type in transformers: its default one, completed where that alone does not run."""

import copy

import transformers

_HALF = {"partial_rotary_factor": 0.5}
_QUARTER = {"partial_rotary_factor": 0.25}
_EXPERTS = {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 8}
_INDEXER = {f"indexer_{key}": 1 for key in ("n_heads", "kv_heads", "budget", "compress_ratio")}
_NO_SHARED_INDEXER = {"num_hidden_layers": 1, "indexer_types": ["full"]}
_BY_LAYER = {name: {"rope_type": "default", "rope_theta": 1e4} for name in ("full_attention", "sliding_attention")}

COMPLETIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": {"rope_parameters": _BY_LAYER, "num_hidden_layers": 2, "layer_types": list(_BY_LAYER)},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 32},
    "diffusion_gemma_text": _EXPERTS,
    "dots1": {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_chunk_size": 8},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": _HALF,
    "glm_image_text": _HALF,
    "granitemoehybrid": {"position_embedding_type": "rope", "num_hidden_layers": 1, "layer_types": ["attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v4": _NO_SHARED_INDEXER,
    "hy_v4_vl_text": _NO_SHARED_INDEXER,
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": _HALF,  # transformers ignores its rotary_dim=64, which the released model has.
    "ministral": {"head_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 8, "head_dim": 128},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen4_exp_text": _QUARTER | _INDEXER | {"indexer_head_dim": 256},
    "qwen4_moe_text": _QUARTER,
    "qwen4_text": _QUARTER,
    "zamba2": {"use_mem_rope": True},
    "step3p5": {"sliding_window": 512},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
}


def default_config(model_type, **changes):
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(COMPLETIONS.get(model_type, {}) | changes))
    *wrappers, text = levels(config)
    if wrappers and text.model_type in COMPLETIONS:
        wrappers[-1].text_config = default_config(text.model_type)
    return config


def levels(config):
    """The config and those inside it, down to the text model's."""
    inner = getattr(config, "text_config", None) or getattr(config, "thinker_config", None)
    return [config, *levels(inner)] if isinstance(inner, transformers.PreTrainedConfig) else [config]
