"""Constructor keywords that replace what a config says."""

import pytest
import torch

from rope_kernels.configs import fused_options
from rope_kernels.tables.frequencies import Frequencies
from tests.configs.support import PLAIN, pick, read, sample, without


def test_a_norm_that_the_fused_op_lacks_or_does_not_know_needs_an_override():
    for changes, message in [({"model_type": "olmo2"}, "olmo2.*qk_norm=False"), ({"use_qk_norm": True}, "use_qk_norm")]:
        with pytest.raises(ValueError, match=message):
            fused_options(PLAIN | changes, None, {})
        assert fused_options(PLAIN | changes, None, {"qk_norm": False})["qk_norm"] is False


def test_eps_is_never_assumed():
    with pytest.raises(ValueError, match="no rms_norm_eps"):
        fused_options(sample("qwen3-32b", "rms_norm_eps"), None, {})
    assert fused_options(sample("qwen3-32b", "rms_norm_eps"), None, {"eps": 1e-3})["eps"] == 1e-3


def test_overrides_win():
    overrides = {"num_heads": 4, "num_kv_heads": 1, "max_positions": 64, "dtype": torch.float16, "interleaved": True}
    assert read(sample("llama-3.1-8b"), **overrides) == read(sample("llama-3.1-8b")) | overrides


def test_overrides_excuse_the_keys_they_stand_for():
    overrides = {"num_heads": 2, "head_dim": 64, "frequencies": Frequencies(), "max_positions": 8}
    options = read({"rope_scaling": {"type": "unheard_of"}}, **overrides)
    assert options == overrides | {"num_kv_heads": 2, "rotary_dim": 64, "interleaved": False, "mrope_section": None}


def test_without_frequencies_there_is_no_table():
    options = read(without(PLAIN, "rope_theta", "max_position_embeddings"), frequencies=None)
    assert options["frequencies"] is None
    assert "max_positions" not in options


def test_without_mrope_its_order_goes_too():
    assert pick(read(sample("qwen3-vl-8b"), mrope_section=None), "mrope_section", "mrope_interleaved") == (None, None)


@pytest.mark.parametrize(
    ("name", "layer_type", "overrides", "expected"),
    [
        ("deepseek-v4", "main", {}, (64, 448)),
        ("deepseek-v4", "compress", {"head_dim": 128}, (64, 64)),
        ("deepseek-v3.2", None, {"head_dim": 192}, (64, 128)),
        ("qwen3.5-27b", None, {"head_dim": 128}, (64, None)),
        ("llama-3.1-8b", None, {"head_dim": 64}, (64, None)),
    ],
)
def test_the_rotating_window_follows_an_overridden_head(name, layer_type, overrides, expected):
    assert pick(read(sample(name), layer_type, **overrides), "rotary_dim", "rotary_offset") == expected
