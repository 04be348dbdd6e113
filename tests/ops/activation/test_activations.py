"""The activations' accuracy, special values and layouts."""

import enum
import math

import pytest
import torch

import rope_kernels as rk
from benchmark import peers
from tests.support import oracle
from tests.support.calls import IN_PLACE, Layout
from tests.support.geometries import activation
from tests.support.memory import assert_same_bits, assert_within_ulps, bits
from tests.support.parameters import every_dtype, half_dtypes

every_activation = pytest.mark.parametrize(("name", "parameters"), oracle.ACTIVATIONS, ids=str)


# As docs/numerics.md has them. The oracle alone judges any other.
ZERO_AT_MINUS_INFINITY = ["fatrelu_and_mul", "situ_and_mul", "relu_squared"]
NAN_AT_MINUS_INFINITY = [
    "silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul_with_clamp",
    "swigluoai_and_mul", "swiglustep_and_mul", "gelu", "gelu_new", "gelu_fast", "gelu_quick",
]  # fmt: skip


def all_patterns(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)


def pack(name, gates, others):
    if name in oracle.PLAIN:
        return gates.contiguous()
    if name == "swigluoai_and_mul":
        return torch.stack([gates, others], dim=-1).flatten(-2)
    return torch.cat([others, gates] if name == "mul_and_silu" else [gates, others], dim=-1)


def run(name, x, backend=None, **options):
    width = x.shape[-1] // (2 if name in oracle.GATED else 1)
    out = x.new_full((*x.shape[:-1], width), math.nan)
    rk.ActivationForward(name, width=width, dtype=x.dtype, **options).prepare(x.device, backend=backend).execute(
        x, out=out
    )
    return out


def every_gate(name, dtype, device):
    """Each 16-bit pattern as the gate, against several normal values, and which outputs have a finite gate."""
    gates = all_patterns(dtype).expand(64 if device == "cuda" else 4, -1)
    return pack(name, gates, torch.randn(gates.shape).to(dtype)).to(device), gates.isfinite().to(device)


@every_activation
@half_dtypes
def test_every_gate_pattern_is_within_one_ulp(name, parameters, dtype, device):
    x, finite = every_gate(name, dtype, device)
    out = run(name, x, **parameters)
    assert not out[finite].isnan().any()
    assert_within_ulps(out[finite], oracle.activate(name, x, **parameters)[finite], floor=1e-6)


@every_activation
def test_fp32_accuracy(name, parameters, device):
    x = torch.randn(64, 4096, device=device) * torch.logspace(-3, 2, 64, device=device)[:, None]
    assert_within_ulps(run(name, x, **parameters), oracle.activate(name, x, **parameters), ulps=32, floor=1e-6)


@pytest.mark.gpu
@every_activation
@every_dtype
def test_backends_agree_on_nan_and_infinity(name, parameters, dtype):
    patterns = all_patterns(torch.bfloat16 if dtype is torch.float32 else dtype).to(dtype)
    others = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0], dtype=dtype)[:, None]
    x = pack(name, *torch.broadcast_tensors(patterns, others))
    kernel, reference = run(name, x.cuda(), **parameters).cpu(), run(name, x, **parameters)
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(special(kernel), special(reference)), special.__name__


@every_activation
def test_nan_and_infinite_gates(name, parameters, device):
    gates = torch.tensor([math.nan, math.inf, -math.inf], dtype=torch.bfloat16, device=device)
    x = pack(name, gates, torch.ones_like(gates))
    out = run(name, x, **parameters)
    assert_within_ulps(out, oracle.activate(name, x, **parameters))
    if name in ZERO_AT_MINUS_INFINITY + NAN_AT_MINUS_INFINITY:
        assert out[0].isnan() == (name != "fatrelu_and_mul")
        assert out[2] == 0 if name in ZERO_AT_MINUS_INFINITY else out[2].isnan()


@pytest.mark.parametrize(
    ("name", "x", "parameters", "expected"),
    [
        ("silu_and_mul", [-12.0, 1.0], {}, -7.37301e-5),
        ("silu_and_mul_with_clamp", [-20.0, -20.0], {"limit": 10}, 4.12231e-7),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
def test_far_negative_gates(name, x, parameters, expected, dtype, tolerance, device):
    out = run(name, torch.tensor(x, dtype=dtype, device=device), **parameters)
    assert out.item() == pytest.approx(expected, rel=tolerance, abs=0)


@pytest.mark.parametrize("name", ["silu_and_mul", "swigluoai_and_mul", "gelu_quick"])
@pytest.mark.parametrize("width", [1, 7, 3420, 28672, 33792])
@every_dtype
def test_widths(name, width, dtype, device):
    for tokens in (0, 1, 5, 1000 if device == "cuda" else 9):
        for layout in (IN_PLACE, Layout(gap=64, offset=64)):
            activation(name, width, dtype=dtype).call(tokens, device, layout).check()


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3), (2, 0, 3)])
def test_leading_shapes(leading, device):
    x = torch.randn(*leading, 512, dtype=torch.bfloat16, device=device)[..., 64:320]
    assert_within_ulps(run("silu_and_mul", x), oracle.activate("silu_and_mul", x), floor=1e-6)


@pytest.mark.parametrize("name", oracle.GATED)
@half_dtypes
def test_round_activation_rounds_the_gate(name, dtype, device):
    parameters = {"round_activation": True} | ({"limit": 7.0} if "clamp" in name else {})
    g, u = torch.randn(2, 64, 256, device=device).to(dtype)
    # The op's own activated gate, from a multiplier of 1.
    gate = run(name, pack(name, g, torch.full_like(u, 0.0 if name == "swigluoai_and_mul" else 1.0)), **parameters)
    multiplier = u.float() + 1 if name == "swigluoai_and_mul" else u.float()
    twice = run(name, pack(name, g, u), **parameters)
    assert_same_bits(twice, (gate.float() * multiplier).to(dtype))


def test_vllm_spelling_of_no_linear_beta(device):
    x = torch.randn(4, 64, device=device)
    for none in (-1.0, 0, 0.0):
        assert_same_bits(run("situ_and_mul", x, linear_beta=none), run("situ_and_mul", x))
        assert_same_bits(rk.situ_and_mul(x, linear_beta=none), run("situ_and_mul", x))


@pytest.mark.parametrize("name", oracle.GATED)
@pytest.mark.parametrize(("width", "dtype"), [(1024, torch.bfloat16), (7, torch.float32)])
def test_separate_gate_and_up_have_the_bits_of_packed_ones(name, width, dtype, device):
    parameters = dict(oracle.ACTIVATIONS)[name]
    for tokens in (1, 3000 if device == "cuda" else 5):
        g, u = (torch.randn(tokens, rows * width, device=device).to(dtype)[:, :width] for rows in (2, 3))
        expected = run(name, pack(name, *((u, g) if name == "mul_and_silu" else (g, u))), **parameters)
        assert_same_bits(getattr(rk, name)(g, u, **parameters), expected)
        op = rk.ActivationForward(name, width=width, dtype=dtype, **parameters).prepare(device)
        for replaced in (0, 1):
            inputs = g.clone(), u.clone()
            op.execute(*inputs, out=inputs[replaced])
            assert_same_bits(inputs[replaced], expected)


def test_a_name_may_be_a_string_enum():
    name = enum.Enum("Name", {"SILU": "silu_and_mul"}, type=str).SILU
    assert rk.ActivationForward(name, width=4).options["name"] == "silu_and_mul"


def test_a_plain_activation_refuses_up(device):
    x = torch.ones(2, 8, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match="up must be None when the activation is not gated"):
        rk.ActivationForward("gelu_new", width=8).prepare(device).execute(x, x, out=x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name in ("silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul")),
        ("fatrelu_and_mul", {"threshold": 0.25}),
        ("silu_and_mul_with_clamp", {"limit": 7.0, "alpha": 1.702, "beta": 1.0}),
    ],
    ids=str,
)
@half_dtypes
def test_round_activation_agrees_with_vllm(name, parameters, dtype, record_property):
    pytest.importorskip("vllm._C_stable_libtorch")
    x, finite = every_gate(name, dtype, "cuda")
    ours = run(name, x, round_activation=True, **parameters)
    theirs = torch.empty_like(ours)
    getattr(peers.vllm_ops(), name)(theirs, x, *parameters.values())
    record_property("equal_bits", (bits(ours) == bits(theirs))[finite].double().mean().item())
    assert_within_ulps(ours[finite], theirs[finite], ulps=2, floor=1e-6)
