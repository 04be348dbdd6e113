"""Configs that are refused."""

import pytest

from tests.configs.support import ORIGINAL, PLAIN, YARN, read, sample, without


@pytest.mark.parametrize(
    ("config", "layer_type", "message"),
    [
        (PLAIN | {"rope_scaling": {"type": "xpos"}}, None, "rope_scaling.type must be one of .* got 'xpos'"),
        (PLAIN | {"rope_parameters": {"rope_type": "Yarn"}}, None, "rope_parameters.rope_type must be .* got 'Yarn'"),
        # Missing keys.
        (without(PLAIN, "rope_theta"), None, "no rope_theta.*frequencies="),
        (without(PLAIN, "max_position_embeddings"), None, "no max_position_embeddings.*max_positions="),
        (without(PLAIN, "num_attention_heads"), None, "no num_attention_heads.*num_heads="),
        (without(PLAIN, "hidden_size"), None, "no head_dim .*hidden_size"),
        (PLAIN | {"rope_scaling": {"factor": 2}}, None, "no rope_scaling.rope_type"),
        (PLAIN | {"rope_scaling": {"type": "linear"}}, None, "no rope_scaling.factor"),
        (PLAIN | {"rope_parameters": without(YARN, "factor")}, None, "no rope_parameters.factor"),
        (PLAIN | {"rope_scaling": without(YARN, ORIGINAL)}, None, f"no rope_scaling.{ORIGINAL}"),
        (PLAIN | {"rope_scaling": YARN | {"rope_type": "llama3"}}, None, "no rope_scaling.low_freq_factor"),
        (PLAIN | {"rope_scaling": YARN | {"rope_type": "longrope"}}, None, "no rope_scaling.short_factor"),
        (PLAIN | {"rope_scaling": {"type": "mrope"}}, None, "no rope_scaling.mrope_section"),
        (sample("qwen3-32b", "head_dim"), None, "no head_dim"),
        (sample("qwen3-vl-8b", "num_key_value_heads"), None, "no text_config.num_key_value_heads"),
        (sample("gemma-3-27b", "rope_local_base_freq"), "sliding_attention", "no text_config.rope_local_base_freq"),
        (sample("gemma-4-31b", "global_head_dim"), "full_attention", "no text_config.global_head_dim"),
        (sample("deepseek-v3.2", "qk_rope_head_dim"), None, "no qk_rope_head_dim"),
        (sample("deepseek-v4", "qk_rope_head_dim"), "main", "no qk_rope_head_dim"),
        (sample("deepseek-v4", "compress_rope_theta"), "compress", "no compress_rope_theta"),
        # Conflicts.
        (PLAIN | {"rotary_emb_base": 1e4}, None, "rope_theta gives 500000.0 but rotary_emb_base gives 10000.0"),
        (PLAIN | {"rope_scaling": YARN | {"type": "linear"}}, None, "rope_type gives 'yarn' but .*type gives 'linear'"),
        (
            PLAIN | {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}},
            None,
            "rope_parameters.rope_type gives 'default' but rope_scaling.rope_type gives 'yarn'",
        ),
        (
            PLAIN | {"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 4}},
            None,
            "rope_parameters.factor gives 4 but rope_scaling.factor gives 16",
        ),
        (PLAIN | {"rope_scaling": YARN, ORIGINAL: 256}, None, f"{ORIGINAL} gives 512 but {ORIGINAL} gives 256"),
        (PLAIN | {"rotary_dim": 32, "partial_rotary_factor": 0.5}, None, "rotary_dim gives 32 but partial_rotary_f"),
        (PLAIN | {"rotary_pct": 0.25, "partial_rotary_factor": 0.5}, None, "factor gives 0.5 but rotary_pct gives"),
        (PLAIN | {"rope_parameters": {"main": {}, "factor": 2}}, None, "no rope_parameters.rope_type"),
        (sample("deepseek-v3.2", rope_interleave=False), None, "rope_interleave gives False but model_type"),
        (sample("qwen3-vl-8b", rope_scaling={"mrope_interleaved": False}), None, "mrope_interleaved gives False but"),
        (
            sample("gemma-4-31b", per_layer_config={"1": {"head_dim": 128}, "3": {"head_dim": 128}}),
            "full_attention",
            "global_head_dim gives 512 but text_config.per_layer_config.1.head_dim gives 128",
        ),
        (
            sample("gemma-4-31b", "global_head_dim", per_layer_config={"1": {"head_dim": 512}}),
            "full_attention",
            "per_layer_config.1.head_dim gives 512 but text_config.head_dim gives 256",
        ),
        # Layers.
        (sample("gemma-3-27b"), None, "layer_type must be one of 'sliding_attention', 'full_attention', since"),
        (sample("deepseek-v4"), None, "layer_type must be one of 'main', 'compress', since"),
        (sample("gemma-4-31b"), "global", "layer_type must be one of .* got 'global'"),
        (sample("gpt-oss-120b"), "local", "layer_type must be one of .* got 'local'"),
        (sample("qwen3.5-27b"), "linear_attention", "layer_type must be a layer that has RoPE"),
        (PLAIN | {"rope_parameters": {"local": {}, "global": None}}, "global", "must be a layer that has RoPE"),
        # Models that the ops do not describe.
        ({"model_type": "kimi_k3", "text_config": PLAIN | {"model_type": "kimi_linear"}}, None, "kimi_k3.*no RoPE"),
        (PLAIN | {"alibi": True}, None, "alibi.*no RoPE"),
        (PLAIN | {"model_type": "ernie4_5_vl_moe"}, None, "neither chunked nor interleaved"),
        (sample("deepseek-v3.2", model_type="mistral_large4"), None, "learns its frequencies"),
        # Values.
        (PLAIN | {"rope_theta": 0}, None, "rope_theta must be positive"),
        (PLAIN | {"rotary_pct": 25}, None, "rotary_pct must be at most 1"),
    ],
)
def test_a_wrong_config_is_an_error_that_names_the_keys(config, layer_type, message):
    with pytest.raises(ValueError, match=message):
        read(config, layer_type)


@pytest.mark.parametrize(
    ("changes", "layer_type", "message"),
    [
        ({"rope_theta": "500000"}, None, "rope_theta must be a number"),
        ({"head_dim": 64.5}, None, "head_dim must be an integer"),
        ({"rope_scaling": "yarn"}, None, "rope_scaling must be a mapping"),
        ({"rope_scaling": YARN | {"truncate": "false"}}, None, "rope_scaling.truncate must be True or False"),
        ({"rope_scaling": {"mrope_section": 16}}, None, "rope_scaling.mrope_section must be a list"),
        ({}, 0, "layer_type must be a string"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(changes, layer_type, message):
    with pytest.raises(TypeError, match=message):
        read(PLAIN | changes, layer_type)
