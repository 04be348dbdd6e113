"""Small configs that only an engine reads in this form. tests/integrations/engines runs each through the engine."""

from tests.configs.support import ORIGINAL

GQA = {
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rope_theta": 1000.0,
    "rms_norm_eps": 1e-3,
}
MLA = {key: value for key, value in GQA.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
}
YARN = {"factor": 4, ORIGINAL: 64}
LLAMA, QWEN3 = GQA | {"model_type": "llama"}, GQA | {"model_type": "qwen3"}

V41 = {
    "model_type": "deepseek_v41",
    "text_config": GQA
    | {
        "model_type": "deepseek_v41_text",
        "num_key_value_heads": 1,
        "head_dim": 256,
        "qk_rope_head_dim": 64,
        "compress_rope_theta": 16000.0,
        "rope_scaling": YARN | {"rope_type": "yarn"},
    },
}
KIMI_K2 = MLA | {"model_type": "kimi_k2"}
KIMI_K3 = {"model_type": "kimi_k3", "text_config": MLA | {"model_type": "kimi_linear", "mla_use_nope": True}}
MINIMAX_M3 = GQA | {"model_type": "minimax_m3", "partial_rotary_factor": 0.5}
STABLELM_EPOCH = GQA | {"model_type": "stablelm_epoch", "rope_pct": 0.5}
BAILING = MLA | {"model_type": "bailing_hybrid", "qk_rope_head_dim": 64}
BAILING_VL = {"model_type": "bailing_moe_v3_vl", "text_config": BAILING}

NO_MLA = MLA | {"model_type": "deepseek_v2", "use_mla": False, "num_key_value_heads": 2}
NO_MLA |= {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "v_head_dim": 0}


def isaac(**rope):
    return {"model_type": "isaac", "head_dim": 64, "text_config": QWEN3 | {"rope_scaling": {"type": "default"} | rope}}


def speculator(algorithm, inner):
    return {
        "speculators_model_type": algorithm,
        "speculators_config": {},
        "transformer_layer_config": inner,
        "aux_hidden_state_layer_ids": [1],
        "mask_token_id": 0,
    }


def eagle(inner, **outer):
    return {"model_type": "eagle", "model": inner | {"architectures": ["LlamaForCausalLM"]}} | outer
