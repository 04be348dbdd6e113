"""One small config for each way in which a reader can be silently wrong, with the value that the model computes."""

import pytest
import torch
import transformers

import rope_kernels as rk
from rope_kernels.configs import ConfigWarning
from tests.configs.support import FULL, NESTED, ORIGINAL, SLIDING, TYPES, small


def build(config, op_class=rk.RoPEForward, **keywords):
    return op_class.from_config(config, dtype=torch.float32, **keywords).prepare("cpu")


def frequency(op, pair):
    cos, sin = op.table[1].chunk(2)
    return torch.atan2(sin[pair], cos[pair]).item()


def turned(op, channel, positions, head_dim=8):
    """Return what becomes of a Q head with 1 in this channel."""
    q, k = torch.zeros(1, 2, head_dim), torch.zeros(1, 1, head_dim)
    q[..., channel] = 1
    op.execute(q, k, positions=torch.tensor(positions), q_out=q, k_out=k)
    return q[0, 0].tolist()


def close(value):
    return pytest.approx(value, rel=5e-7)


@pytest.mark.parametrize(
    "config",
    [
        small("nemotron_h"),
        small("jamba"),
        small("zamba2", use_mem_rope=False),
        small("granitemoehybrid", position_embedding_type="nope"),
        small("granitemoehybrid"),
        small("esm", position_embedding_type="absolute"),
        small("smollm3", no_rope_layers=[0, 0]),
    ],
)
def test_a_theta_left_in_the_config_does_not_turn_a_model_without_rope(config):
    with pytest.raises(ValueError, match="no RoPE"):
        build(config)


def test_the_fused_op_has_the_norm():
    with pytest.warns(ConfigWarning, match="no rope_parameters"):  # transformers would put its own thetas there.
        op = build(small("mellum", rms_norm_eps=1e-6), rk.FusedRoPEForward)
    q, k, weight = torch.full((1, 2, 8), 2.0), torch.full((1, 1, 8), 2.0), torch.ones(8)
    op.execute(q, k, positions=torch.tensor([0]), q_out=q, k_out=k, q_weight=weight, k_weight=weight)
    assert q.unique().tolist() == [pytest.approx(0.9999999, abs=6e-8)]


def test_adjacent_pairs():
    q = turned(build(small("moonshine_streaming", rope_parameters={"partial_rotary_factor": 1.0})), 0, [1])
    assert (q[1], q[4]) == (close(0.8414710), 0)


def test_mrope_that_only_the_type_implies():
    assert turned(build(small("qwen2_5_omni_talker", head_dim=128)), 16, [[0], [1], [0]], 128)[16] == close(0.9950042)


@pytest.mark.parametrize(
    "config",
    [
        small("stablelm_epoch", rope_pct=0.5),
        small("nomic_bert", rotary_emb_fraction=0.5),
        small(rotary_percent=0.5),
        small(rotary_percentage=0.5),
        small(rotary_emb_dim=4),
        small(rope_parameters={"rope_dim": 4}),
        small(partial_rotary_factors=[0.5, 0.5]),
    ],
)
def test_each_key_for_the_rotary_width(config):
    op = build(config)
    assert (op.table.shape[1], frequency(op, 1)) == (4, close(0.01))


@pytest.mark.parametrize(
    "config",
    [
        small("granite_swa", layer_types=TYPES, layer_rope_theta=[100, 10000]),
        small("step3p5", layer_types=TYPES, rope_theta=[100, 10000]),
        small("dbrx", rope_theta=None, attn_config={"rope_theta": 100}),
    ],
)
def test_each_key_that_changes_theta(config):
    assert frequency(build(config, layer_type=FULL), 1) == close(0.3162278)


@pytest.mark.parametrize(
    ("keys", "amplitude"),
    [
        ({"apply_yarn_scaling": False}, 1),
        ({"apply_yarn_scaling": False, "attn_factor": 0.5}, 0.5),
        ({"apply_yarn_scaling": True}, 1.2079442),
    ],
)
def test_each_key_that_changes_the_amplitude(keys, amplitude):
    op = build(small(rope_scaling={"rope_type": "yarn", "factor": 8, ORIGINAL: 8} | keys))
    assert op.table[0, 0].item() == close(amplitude)


@pytest.mark.parametrize(
    ("inside", "beside"), [({"max_trained_positions": 16}, {}), ({}, {"max_trained_positions": 16})]
)
def test_the_trained_length_under_another_name(inside, beside):
    op = build(small(rope_scaling={"rope_type": "dynamic", "factor": 2} | inside, **beside))
    assert frequency(op, 1) == close(0.05227580)


def test_an_objects_attribute_map():
    op = build(transformers.DbrxConfig(d_model=16, n_heads=2, max_seq_len=64))
    assert (len(op.table), frequency(op, 1)) == (64, close(0.1))


def test_a_plain_value_beside_nested_layers():
    op = build(small("laguna", rope_parameters=NESTED | {ORIGINAL: 16}), layer_type=SLIDING)
    assert frequency(op, 1) == close(0.1)


def test_k_heads_that_differ_by_layer():
    op = build(small("mimo_v2_flash", rope_parameters=NESTED), layer_type=SLIDING)
    q, k = torch.zeros(1, 2, 8), torch.ones(1, 2, 8)
    op.execute(q, k, positions=torch.tensor([1]), q_out=q, k_out=k)
    assert k[0, :, 0].tolist() == [close(0.5403023 - 0.8414710)] * 2


def test_video_time_outruns_the_token_count():
    op = build(small("qwen2_5_vl", rope_scaling={"mrope_section": [2, 1, 1]}))
    assert turned(op, 0, [[100], [0], [0]])[0] == close(0.8623189)


def test_a_v_narrower_than_k_is_cached():
    op = build(small(v_head_dim=4), rk.FusedRoPEForward, cache_dtype=torch.float32)
    q, k, v = torch.zeros(1, 2, 8), torch.zeros(1, 1, 8), torch.full((1, 1, 4), 3.0)
    caches = {"k_cache": torch.zeros(1, 1, 1, 8), "v_cache": torch.zeros(1, 1, 1, 4), "slots": torch.tensor([0])}
    op.execute(q, k, v, positions=torch.tensor([0]), q_out=q, **caches)
    assert caches["v_cache"].flatten().tolist() == [3] * 4
