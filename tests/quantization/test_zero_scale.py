"""A checkpoint has a scale of 0 for an expert that was never used. No op makes a NaN of it."""

import math

import pytest
import torch

import rope_kernels as rk
from tests.support.geometries import FORMATS, FP8, fused, latent
from tests.support.memory import assert_same_bits, bits
from tests.support.parameters import over
from tests.support.projection_calls import projection

STATIC = FORMATS["static"]
SCALED = {name: fmt for name, fmt in FORMATS.items() if isinstance(fmt, rk.StaticFP8 | rk.NVFP4)}


@over("fmt", SCALED)
def test_an_unused_expert_gives_zeros(fmt, device):
    x = torch.zeros(2, 3, 128, dtype=torch.bfloat16, device=device)
    scale, counts = torch.tensor([0.01, 0], device=device), torch.tensor([3, 3], device=device)
    codes, scales = rk.silu_and_mul(x, quantize=fmt, scale=scale, counts=counts)
    assert not bits(codes).any()
    assert not fmt.dequantize(codes, scales, scale).any()


@over("fmt", SCALED)
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_other_values_saturate_and_stand_for_zero(fmt, zero, device):
    y, scale = torch.zeros(2, 32, dtype=torch.bfloat16, device=device), torch.tensor([zero], device=device)
    y[0, :2] = torch.tensor([3, -1e-6])
    still = torch.ones(2, 1, device=device), torch.zeros(2, 1, device=device)
    for codes, scales in (fmt.quantize(y, scale), rk.tail_rope(y, *still, quantize=fmt, scale=scale)):
        written = codes.view(torch.uint8)
        assert written[written != 0].tolist() == ([0x7E, 0xFE] if fmt == STATIC else [0xF7])
        assert_same_bits(fmt.dequantize(codes, scales, scale), y.float() * zero)
    assert_same_bits(rk.tail_rope(y, *still, quantize=fmt, scale=scale, round_trip=True), y * zero)


@over("fmt", SCALED)
def test_a_nan_is_kept(fmt, device):
    y, scale = torch.full((1, 16), math.nan, device=device), torch.zeros(1, device=device)
    assert fmt.dequantize(*rk.relu_squared(y, quantize=fmt, scale=scale), scale).isnan().all()


@over(
    "geometry",
    {
        "fused": fused(4, 2, 64, cache_dtype=FP8, q_dtype=FP8),
        "fused-e5m2": fused(4, 2, 64, cache_dtype=torch.float8_e5m2, per_head_scales=True),
        "latent": latent(3, latent_dim=64, nope_dim=32, q_format=STATIC, cache_format=STATIC),
        "projection": projection(72, fused(4, 2, 64, cache_dtype=FP8, q_dtype=FP8)),
    },
)
def test_fp8_caches_and_queries_get_zeros(geometry, device):
    call = geometry.call(9, device)
    for name, tensor in call.arguments.items():
        if name in ("x", "q", "k", "v", "q_pe", "q_nope", "k_pe", "latent", "positions") or name.endswith("_scale"):
            tensor.zero_()
    codes = [output.view(torch.uint8).fill_(1) for output in call.outputs if output.element_size() == 1]
    call.execute()
    assert codes
    for magnitudes in (each & 0x7F for each in codes):
        assert (magnitudes.min(), (magnitudes > 1).sum()) == (0, 0)
