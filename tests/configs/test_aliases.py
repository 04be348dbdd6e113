"""The ways in which configs state frequencies, pairing and heads."""

import pytest

from rope_kernels.configs import ConfigWarning
from rope_kernels.tables.frequencies import DynamicNTK, pair_frequencies, table_amplitude
from tests.configs.support import PLAIN, YARN, read, sample, without


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 500000},
        {"rope_theta": 500000.0, "rope_scaling": None, "rope_parameters": None, "head_dim": None, "text_config": None},
        {"rope_theta": 500000, "rope_scaling": {}, "num_key_value_heads": None, "partial_rotary_factor": 1},
        {"rotary_emb_base": 500000, "head_dim": 128.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
        {"rope_parameters": {"rope_theta": 500000}, "rope_theta": 10000},
        {"rope_parameters": {"rope_theta": None, "rope_type": None}, "rope_theta": 500000},
        {"rope_scaling": {"type": "default", "rope_theta": 500000}},
        {"rope_parameters": {"full_attention": {"rope_theta": 500000}, "sliding_attention": None}},
    ],
)
def test_no_default_theta_leaks_in_from_the_other_form(keys):
    options = read(without(PLAIN, "rope_theta") | keys)
    assert options == read(PLAIN)
    assert pair_frequencies(options["frequencies"], options["rotary_dim"], 2)[1].item() == pytest.approx(0.8146172)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 1.2772589),
        ({"mscale": 1, "mscale_all_dim": 1}, 1.0),
        ({"mscale": 0.707, "mscale_all_dim": 0}, 1.2772589),
        ({"mscale": 2, "mscale_all_dim": 1}, 1.5545177 / 1.2772589),
        ({"mscale": 1, "mscale_all_dim": 1, "attention_factor": 0.5}, 0.5),
        ({"attention_factor": None, "beta_fast": None, "truncate": None, "factor": None}, 1.2772589),
    ],
)
def test_yarn_amplitude(keys, expected):
    frequencies = read(PLAIN | {"rope_scaling": YARN | keys})["frequencies"]
    assert table_amplitude(frequencies) == pytest.approx(expected, rel=1e-7)


def test_dynamic_ntk_measures_against_the_configs_context():
    config = PLAIN | {"rope_scaling": {"type": "dynamic", "factor": 2}}
    scaling = read(config, max_positions=65536)["frequencies"].scaling
    assert scaling == DynamicNTK(factor=2, original_max_positions=8192)
    config["rope_scaling"] |= {"alpha": 1000}
    assert read(config)["frequencies"].scaling == DynamicNTK(alpha=1000)


def test_longrope_with_an_amplitude_for_each_length():
    config = sample("phi-3-tiny", model_type="phimoe")
    config["rope_scaling"] |= {"short_mscale": 1.1, "long_mscale": 1.2}
    assert [table_amplitude(read(config, max_positions=n)["frequencies"]) for n in (4096, 4097)] == [1.1, 1.2]


def test_both_forms_may_stand_together_if_they_agree():
    config = sample("phi-3-tiny")
    config["rope_parameters"] = config["rope_scaling"] | {"type": "su"}
    assert read(config) == read(sample("phi-3-tiny"))


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi_3s_old_names_for_longrope(name):
    config = sample("phi-3-tiny")
    config["rope_scaling"]["type"] = name
    assert read(config) == read(sample("phi-3-tiny"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"rope_interleave": True}, True),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 64}, True),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 64, "rope_interleave": False}, False),
        ({"model_type": "aya_vision", "text_config": PLAIN | {"model_type": "cohere2"}}, True),
    ],
)
def test_pairing(changes, expected):
    assert read(PLAIN | changes)["interleaved"] is expected


@pytest.mark.parametrize(("changes", "expected"), [({}, False), ({"rope_interleave": True}, True)])
def test_the_pairing_of_an_unknown_type(changes, expected):
    with pytest.warns(ConfigWarning, match="not_yet_released"):
        assert read(PLAIN | {"model_type": "not_yet_released"} | changes)["interleaved"] is expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"multi_query": True, "num_kv_heads": 8}, 1),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}, 2),
    ],
)
def test_falcons_kv_heads(changes, expected):
    assert read(PLAIN | changes)["num_kv_heads"] == expected


def test_gemma_4_uses_its_global_head_count_only_where_k_is_v():
    assert read(sample("gemma-4-31b", attention_k_eq_v=False), "full_attention")["num_kv_heads"] == 16


def test_a_second_theta_splits_the_layers_of_an_unlisted_model():
    config = PLAIN | {"swa_rope_theta": 100}
    assert [read(config, name)["frequencies"].theta for name in ("sliding_attention", "full_attention")] == [100, 5e5]
