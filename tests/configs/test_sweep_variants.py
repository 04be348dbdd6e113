"""Model code again, for configs other than the default ones, and for the faults that the sweep has to notice."""

from dataclasses import replace

import pytest

from rope_kernels.configs.families import FAMILIES
from rope_kernels.configs.family import Norm
from tests.configs import probe
from tests.configs.judge import judge, sightings_of, turns
from tests.configs.release import config_of, require_up_to_verified
from tests.configs.support import ORIGINAL, TYPES

YARN = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, ORIGINAL: 32}}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": TYPES}
NORMS = [{"qk_norm": False}, *({"qk_norm": True, "eps": eps} for eps in (1e-5, 1e-6))]


def assert_outcome(verdict, outcome):
    if verdict.outcome in ("right", "wrong"):
        assert verdict.outcome == outcome, verdict.detail
    else:
        require_up_to_verified(verdict.outcome == outcome, str(verdict))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", YARN),
        ("llama4_text", YARN),  # Its norm cancels the amplitude.
        ("nanochat", YARN),
        ("deepseek_v3", {"rope_interleave": False}),
        ("glm4_moe", {"use_qk_norm": True}),
        ("llama4_text", {"use_qk_norm": False}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 1}),
        ("dbrx", {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}}),
        ("granite_swa", TWO_LAYERS | {"layer_rope_theta": [100.0, 1e4]}),
        ("granite_swa", TWO_LAYERS | {"layer_rope_theta": [0, 100.0]}),
        ("muse_glimmer_text", TWO_LAYERS | {"layer_rope_theta": [0, 100.0]}),
        ("laguna", TWO_LAYERS | {"num_attention_heads_per_layer": [48, 64]}),
        ("step3p5", TWO_LAYERS | {"num_sliding_attention_heads": 96}),
        ("exaone4", {"sliding_window": None, "num_hidden_layers": 1, "layer_types": TYPES[:1]}),
    ],
)
@pytest.mark.parametrize("op_name", ["rope", "fused"])
def test_a_config_with_other_settings(model_type, changes, op_name):
    assert_outcome(judge(config_of(model_type, **changes), op_name), "right")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("nemotron_h", {}),
        ("jamba", {}),
        ("kimi_linear", {}),
        ("glm5_next_text", {}),
        ("zamba2", {"use_mem_rope": False}),
        ("esm", {"position_embedding_type": "absolute"}),
        ("granitemoehybrid", {"position_embedding_type": None}),
    ],
)
def test_a_model_that_is_refused_for_having_no_rope_has_none(model_type, changes):
    config = config_of(model_type, **changes)
    assert "no RoPE" in judge(config, "rope").detail
    assert not any(map(turns, sightings_of(config)))


@pytest.mark.parametrize("model_type", ["olmo2", "hunyuan_v1_dense", "persimmon", "chameleon", "dory", "timesfm2_5"])
def test_a_norm_that_is_refused_is_none_of_the_fused_ops(model_type):
    config = config_of(model_type)
    forms = [{"norm_weights": False}, {"weight_offset": 0.0}, {"weight_offset": 1.0}]
    outcomes = {judge(config, "fused", **norm, **form).outcome for norm in NORMS for form in forms}
    require_up_to_verified("wrong" in outcomes, f"{model_type}: {outcomes}")
    assert "right" not in outcomes


@pytest.mark.parametrize(
    ("model_type", "op_name", "fault"),
    [
        ("llama", "rope", {"interleaved": True}),
        ("llama", "rope", {"inverse": True}),
        ("llama", "rope", {"rotary_fraction": 0.5}),
        ("llama", "rope", {"mrope_section": (16, 24, 24)}),
        ("llama", "fused", {"norm": Norm.WEIGHTLESS}),
        ("deepseek_v32", "rope", {"interleaved": False}),
        ("qwen2_vl", "rope", {"mrope_section": None}),
        ("qwen2_vl", "rope", {"mrope_section": (24, 20, 20)}),
        ("qwen3_vl", "rope", {"mrope_interleaved": False}),
        ("cohere2", "rope", {"nope_global_layers": False}),
        ("mimo_v2_flash", "rope", {"sliding_kv_factor": 1}),
        ("qwen3", "fused", {"norm": Norm.NONE}),
        ("qwen3", "fused", {"norm": Norm.ONE_PLUS_WEIGHT}),
        ("gemma4", "fused", {"v_norm": False}),
    ],
)
def test_the_sweep_notices_a_wrong_family(model_type, op_name, fault, monkeypatch):
    monkeypatch.setitem(FAMILIES, model_type, replace(FAMILIES[model_type], **fault))
    assert_outcome(judge(config_of(model_type), op_name), "wrong")


@pytest.mark.parametrize("op_name", ["rope", "fused"])
@pytest.mark.parametrize("model_type", ["neomme", "ernie4_5_vl_moe_text"])
def test_text_alone_in_a_model_with_other_axes(model_type, op_name, monkeypatch):
    monkeypatch.setattr(probe, "MROPE_POSITIONS", probe.POSITIONS)
    assert_outcome(judge(config_of(model_type, vocab_size=64), op_name, mrope_section=None), "right")


def test_the_sweep_notices_a_wrong_eps():
    assert_outcome(judge(config_of("qwen3"), "fused", eps=2e-6), "wrong")
