"""Frequencies and scalings: the same bits as transformers, known values, and refused arguments."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from transformers import HunYuanDenseV1Config, LlamaConfig
from transformers.models.hunyuan_v1_dense.modeling_hunyuan_v1_dense import HunYuanDenseV1RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rope_kernels.tables.frequencies import (
    DynamicNTK,
    Frequencies,
    Linear,
    Llama3,
    LongRoPE,
    Proportional,
    YaRN,
    pair_frequencies,
    table_amplitude,
)

CONTEXT = 4096
TRANSFORMERS_TYPES = {
    Linear: "linear",
    DynamicNTK: "dynamic",
    Llama3: "llama3",
    YaRN: "yarn",
    LongRoPE: "longrope",
    Proportional: "proportional",
}
TRANSFORMERS_KEYS = {
    "original_max_positions": "original_max_position_embeddings",
    "amplitude": "attention_factor",
    "short_factors": "short_factor",
    "long_factors": "long_factor",
    "fraction": "partial_rotary_factor",
}


def longrope(pairs=2, **changes):
    short, long = [1 + i / 37 for i in range(pairs)], [1.1 + i * 0.93 for i in range(pairs)]
    arguments = {"factor": 32, "original_max_positions": CONTEXT, "short_factors": short, "long_factors": long}
    return LongRoPE(**arguments | changes)


def every_scaling(rotary_dim):
    return [
        None,
        Linear(factor=3),
        DynamicNTK(factor=2, original_max_positions=CONTEXT),
        DynamicNTK(factor=3.3, original_max_positions=CONTEXT),
        Llama3(factor=8, original_max_positions=8192),
        Llama3(factor=7, original_max_positions=3000, low_freq_factor=1.5, high_freq_factor=6),
        Llama3(factor=16, original_max_positions=8192, high_freq_factor=1),
        YaRN(factor=40, original_max_positions=CONTEXT),
        YaRN(factor=32, original_max_positions=CONTEXT, truncate=False),
        YaRN(factor=3, original_max_positions=65536, beta_fast=20, beta_slow=2, amplitude=0.9),
        YaRN(factor=0.5, original_max_positions=64),
        YaRN(factor=32, original_max_positions=CONTEXT, beta_fast=1, truncate=False),
        longrope(rotary_dim // 2),
        longrope(rotary_dim // 2, factor=1),
        longrope(rotary_dim // 2, amplitude=1.25),
        Proportional(fraction=0.25),
        Proportional(fraction=0.7, factor=3),
        Proportional(fraction=1),
    ]


def rotary_module_after(frequencies, rotary_dim, max_positions):
    """transformers' rotary module, once it has served the last position."""
    parameters = {"rope_theta": frequencies.theta, "rope_type": "default"}
    if scaling := frequencies.scaling:
        parameters["rope_type"] = TRANSFORMERS_TYPES[type(scaling)]
        for name, value in dataclasses.asdict(scaling).items():
            if value is not None:
                parameters[TRANSFORMERS_KEYS.get(name, name)] = list(value) if isinstance(value, tuple) else value
    config = LlamaConfig(head_dim=rotary_dim, max_position_embeddings=CONTEXT, rope_parameters=parameters)
    module = LlamaRotaryEmbedding(config)
    module(torch.zeros(1), torch.tensor([[max_positions - 1]]))
    return module


@pytest.mark.parametrize("max_positions", [512, CONTEXT, CONTEXT + 1, 100_003])
@pytest.mark.parametrize(("theta", "rotary_dim"), [(1e4, 20), (1.5e5, 64), (1e7, 72), (5e5, 128), (1e6, 512)])
def test_every_scaling_has_the_bits_of_transformers(theta, rotary_dim, max_positions):
    for scaling in every_scaling(rotary_dim):
        frequencies = Frequencies(theta, scaling)
        oracle = rotary_module_after(frequencies, rotary_dim, max_positions)
        assert torch.equal(pair_frequencies(frequencies, rotary_dim, max_positions), oracle.inv_freq), scaling
        assert table_amplitude(frequencies) == oracle.attention_scaling, scaling


def test_ntk_alpha_has_the_bits_of_hunyuan():
    parameters = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0}
    oracle = HunYuanDenseV1RotaryEmbedding(HunYuanDenseV1Config(head_dim=128, rope_parameters=parameters))
    assert torch.equal(pair_frequencies(Frequencies(1e4, DynamicNTK(alpha=1000)), 128, 10**6), oracle.inv_freq)


@pytest.mark.parametrize(
    ("frequencies", "rotary_dim", "pair", "expected"),
    [
        (Frequencies(5e5), 128, 1, 0.8146172),
        (Frequencies(5e5, Llama3(factor=32, original_max_positions=8192)), 64, 16, 4.295567e-4),
        (Frequencies(1.5e5, YaRN(factor=32, original_max_positions=4096, truncate=False)), 64, 17, 1.293187e-4),
        (Frequencies(1.5e5, YaRN(factor=32, original_max_positions=4096)), 64, 17, 2.279478e-4),
    ],
)
def test_known_frequencies(frequencies, rotary_dim, pair, expected):
    assert pair_frequencies(frequencies, rotary_dim, 16)[pair].item() == pytest.approx(expected, rel=5e-7)


def test_yarn_has_an_amplitude_unless_told_otherwise():
    yarn = YaRN(factor=16, original_max_positions=CONTEXT)
    assert table_amplitude(Frequencies(scaling=yarn)) == pytest.approx(1.2772589, abs=5e-8)
    assert table_amplitude(Frequencies(scaling=dataclasses.replace(yarn, amplitude=1))) == 1


@pytest.mark.parametrize(("max_positions", "base"), [(512, 1000), (2048, 1000), (8192, 7453.483)])
def test_dynamic_ntk_grows_theta_only_past_the_original_context(max_positions, base):
    values = pair_frequencies(Frequencies(1000, DynamicNTK(factor=2, original_max_positions=2048)), 64, max_positions)
    assert values[16].item() ** -2 == pytest.approx(base, rel=5e-7)


def test_llama3_with_equal_bounds_is_finite_on_the_bound():
    turns = 8192 / (2 * math.pi / torch.ones(1)).item()  # Pair 0 makes exactly this many.
    scaling = Llama3(factor=16, original_max_positions=8192, low_freq_factor=turns, high_freq_factor=turns)
    assert pair_frequencies(Frequencies(scaling=scaling), 2, 16).tolist() == [1 / 16]


@pytest.mark.parametrize("default_dtype", [torch.float64, torch.bfloat16])
def test_global_torch_settings_change_nothing(default_dtype):
    cases = [Frequencies(5e5, scaling) for scaling in every_scaling(64)]
    expected = [pair_frequencies(case, 64, 10_000) for case in cases]
    torch.set_default_dtype(default_dtype)
    try:
        with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
            actual = [pair_frequencies(case, 64, 10_000) for case in cases]
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_equal_values_are_one_key_whatever_their_types():
    spellings = [[1, 2], (1.0, 2.0), np.array([1, 2]), torch.tensor([1.0, 2.0])]
    keys = {Frequencies(np.int64(10_000), longrope(short_factors=factors)) for factors in spellings}
    assert keys == {Frequencies(1e4, longrope(short_factors=(1.0, 2.0)))}
    assert len({Frequencies(scaling=scaling) for scaling in every_scaling(8)}) == len(every_scaling(8))


def test_instances_are_frozen_and_scalings_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Frequencies().theta = 1.0
    with pytest.raises(dataclasses.FrozenInstanceError):
        Linear(factor=2).factor = 1.0
    with pytest.raises(TypeError, match="positional"):
        Linear(2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Frequencies(0), ValueError, "theta must be positive, got 0"),
        (lambda: Frequencies(math.nan), ValueError, "theta must be finite"),
        (lambda: Frequencies("1e4"), TypeError, "theta must be a number"),
        (lambda: Frequencies(scaling={"type": "linear"}), TypeError, "scaling must be"),
        (lambda: Frequencies(scaling=Linear), TypeError, "scaling must be"),
        (lambda: Frequencies(1, YaRN(factor=2, original_max_positions=8)), ValueError, "theta must be greater than 1"),
        (lambda: Linear(factor=-1), ValueError, "factor must be positive"),
        (lambda: Linear(factor=True), TypeError, "factor must be a number"),
        (lambda: DynamicNTK(), ValueError, "either factor and original_max_positions, or alpha"),
        (lambda: DynamicNTK(factor=2), ValueError, "original_max_positions=None"),
        (lambda: DynamicNTK(factor=2, original_max_positions=8, alpha=3), ValueError, "alpha=3"),
        (lambda: DynamicNTK(alpha=0), ValueError, "alpha must be positive"),
        (lambda: Llama3(factor=8, original_max_positions=8.5), TypeError, "original_max_positions must be an integer"),
        (lambda: Llama3(factor=8, original_max_positions=8, low_freq_factor=5), ValueError, "high_freq_factor must"),
        (lambda: YaRN(factor=2, original_max_positions=0), ValueError, "original_max_positions must be at least 1"),
        (lambda: YaRN(factor=2, original_max_positions=8, beta_slow=33), ValueError, "beta_fast must be at least"),
        (lambda: YaRN(factor=2, original_max_positions=8, truncate="no"), TypeError, "truncate must be True or False"),
        (lambda: YaRN(factor=2, original_max_positions=8, amplitude=0), ValueError, "amplitude must be positive"),
        (lambda: longrope(short_factors=[1]), ValueError, "same length, got 1 and 2"),
        (lambda: longrope(short_factors=[]), ValueError, "short_factors must have one entry"),
        (lambda: longrope(long_factors=[1, 0]), ValueError, r"long_factors\[1\] must be positive"),
        (lambda: longrope(long_factors=2.0), TypeError, "long_factors must be a sequence"),
        (lambda: longrope(original_max_positions=1), ValueError, "original_max_positions must be at least 2"),
        (lambda: Proportional(fraction=1.5), ValueError, "fraction must be at most 1"),
    ],
)
def test_a_bad_argument_is_named_at_once(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("frequencies", "rotary_dim", "message"),
    [
        (Frequencies(scaling=longrope(48)), 128, "rotary_dim / 2 = 64 entries, got 48"),
        (Frequencies(scaling=DynamicNTK(alpha=2)), 2, "rotary_dim must be at least 4"),
        (Frequencies(), 7, "rotary_dim must be even"),
        (Frequencies(1e-60), 64, "finite float32 angles"),
    ],
)
def test_frequencies_that_do_not_fit_are_refused(frequencies, rotary_dim, message):
    with pytest.raises(ValueError, match=message):
        pair_frequencies(frequencies, rotary_dim, 16)
