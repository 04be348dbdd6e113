"""What `from_config` had to assume, and how a caller settles it."""

import pytest

import rope_kernels as rk
from rope_kernels.configs import ConfigWarning, fused_options, tail_options
from tests.configs.support import ORIGINAL, YARN, read, sample, small

SETTLED = {"frequencies": None, "rotary_dim": 8, "interleaved": False, "mrope_section": None, "qk_norm": False}


@pytest.mark.parametrize(
    ("config", "subject"),
    [
        (small("new"), "model_type 'new' is not known"),
        ({"model_type": "llava", "text_config": small("new")}, "model_type 'new' is not known"),
        (small(), "config has no model_type"),
    ],
)
def test_an_unknown_type_says_what_was_assumed(config, subject):
    with pytest.warns(ConfigWarning, match=f"{subject}.*8 of 8 channels rotate in NeoX pairs.*pass interleaved= to"):
        read(config)
    with pytest.warns(ConfigWarning, match=f"{subject}.*no norm.*pass interleaved= and qk_norm= to"):
        fused_options(config, None, {})
    with pytest.warns(ConfigWarning, match="pass qk_norm= to"):
        fused_options(config, None, {"interleaved": True})


def test_the_keywords_that_the_warning_names_silence_it():
    assert read(small("new"), interleaved=True)["interleaved"] is True
    assert fused_options(small("new"), None, {"interleaved": True, "qk_norm": False})["qk_norm"] is False


def test_an_unknown_type_warns_for_the_tail_op_too():
    config = sample("deepseek-v4", model_type="new")
    with pytest.warns(ConfigWarning, match="last 64 channels rotate in adjacent pairs.*rotary_dim="):
        options = tail_options(config, "main", {})
    assert tail_options(config, "main", {"rotary_dim": 64}) == options


@pytest.mark.parametrize("op_class", [rk.RoPEForward, rk.FusedRoPEForward])
def test_one_warning_that_points_at_the_caller(op_class):
    config = small("new", rope_parameters={"local": {}, "global": {}})
    with pytest.warns(ConfigWarning) as caught:
        op_class.from_config(config)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("keys", "name", "keyword"),
    [
        ({"rope_ratio": 50}, "rope_ratio", "frequencies"),
        ({"rotary_scaling_factor": 2}, "rotary_scaling_factor", "frequencies"),
        ({"use_dynamic_ntk": True}, "use_dynamic_ntk", "frequencies"),
        ({"use_rope": False}, "use_rope", "frequencies"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type", "frequencies"),
        ({"no_rope_layer_interval": 4}, "no_rope_layer_interval", "frequencies"),
        ({"swa_rope_parameters": {"rope_theta": 5}}, "swa_rope_parameters", "frequencies"),
        ({"attn_config": {"rope_theta": 5}}, "attn_config.rope_theta", "frequencies"),
        ({"per_layer_config": {"1": {"rope_theta": 5}}}, "per_layer_config.1.rope_theta", "frequencies"),
        ({"rope_scaling": {"type": "default", "factor": 2}}, "rope_scaling.factor", "frequencies"),
        ({"rope_scaling": {"use_fope": True}}, "rope_scaling.use_fope", "frequencies"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, "rope_scaling.attn_factor", "frequencies"),
        ({"rope_scaling": YARN | {"low_freq_factor": 2}}, "rope_scaling.low_freq_factor", "frequencies"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2, ORIGINAL: 8}}, f"rope_scaling.{ORIGINAL}", "frequencies"),
        ({"rope_head_dim": 4}, "rope_head_dim", "rotary_dim"),
        ({"rope_pct": 0.5, "partial_rotary_factor": 1}, "rope_pct", "rotary_dim"),
        ({"rotary_emb_interleaved": True}, "rotary_emb_interleaved", "interleaved"),
        ({"is_neox_style": False}, "is_neox_style", "interleaved"),
        ({"mrope_section": [2, 1, 1]}, "mrope_section", "mrope_section"),
        ({"rope_scaling": {"xdrope_section": [1, 1, 1, 1]}}, "rope_scaling.xdrope_section", "mrope_section"),
        ({"rope_scaling": {"mrope_interleaved": True}}, "rope_scaling.mrope_interleaved", "mrope_section"),
        ({"use_qk_norm": True}, "use_qk_norm", "qk_norm"),
        ({"qk_l2_norm": True}, "qk_l2_norm", "qk_norm"),
    ],
)
def test_a_key_that_is_not_read_is_named(keys, name, keyword):
    config = small("llama", **keys)
    with pytest.warns(ConfigWarning, match=f"config sets {name} to .* pass {keyword}= to") as caught:
        fused_options(config, None, {})
    assert len(caught) == 1
    assert fused_options(config, None, {keyword: SETTLED[keyword]})[keyword] == SETTLED[keyword]


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"rope_interleaved": False, "use_qk_norm": False, "use_dynamic_ntk": False, "rope_ratio": None}),
        ("llama", {"vision_rope_theta": 5, "indexer_rope_interleave": True, "properties": 3, 7: "rope"}),
        ("llama", {"rope_pct": 1, "partial_rotary_factor": 1, "rotary_scaling_factor": 1.0}),
        ("llama", {"rope_scaling": {"type": "default", "factor": 1, ORIGINAL: 8, "llama_4_scaling_beta": 0.1}}),
        ("qwen2", {"use_mrope": False}),
        ("qwen3", {"use_qk_norm": True, "qk_norm_type": "per_head"}),
        ("cohere2", {"position_embedding_type": "rope_gptj", "rotary_pct": 1.0}),
        ("gptj", {"rotary": True, "rotary_dim": None}),
    ],
)
def test_a_key_that_changes_nothing_is_quiet(model_type, keys):
    plain = small(model_type, rms_norm_eps=1e-6, rotary_dim=8)
    assert fused_options(plain | keys, None, {}) == fused_options(plain, None, {})


def test_a_key_of_the_norm_does_not_concern_the_rope_op():
    assert read(small("llama", use_qk_norm=True)) == read(small("llama"))


def test_a_scaling_added_outside_the_text_model():
    config = {"model_type": "llava", "rope_scaling": YARN, "text_config": small("llama")}
    with pytest.warns(ConfigWarning, match="sets rope_scaling, which is not read.* in text_config"):
        read(config)
    config["text_config"]["rope_scaling"] = YARN
    assert read(config)["frequencies"].scaling.factor == 16


def test_no_dict_where_transformers_has_one_of_its_own():
    with pytest.warns(ConfigWarning, match="no rope_parameters.*'gpt_oss'.*frequencies="):
        read(sample("gpt-oss-120b", "rope_scaling"))
