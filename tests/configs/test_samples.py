"""The options of each sample."""

import pytest
import torch

from rope_kernels.configs import fused_options, tail_options
from rope_kernels.tables.frequencies import Frequencies, Linear, Llama3, Proportional, YaRN
from tests.configs.support import PLAIN, YARN, pick, read, sample

LLAMA_3_1 = Frequencies(5e5, Llama3(factor=8, original_max_positions=8192))
GPT_OSS = Frequencies(1.5e5, YaRN(factor=32, original_max_positions=4096, truncate=False))
DEEPSEEK_V3 = Frequencies(1e4, YaRN(factor=40, original_max_positions=4096, amplitude=1))
V4_COMPRESS = Frequencies(1.6e5, YaRN(factor=16, original_max_positions=65536, amplitude=1))


@pytest.mark.parametrize(
    ("name", "layer_type", "geometry", "frequencies"),
    [
        ("llama-3.1-8b", None, (32, 8, 128, 128, False), LLAMA_3_1),
        ("qwen3-32b", None, (64, 8, 128, 128, False), Frequencies(1e6)),
        ("qwen3-235b", None, (64, 4, 128, 128, False), Frequencies(1e6)),
        ("qwen3-vl-8b", None, (32, 8, 128, 128, False), Frequencies(5e6)),
        ("qwen3.5-27b", "full_attention", (24, 4, 256, 64, False), Frequencies(1e7)),
        ("gpt-oss-120b", "sliding_attention", (64, 8, 64, 64, False), GPT_OSS),
        ("gemma-3-27b", "sliding_attention", (32, 16, 128, 128, False), Frequencies(1e4)),
        ("gemma-3-27b", "full_attention", (32, 16, 128, 128, False), Frequencies(1e6, Linear(factor=8))),
        ("gemma-4-31b", "sliding_attention", (32, 16, 256, 256, False), Frequencies(1e4)),
        ("gemma-4-31b", "full_attention", (32, 4, 512, 512, False), Frequencies(1e6, Proportional(fraction=0.25))),
        ("deepseek-v3.2", None, (128, 1, 64, 64, True), DEEPSEEK_V3),
        ("deepseek-v4", "main", (64, 1, 512, 64, True), Frequencies(1e4)),
        ("deepseek-v4", "sliding_attention", (64, 1, 512, 64, True), Frequencies(1e4)),
        ("deepseek-v4", "compress", (64, 1, 512, 64, True), V4_COMPRESS),
        ("deepseek-v4", "heavily_compressed_attention", (64, 1, 512, 64, True), V4_COMPRESS),
        ("minimax-m3", None, (64, 4, 128, 64, False), Frequencies(5e6)),
        ("pythia-1b", None, (8, 8, 256, 64, False), Frequencies(1e4)),
    ],
)
def test_options_of_each_sample(name, layer_type, geometry, frequencies):
    options = read(sample(name), layer_type)
    assert pick(options, "num_heads", "num_kv_heads", "head_dim", "rotary_dim", "interleaved") == geometry
    assert options["frequencies"] == frequencies
    assert "dtype" not in options


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (sample("qwen2.5-vl-7b"), ((16, 24, 24), False)),
        (sample("qwen3-vl-8b"), ((24, 20, 20), True)),
        (sample("qwen3-vl-8b", "rope_scaling"), ((24, 20, 20), True)),
        (sample("qwen3.5-27b"), ((11, 11, 10), True)),
        (PLAIN | {"rope_scaling": {"mrope_section": [0, 32, 32], "mrope_interleaved": True}}, ((0, 32, 32), True)),
        (PLAIN | {"rope_scaling": YARN | {"type": "mrope", "mrope_section": [16, 24, 24]}}, ((16, 24, 24), False)),
        (PLAIN, (None, None)),
    ],
)
def test_mrope(config, expected):
    assert pick(read(config), "mrope_section", "mrope_interleaved") == expected


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("llama-3.1-8b", {}, (False, None, None, None, False)),
        ("llama-3.1-8b", {"qk_norm": True}, (True, True, 0, 1e-5, False)),
        ("gpt-oss-120b", {}, (False, None, None, None, False)),
        ("deepseek-v3.2", {}, (False, None, None, None, False)),
        ("llama-4", {}, (True, False, 0, 1e-5, False)),
        ("qwen3-32b", {"cache_dtype": torch.bfloat16}, (True, True, 0, 1e-6, False)),
        ("qwen3-vl-8b", {}, (True, True, 0, 1e-6, False)),
        ("qwen3.5-27b", {}, (True, True, 1, 1e-6, False)),
        ("qwen3.5-27b", {"norm_weights": False}, (True, False, 0, 1e-6, False)),
        ("minimax-m3", {}, (True, True, 1, 1e-6, False)),
        ("gemma-3-27b", {}, (True, True, 1, 1e-6, False)),
        ("gemma-4-31b", {}, (True, True, 0, 1e-6, False)),
        ("gemma-4-31b", {"cache_dtype": None}, (True, True, 0, 1e-6, False)),
        ("gemma-4-31b", {"cache_dtype": torch.bfloat16}, (True, True, 0, 1e-6, True)),
    ],
)
def test_norm(name, overrides, expected):
    options = fused_options(sample(name), None if name == "llama-4" else "full_attention", overrides)
    assert pick(options, "qk_norm", "norm_weights", "weight_offset", "eps", "v_norm") == expected


def test_tail_options():
    expected = {"num_heads": 64, "head_dim": 512, "rotary_dim": 64}
    table = {"frequencies": V4_COMPRESS, "max_positions": 2**20}
    v4_1 = {"model_type": "deepseek_v41", "text_config": sample("deepseek-v4", model_type="deepseek_v41_text")}
    for config in (sample("deepseek-v4"), sample("deepseek-v4", "model_type"), v4_1):
        assert tail_options(config, "compress", {}) == expected | table
    assert tail_options(v4_1, None, {"frequencies": None}) == expected | {"frequencies": None}
    assert pick(tail_options(sample("deepseek-v3.2"), None, {}), "head_dim", "rotary_dim") == (192, 64)


def test_deepseek_v4_has_amplitude_one_in_the_nested_form_too():
    nested = {"main": {}, "compress": sample("deepseek-v4")["rope_scaling"]}
    config = sample("deepseek-v4", "rope_scaling", rope_parameters=nested)
    assert [read(config, name)["frequencies"] for name in nested] == [Frequencies(1e4), V4_COMPRESS]


@pytest.mark.parametrize(
    "config", [sample("llama-3.1-8b"), sample("llama-4"), sample("deepseek-v3.2", model_type="minicpm3")]
)
def test_the_tail_op_refuses_a_model_that_turns_other_channels(config):
    with pytest.raises(ValueError, match=r"Use RoPEForward\.from_config"):
        tail_options(config, None, {})
