"""How quantizers have been wrong, each with its right value, and every BF16 value through each rounding."""

import functools
import math

import pytest
import torch

import rope_kernels as rk
from tests.support import quantized_oracle as oracle
from tests.support.contract import captured
from tests.support.geometries import COLUMNS, FORMATS, MXFP8, activation
from tests.support.memory import assert_same_bits, bits
from tests.support.parameters import over

POWERS = rk.FP8(32, power_of_two=True)


@rk.activation
def identity(m, x):
    return x


@pytest.fixture(params=["format", "op"])
def quantize(request, device):
    """Quantizes the values as they are: by the format's own method, or by an op."""

    def run(fmt, y, scale=None, dtype=torch.bfloat16):
        y = torch.as_tensor(y, dtype=dtype).to(device)
        scale = None if scale is None else torch.tensor([scale], device=device)
        return fmt.quantize(y, scale) if request.param == "format" else identity(y, quantize=fmt, scale=scale)

    return run


def padded(*values, width=32):
    return [*values, *[0.0] * (width - len(values))]


@functools.cache
def every_bf16():
    return torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def test_a_group_of_zeros_gets_the_least_scale(quantize):
    codes, scales = quantize(rk.FP8(), [[0.0] * 128])
    assert not bits(codes).any()
    assert scales.item() == pytest.approx(2.232143e-13, rel=1e-6, abs=0)
    assert quantize(rk.FP8(power_of_two=True, floor=0.0448), [[0.0] * 128])[1].item() == 2**-13
    assert quantize(rk.FP8(64, power_of_two=True, floor=1e-4, layout="packed"), [[0.0] * 64])[1].item() == 105
    assert quantize(rk.MXFP4(), [padded()])[1].item() == 1
    assert quantize(rk.NVFP4(), [[0.0] * 16], 1.0)[1].item() == 1


def test_a_power_of_two_is_rounded_up(quantize):
    assert quantize(POWERS, [padded(336), padded(448), padded(450)])[1].flatten().tolist() == [1, 1, 2]
    just_over = [padded(448 + 2**-15), padded(448 - 2**-15)]
    assert quantize(POWERS, just_over, dtype=torch.float32)[1].flatten().tolist() == [2, 1]


def test_e2m1_ties_go_to_even(quantize):
    codes, scales = quantize(rk.MXFP4(), [padded(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.0, -0.125)])
    assert (bytes(codes[0, :5].tolist()).hex(" "), scales.item()) == ("20 42 64 f6 88", 127)


def test_a_static_scale_saturates_and_keeps_nan(quantize):
    codes, _ = quantize(rk.StaticFP8(), [padded(500, -math.inf, math.nan)], 1.0)
    assert codes.view(torch.uint8)[0, :2].tolist() == [0x7E, 0xFE]
    assert codes.float()[0, 2].isnan()


def test_the_reciprocal_is_not_rounded_to_fp16(quantize):
    codes, scales = quantize(POWERS, [padded(2**-24)], dtype=torch.float16)
    assert (scales.item(), codes.float()[0, 0].item()) == (2**-32, 256)


def test_the_global_scale_dequantizes(quantize):
    codes, scales = quantize(rk.NVFP4(), [padded(3, width=16)], 0.25)
    assert (scales.view(torch.float8_e4m3fn).item(), codes[0, 0].item()) == (2, 7)


@over("fmt", {"fp8": rk.FP8(32), "powers": POWERS, "mxfp4": rk.MXFP4(), "nvfp4": rk.NVFP4()})
def test_a_group_that_is_not_finite_dequantizes_to_nan(fmt, quantize, device):
    scale = 1.0 if fmt == rk.NVFP4() else None
    codes, scales = quantize(fmt, [padded(1, special) for special in (math.nan, math.inf, -math.inf)], scale)
    assert scales[:, 0].tolist() == [{rk.MXFP4(): 0xFF, rk.NVFP4(): 0x7F}.get(fmt, math.inf)] * 3
    assert fmt.dequantize(codes, scales, scale and torch.ones(1, device=device))[:, :16].isnan().all()


@over("fmt", {"powers": POWERS, "fp8": rk.FP8(32), "mxfp4": rk.MXFP4(), "nvfp4": rk.NVFP4()})
def test_every_bf16_value_as_the_largest(fmt, quantize, device):
    y = torch.zeros(2**16, oracle.group_of(fmt, None), dtype=torch.bfloat16)
    y[torch.arange(2**16), torch.arange(2**16) % y.shape[1]] = every_bf16()
    y, scale = y.view(-1, 32).to(device), 0.375 if fmt == rk.NVFP4() else None
    codes, scales = quantize(fmt, y, scale)
    expected = oracle.quantize(fmt, y, scale and torch.tensor(scale, device=device))
    assert torch.equal(bits(scales), bits(expected.scales))
    oracle.assert_codes(fmt, codes, expected)


@pytest.mark.parametrize(
    ("fmt", "scale", "anchor"), [(rk.MXFP4(), None, 6), (rk.NVFP4(), 2**-9, 6), (POWERS, None, 448)]
)
def test_every_bf16_value_as_a_code(fmt, scale, anchor, quantize, device):
    """An anchor beside each value fixes its scale. NVFP4's saturates, so that its larger values must too."""
    y = torch.zeros(2**16, 32, dtype=torch.bfloat16)
    y[:, 0], y[torch.arange(2**16), 1 + torch.arange(2**16) % 15] = anchor, every_bf16()
    y, given = y.to(device), scale and torch.tensor([scale], device=device)
    expected = oracle.quantize(fmt, y, given)
    oracle.assert_codes(fmt, quantize(fmt, y, scale)[0], expected)
    still = torch.ones(len(y), 1, device=device), torch.zeros(len(y), 1, device=device)
    assert_same_bits(rk.tail_rope(y, *still, quantize=fmt, round_trip=True, scale=given), expected.values.bfloat16())


@pytest.mark.parametrize("scale", [1e-20, 0.1, 3.0, 1e20])
def test_every_bf16_value_by_a_static_scale(scale, quantize, device):
    y = every_bf16().view(-1, 32).to(device)
    expected = oracle.quantize(rk.StaticFP8(), y, torch.tensor(scale, device=device))
    oracle.assert_codes(rk.StaticFP8(), quantize(rk.StaticFP8(), y, scale)[0], expected)


@pytest.mark.parametrize("layout", ["packed", "tiled"])
def test_stale_padding_is_cleared(layout, device):
    fmt = rk.FP8(32, power_of_two=True, layout=layout)
    codes, scales = fmt.allocate((3, 160), device)
    scales.fill_(-1 if layout == "packed" else 0xFF)
    identity(torch.ones(3, 160, dtype=torch.bfloat16, device=device), quantize=fmt, out=codes, scales_out=scales)
    stored = scales.contiguous().view(torch.uint8)
    assert stored[stored != 0].tolist() == [119] * 15


def test_powers_of_two_have_no_stray_mantissa(device):
    fmt, x = rk.FP8(power_of_two=True, layout="columns"), torch.randn(3, 6, 256, dtype=torch.bfloat16, device=device)
    x[0, 0, 0], counts = math.nan, torch.tensor([6, 0, 2], device=device)
    for scales_out in (fmt.allocate(x.shape, device)[1], None):
        _, scales = identity(x, quantize=fmt, counts=counts, scales_out=scales_out)
        words = torch.empty(0, dtype=torch.int32, device=device).set_(scales.untyped_storage())
        assert (words.count_nonzero(), (words & 0x7FFFFF).count_nonzero()) == (16, 0)


@pytest.mark.gpu
@over("fmt", {"plain": None, "columns": COLUMNS, "mxfp8": MXFP8, "per-token": FORMATS["per-token"]})
def test_a_replay_follows_the_counts(fmt):
    call = activation("silu_and_mul", 640, quantize=fmt, masked=True).call(8, "cuda")
    graph = captured(call.execute)
    for counts in ([0, -1, 9, 3, 0], [9, 0, -1, 1, 8], [0] * 5):
        call.refresh()
        call.arguments["counts"].copy_(torch.tensor(counts))
        call.check(graph.replay)


@pytest.mark.gpu
@over("fmt", {name: FORMATS[name] for name in ("static", "per-token", "fp8-columns")})
def test_a_gemm_reads_the_output(fmt):
    """Rows and groups of very different sizes, so that a scale read from the wrong place shows."""
    rows, width, outputs = 64, 1024, 256
    sizes = torch.rand(rows, 1, 1, device="cuda") * torch.rand(rows, 2 * width // 128, 1, device="cuda") * 8
    x = (torch.randn(rows, 2 * width // 128, 128, device="cuda") * sizes).flatten(1).bfloat16()
    weight = torch.randn(outputs, width, device="cuda").to(torch.float8_e4m3fn)
    scale = rk.silu_and_mul(x).float().abs().max() / 448 if fmt == rk.StaticFP8() else None
    codes, scales = rk.silu_and_mul(x, quantize=fmt, scale=scale)
    shape = {rk.StaticFP8(): (), COLUMNS: (outputs // 128, width // 128)}.get(fmt, (outputs, 1))
    weight_scales = torch.ones(shape, device="cuda").t()
    product = torch._scaled_mm(codes, weight.T, scale if scales is None else scales, weight_scales, out_dtype=x.dtype)
    exact = fmt.dequantize(codes, scales, scale).double() @ weight.double().T
    assert ((product - exact).norm(dim=1) <= 2**-7 * exact.norm(dim=1)).all()
    unquantized = rk.silu_and_mul(x).double() @ weight.double().T
    assert (product - unquantized).norm() <= 2**-4 * unquantized.norm()
