"""Each op equals its plain form followed by the quantizer, bit for bit, and writes no other byte."""

import pytest
import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.calls import IN_PLACE, OWN_TABLE, Layout
from tests.support.geometries import COLUMNS, FORMATS, MXFP8, QUANTIZED, activation, tail
from tests.support.memory import bits
from tests.support.parameters import over
from tests.support.quantized_calls import QuantizedActivationCall
from tests.support.schedules import forced

GAPS = Layout(gap=16, offset=16, index_dtype=torch.int32)
PER_TOKEN = rk.FP8(None)
GROUPED = {name: fmt for name, fmt in FORMATS.items() if fmt != PER_TOKEN}


def check_every_tiling(geometry, tokens, device, layout=GAPS):
    op = geometry.construct()
    if op.prepare(device).backend == "torch":
        return geometry.call(tokens, device, layout, op).check()
    for tiling in op._spec(op.options["alignment"], False).tilings():
        with forced(tiling):
            op = geometry.construct().prepare(device)
        geometry.call(tokens, device, layout, op).check()
    return None


@over("fmt", FORMATS)
def test_every_format(fmt, device):
    """Five groups of 128 leave spare bytes, and 131 rows spill into a second tile."""
    check_every_tiling(activation("silu_and_mul", 640, quantize=fmt), 131, device)


@over("fmt", {"plain": None, **FORMATS})
def test_every_format_masked(fmt, device):
    geometry = activation("silu_and_mul", 640, quantize=fmt, masked=True)
    check_every_tiling(geometry, 37, device)
    geometry.call(131, device).check()


@pytest.mark.parametrize(("name", "parameters"), oracle.ACTIVATIONS)
def test_every_activation(name, parameters, device):
    check_every_tiling(activation(name, 384, quantize=COLUMNS, **parameters), 9, device)


@over(
    "geometry",
    {
        "fp16": activation("gelu_new", 96, quantize=MXFP8, dtype=torch.float16),
        "fp32": activation("gelu_new", 128, quantize=rk.FP8(), dtype=torch.float32),
        "fp32-nvfp4": activation("gelu_new", 48, quantize=rk.NVFP4(layout="packed"), dtype=torch.float32),
        "fp32-per-token": activation("gelu_new", 1028, quantize=PER_TOKEN, dtype=torch.float32),
        "rounded-gate": activation("silu_and_mul", 128, quantize=rk.FP8(), round_activation=True),
        "no-pdl": activation("gelu_new", 32, quantize=MXFP8, pdl=False, masked=True),
        **{f"static-{width}": activation("gelu_new", width, quantize=rk.StaticFP8()) for width in (6, 3420)},
    },
)
def test_other_options(geometry, device):
    check_every_tiling(geometry, 33, device, Layout())


@over("fmt", {name: FORMATS[name] for name in ("static", "fp8", "mxfp4-rows", "per-token")})
def test_narrow_accesses(fmt, device):
    check_every_tiling(activation("gelu_new", 128, quantize=fmt, alignment=2), 5, device, Layout(gap=1, offset=2))


@pytest.mark.parametrize("width", [1, 7, 24, 256, 264, 3420, 4099, 14336, 33792, 65536])
def test_per_token_widths(width, device):
    """From part of a warp to more than a block's registers hold."""
    check_every_tiling(activation("relu_squared", width, quantize=PER_TOKEN), 7, device, Layout())


@over(
    "geometry",
    {
        "plain-7": activation("silu_and_mul", 7),
        "static-7": activation("swigluoai_and_mul", 7, quantize=rk.StaticFP8()),
        "per-token-24": activation("gelu_new", 24, quantize=rk.FP8(None, power_of_two=True)),
        "per-token-4099": activation("gelu_new", 4099, quantize=PER_TOKEN),
    },
)
def test_masked_odd_widths(geometry, device):
    check_every_tiling(geometry.but(masked=True), 7, device, Layout())


@pytest.mark.parametrize("experts", [1, 32, 33, 256])
def test_many_experts(experts, device, monkeypatch):
    monkeypatch.setattr(QuantizedActivationCall, "experts", experts)
    check_every_tiling(activation("silu_and_mul", 640, quantize=COLUMNS, masked=True), 3, device)


def test_one_scale_serves_every_expert(device):
    call = activation("silu_and_mul", 640, quantize=rk.StaticFP8(), masked=True).call(3, device)
    call.arguments["scale"] = call.arguments["scale"][0]
    call.check()


@over("fmt", {"columns": COLUMNS, "per-token": PER_TOKEN})
@pytest.mark.parametrize("masked", [False, True])
def test_separate_gate_and_up(fmt, masked, device):
    call = activation("silu_and_mul", 640, quantize=fmt, masked=masked).call(5, device)
    gate, up = (half.clone() for half in call.arguments["x"].chunk(2, dim=-1))
    call.check(lambda: call.execute(x=gate, up=up))


def test_a_users_formula(device):
    @rk.activation
    def leaky_gate(m, g, u, *, slope=0.125):
        return m.where(g > 0, g, g * slope), u

    activation(leaky_gate, 128, quantize=MXFP8, slope=0.25).call(9, device).check()
    activation(leaky_gate, 128, quantize=COLUMNS, masked=True).call(9, device).check()


@over("fmt", GROUPED)
def test_tail(fmt, device):
    check_every_tiling(tail(5, 128, quantize=fmt, inverse=True, **OWN_TABLE), 131, device)


@over("fmt", {name: FORMATS[name] for name in ("fp8-columns", "mxfp4-rows")})
def test_a_tail_in_groups_with_the_callers_table(fmt, device):
    geometry = QUANTIZED["tail-groups"].but(quantize=fmt)
    check_every_tiling(geometry, 37, device, Layout(gap=16))


@over("fmt", {name: FORMATS[name] for name in ("static", "fp8", "mxfp8", "mxfp4-rows", "nvfp4-rows")})
def test_round_trip(fmt, device):
    geometry = tail(3, 128, quantize=fmt, round_trip=True)
    check_every_tiling(geometry, 37, device)
    check_every_tiling(geometry, 37, device, IN_PLACE)


@over(
    "geometry",
    {
        "tail-6": tail(3, 32, rotary_dim=6, quantize=MXFP8, fma_order="sin", **OWN_TABLE),
        "whole-head": tail(2, 64, quantize=rk.NVFP4(), dtype=torch.float16),
        "static-22": tail(3, 22, rotary_dim=12, quantize=rk.StaticFP8(), dtype=torch.float32),
        "fp16-round-trip": tail(1, 96, rotary_dim=20, quantize=rk.MXFP4(), round_trip=True, dtype=torch.float16),
    },
)
def test_other_tails(geometry, device):
    check_every_tiling(geometry, 19, device, Layout(flat=True))


@pytest.mark.gpu
@over(
    "geometry",
    {
        "deepseek-v3.2": activation("silu_and_mul", 18432, quantize=FORMATS["fp8-packed"]),
        "glm-5": activation("silu_and_mul", 12288, quantize=MXFP8),
        "minicpm3": activation("silu_and_mul", 6400, quantize=FORMATS["nvfp4-tiled"]),
        "kimi-k3": activation("situ_and_mul", 3072, quantize=rk.FP8(), beta=4.0, linear_beta=25.0),
        "v4-experts": activation("silu_and_mul_with_clamp", 2048, quantize=COLUMNS, masked=True, limit=10.0),
        "v4-output": tail(64, 512, inverse=True, quantize=COLUMNS, **OWN_TABLE),
        "v4-kv": tail(1, 512, quantize=rk.FP8(32, power_of_two=True, floor=1e-4), round_trip=True, **OWN_TABLE),
        "v4-index-query": tail(32, 128, quantize=rk.MXFP4(), round_trip=True, **OWN_TABLE),
    },
)
def test_models(geometry):
    op = geometry.construct().prepare()
    for tokens in (1, 128, 700):
        geometry.call(tokens, "cuda", op=op).check()


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_offsets_past_32_bits(masked):
    """Two rows, or two experts, 2^32 bytes apart in every tensor."""
    memory, shape = torch.empty(2**32 + 2**14, dtype=torch.uint8, device="cuda"), (2, *[1] * masked)

    def far_apart(start, width, dtype):
        strides = (2**32 // dtype.itemsize, *[width] * masked, 1)
        return memory.view(dtype).as_strided((*shape, width), strides, start // dtype.itemsize)

    x = far_apart(0, 512, torch.bfloat16).copy_(torch.randn(*shape, 512))
    outputs = far_apart(2048, 256, torch.float8_e4m3fn), far_apart(4096, 2, torch.float32)
    counts = torch.ones(2, dtype=torch.int32, device="cuda") if masked else None
    rk.silu_and_mul(x, quantize=rk.FP8(), out=outputs[0], scales_out=outputs[1], counts=counts)
    for actual, expected in zip(outputs, rk.FP8().quantize(rk.silu_and_mul(x.contiguous())), strict=True):
        assert torch.equal(bits(actual), bits(expected))
