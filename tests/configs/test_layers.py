"""Configs whose layers differ: in their heads, their frequencies, or in having RoPE at all."""

import pytest
import torch

from rope_kernels.configs import ConfigWarning, fused_options
from rope_kernels.tables.frequencies import Frequencies, Linear
from tests.configs.support import FULL, NESTED, SLIDING, TYPES, pick, read, sample, small

LINEAR = {"rope_type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("keys", "sliding"),
    [
        ({"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}, (4, 2, 16)),
        ({"num_sliding_attention_heads": 4}, (4, 1, 8)),
        ({"attention_other_setting": {"num_attention_heads": 4, "num_attention_groups": 2}}, (4, 2, 8)),
        ({"layer_types": TYPES, "num_attention_heads_per_layer": [2, 6]}, (6, 1, 8)),
        ({"layer_types": TYPES, "num_key_value_heads_per_layer": [1, 2]}, (2, 2, 8)),
        ({"model_type": "mimo_v2_flash", "rope_parameters": NESTED, "swa_num_key_value_heads": 3}, (2, 3, 8)),
    ],
)
def test_heads_by_layer_type(keys, sliding):
    config = small(**keys)
    heads = [pick(read(config, name), "num_heads", "num_kv_heads", "head_dim") for name in TYPES]
    assert heads == [(2, 1, 8), sliding]
    with pytest.raises(ValueError, match="since the config's layers differ"):
        read(config)


@pytest.mark.parametrize(
    ("config", "cache_dtype", "expected"),
    [
        (small(v_head_dim=4), torch.bfloat16, 4),
        (small(v_head_dim=4, swa_v_head_dim=2), torch.bfloat16, 2),
        (small(v_head_dim=4), None, None),
        (small(v_head_dim=8), torch.bfloat16, None),
        (sample("deepseek-v3.2", v_head_dim=128), torch.bfloat16, None),
    ],
)
def test_v_has_a_width_of_its_own_only_in_a_cache(config, cache_dtype, expected):
    assert fused_options(config, SLIDING, {"cache_dtype": cache_dtype}).get("v_head_dim") == expected


def test_plain_values_are_the_defaults_of_nested_layers():
    nested = {FULL: {"type": "default", "factor": 1}, SLIDING: {"rope_theta": 7}, "rope_theta": 5} | LINEAR
    frequencies = [read(small(rope_parameters=nested), name)["frequencies"] for name in TYPES]
    assert frequencies == [Frequencies(5), Frequencies(7, Linear(factor=2))]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"yarn_only_types": [FULL]}, TYPES),
        ({"model_type": "step3p5"}, TYPES),
        ({"model_type": "molmo2", "num_hidden_layers": 2, "rope_scaling_layers": [0]}, ["scaled", "unscaled"]),
        ({"model_type": "molmo2", "layer_types": TYPES, "rope_scaling_layers": [0]}, TYPES),
    ],
)
def test_a_scaling_for_some_layers(keys, names):
    config = small(rope_scaling=LINEAR, **keys)
    assert [read(config, name)["frequencies"].scaling for name in names] == [Linear(factor=2), None]
    with pytest.raises(ValueError, match="layer_type must be one of"):
        read(config)


def test_layers_of_one_type_that_differ_need_an_override():
    config = small("granite_swa", layer_types=[FULL, FULL], layer_rope_theta=[100, 200])
    with pytest.raises(ValueError, match=r"layer_rope_theta gives 100\.0 for layer 0 but 200\.0 .*frequencies="):
        read(config, FULL)
    assert read(config, FULL, frequencies=Frequencies(200))["frequencies"].theta == 200


def test_a_list_that_is_too_short_is_named():
    with pytest.raises(ValueError, match="layer_rope_theta must have an entry for layer 1"):
        read(small(layer_types=TYPES, layer_rope_theta=[100]), SLIDING)


@pytest.mark.parametrize(
    ("config", "qk_norm"),
    [
        (small("cohere2"), False),
        (small("exaone4", rms_norm_eps=1e-6, sliding_window=4096), True),
        (small("beam", rms_norm_eps=1e-6, rope_parameters=NESTED | {FULL: None}), True),
        (small("llama4_text", rms_norm_eps=1e-6, use_qk_norm=True, no_rope_layers=[0, 1]), False),
        (small("granite_swa", layer_types=TYPES, layer_rope_theta=[0, 100]), False),
        (small(layer_types=TYPES, use_rope_layers=[False, True]), False),
    ],
)
def test_a_layer_type_without_rope(config, qk_norm):
    with pytest.raises(ValueError, match="layer_type 'full_attention' have no RoPE"):
        read(config, FULL)
    options = fused_options(config, FULL, {"max_positions": 64})
    assert pick(options, "rotary_dim", "qk_norm", "frequencies", "max_positions") == (0, qk_norm, None, None)
    assert read(config) == read(config, SLIDING)


def test_a_layer_without_rope_takes_the_frequencies_that_the_others_get():
    options = fused_options(small("cohere2"), FULL, {"frequencies": Frequencies(5)})
    assert pick(options, "rotary_dim", "frequencies", "max_positions") == (0, Frequencies(5), 64)


def test_exaone_4_without_a_window_turns_in_every_layer():
    assert read(small("exaone4", sliding_window=None), FULL)["rotary_dim"] == 8


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (small("smollm3", layer_types=[FULL, FULL], no_rope_layers=[1, 0]), "no_rope_layers"),
        (small("cohere2_moe", layer_types=[FULL, FULL], mlp_layer_types=["dense", "sparse"]), "cohere2_moe"),
    ],
)
def test_a_layer_type_that_turns_only_in_some_layers_warns(config, cause):
    with pytest.warns(ConfigWarning, match=f"{cause}.* only some layers"):
        options = read(config, FULL)
    assert options == read(config) == read(config, FULL, rotary_dim=8)
