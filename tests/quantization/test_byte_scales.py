"""With `power_of_two`, a uint8 `scales_out` gets UE8M0 bytes in the layouts that otherwise hold FP32."""

import re

import pytest
import torch

import rope_kernels as rk
from tests.support import quantized_oracle as oracle
from tests.support.compiled import assert_as_eager
from tests.support.geometries import activation, tail
from tests.support.memory import Snapshot, assert_same_bits, guarded
from tests.support.parameters import over
from tests.support.quantized_calls import varied_groups

ROWS, COLUMNS = rk.FP8(32, power_of_two=True), rk.FP8(64, power_of_two=True, layout="columns")
PER_TOKEN = rk.FP8(None, power_of_two=True)
OPS = {"activation": activation("gelu_new", 128, quantize=ROWS), "tail": tail(1, 128, quantize=ROWS)}


def byte_scales(fmt, rows, width, device, *experts):
    """With gaps, which must stay as they are."""
    groups = width // oracle.group_of(fmt, width)
    strides = (groups + 12, 1) if fmt.layout == "rows" else (1, rows + 2)
    between = [(groups + 12) * (rows + 2)] * len(experts)
    return guarded((*experts, rows, groups), torch.uint8, device, (*between, *strides))


def assert_bytes(fmt, codes, scales, y):
    expected = oracle.quantize(fmt, y)
    oracle.assert_codes(fmt, codes, expected)
    assert torch.equal(scales.float(), (expected.scales.double().log2().round() + 127).clamp(max=255).float())
    assert_same_bits(fmt.dequantize(codes, scales), expected.values)


@over("fmt", {"rows": ROWS, "columns": COLUMNS, "per-token": PER_TOKEN})
@pytest.mark.parametrize("tokens", [3, 1031])
def test_an_activation(fmt, tokens, device):
    x = torch.empty(tokens, 2 * 2176, dtype=torch.bfloat16, device=device)
    varied_groups(x)
    op, y = activation("silu_and_mul", 2176, quantize=fmt).construct().prepare(device), rk.silu_and_mul(x)
    for run in (op.execute, lambda *inputs, **outputs: rk.silu_and_mul(*inputs, quantize=fmt, **outputs)):
        for inputs in ([x], x.chunk(2, dim=1)):
            (codes, floats), scales = fmt.allocate(y.shape, device), byte_scales(fmt, *y.shape, device)
            snapshot = Snapshot(scales)
            run(*inputs, out=codes, scales_out=scales)
            assert_bytes(fmt, codes, scales, y)
            snapshot.assert_unchanged(but=[scales])
            run(*inputs, out=codes, scales_out=floats)
            oracle.assert_quantized(fmt, codes, floats, y)


@over("fmt", {"rows": ROWS, "columns": COLUMNS})
def test_masked(fmt, device):
    x, scales = torch.randn(2, 5, 192, device=device).bfloat16(), byte_scales(fmt, 5, 192, device, 2)
    snapshot = Snapshot(scales)
    codes, _ = rk.relu_squared(x, quantize=fmt, scales_out=scales, counts=torch.tensor([0, 3], device=device))
    assert_bytes(fmt, codes[1, :3], scales[1, :3], rk.relu_squared(x[1, :3]))
    snapshot.assert_unchanged(but=[scales[1, :3]])


@over("fmt", {"rows": ROWS, "columns": COLUMNS})
def test_the_tail(fmt, device):
    x, angles = torch.randn(5, 3, 128, device=device).bfloat16(), torch.rand(2, 5, 32, device=device)
    scales = byte_scales(fmt, 5, 384, device)
    codes, _ = rk.tail_rope(x, *angles, quantize=fmt, scales_out=scales)
    assert_bytes(fmt, codes, scales, rk.tail_rope(x, *angles).flatten(1))


@over("geometry", OPS)
def test_each_dtype_launches_its_own_kernel(geometry, launches):
    call = geometry.call(4, "cpu")
    for dtype in [torch.float32, torch.uint8] * 2:
        call.execute(scales_out=torch.empty(4, 4, dtype=dtype))
    assert [launch.variant.spec.quantizer.has_byte_scales for launch in launches] == [False, True] * 2


@over("geometry", OPS | {"columns": activation("gelu_new", 128, quantize=COLUMNS)})
def test_the_kernels_for_bytes_store_single_bytes(geometry):
    artifacts = geometry.construct().compile("sm_90a")
    assert [bool(re.search(r"st\.global\.[bu]8", each.ptx)) for each in artifacts] == [False, False, True, True]


@pytest.mark.usefixtures("fresh_dynamo")
def test_under_torch_compile(device):
    def make(tokens):
        scales = torch.zeros(tokens, 4, dtype=torch.uint8, device=device)
        return (torch.randn(tokens, 128, device=device), scales), [scales]

    assert_as_eager(lambda x, scales: rk.gelu_new(x, quantize=ROWS, scales_out=scales), make, dynamic=False)


def test_other_scales_do_not_fit_in_a_byte(device):
    x, scales = torch.ones(2, 128, dtype=torch.bfloat16, device=device), byte_scales(ROWS, 2, 128, device)
    fmt, codes = rk.FP8(32), ROWS.allocate(x.shape, device)[0]
    op = activation("gelu_new", 128, quantize=fmt).construct().prepare(device)
    with pytest.raises(TypeError, match=r"scales_out must have dtype torch\.float32"):
        op.execute(x, out=codes, scales_out=scales)
    with pytest.raises(TypeError, match=r"scales_out must have dtype torch\.float32"):
        rk.gelu_new(x, quantize=fmt, scales_out=scales)
