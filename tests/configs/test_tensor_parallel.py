"""`tp_size` gives one rank's heads, and changes nothing else."""

import pytest

import rope_kernels as rk
from tests.configs.support import FULL, PLAIN, SLIDING, pick, sample

LLAMA = PLAIN | {"model_type": "llama"}
every_op = pytest.mark.parametrize(
    "op", [rk.RoPEForward, rk.FusedRoPEForward, rk.LatentRoPEForward, rk.TailRoPEForward]
)
ops_with_kv_heads = pytest.mark.parametrize("op", [rk.RoPEForward, rk.FusedRoPEForward])


def heads(op):
    return pick(op.options, "num_heads", "num_kv_heads")


@ops_with_kv_heads
@pytest.mark.parametrize(("tp_size", "q", "kv"), [(1, 64, 4), (2, 32, 2), (4, 16, 1), (8, 8, 1), (64, 1, 1)])
def test_kv_heads_are_divided_and_then_replicated(op, tp_size, q, kv):
    config = sample("qwen3-235b")
    expected = op.from_config(config).options | {"num_heads": q, "num_kv_heads": kv}
    assert op.from_config(config, tp_size=tp_size).options == expected


@ops_with_kv_heads
def test_without_grouping_k_has_as_many_heads_as_q(op):
    assert pick(op.from_config(LLAMA, tp_size=4).options, "num_heads", "num_kv_heads", "head_dim") == (2, 2, 128)


@pytest.mark.parametrize(("layer_type", "expected"), [(SLIDING, (4, 2)), (FULL, (4, 1))])
def test_each_layer_type_divides_its_own_heads(layer_type, expected):
    assert heads(rk.FusedRoPEForward.from_config(sample("gemma-4-31b"), layer_type=layer_type, tp_size=8)) == expected


@every_op
def test_mla_divides_only_the_heads_of_q(op):
    config = sample("deepseek-v3.2")
    assert op.from_config(config, tp_size=8).options == op.from_config(config).options | {"num_heads": 16}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (sample("qwen3-32b"), {"num_heads": 6}, (6, 2)),
        (sample("qwen3-32b"), {"num_kv_heads": 8}, (16, 8)),
        (sample("qwen3-32b"), {"num_kv_heads": 0}, (16, 0)),
        (LLAMA, {"num_heads": 6}, (6, 6)),
        (LLAMA | {"num_attention_heads": 2, "num_key_value_heads": 3}, {"num_heads": 1, "num_kv_heads": 1}, (1, 1)),
    ],
)
def test_an_override_is_one_ranks_already(config, overrides, expected):
    assert heads(rk.RoPEForward.from_config(config, tp_size=4, **overrides)) == expected


@every_op
@pytest.mark.parametrize(
    ("tp_size", "error", "message"),
    [
        (3, ValueError, "tp_size must divide the model's 128 attention heads, got 3"),
        (256, ValueError, "tp_size must divide the model's 128 attention heads, got 256"),
        (0, ValueError, "tp_size must be at least 1, got 0"),
        (2.0, TypeError, "tp_size must be an integer, got 2.0"),
        (None, TypeError, "tp_size must be an integer, got None"),
    ],
)
def test_a_bad_size(op, tp_size, error, message):
    with pytest.raises(error, match=message):
        op.from_config(sample("deepseek-v3.2"), tp_size=tp_size)


@pytest.mark.parametrize("tp_size", [4, 8])
def test_kv_heads_that_can_be_neither_divided_nor_replicated(tp_size):
    config = LLAMA | {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 64}
    with pytest.raises(ValueError, match=f"must divide the model's 6 KV heads or be a multiple of them, got {tp_size}"):
        rk.FusedRoPEForward.from_config(config, tp_size=tp_size)
