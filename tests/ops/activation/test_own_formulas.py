"""`@rk.activation`."""

import gc
import math
import pickle

import cloudpickle
import pytest
import torch
from torch.nn.functional import silu

import rope_kernels as rk
from tests.support.memory import assert_same_bits, assert_within_ulps
from tests.support.parameters import every_dtype, over
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("error:rope_kernels")


@rk.activation
def capped(m, g, u, *, cap=5.0):
    """A docstring."""
    return m.minimum(g * m.sigmoid(g), cap), u


def scaled(factor):
    @rk.activation
    def same_name(m, x):
        return x * factor

    return same_name


# Each primitive and operator, beside its value in float64.
PRIMITIVES = {
    "arithmetic": (
        lambda m, g, u: (2 - g) / (3 + m.abs(u)) + 1 / (1 + g * g),
        lambda g, u: (2 - g) / (3 + u.abs()) + 1 / (1 + g * g),
    ),
    "exp": (lambda m, g, u: m.exp(-g) + m.exp2(u), lambda g, u: (-g).exp() + u.exp2()),
    "log-sqrt": (lambda m, g, u: m.log(2 + m.sqrt(m.abs(g))), lambda g, u: (2 + g.abs().sqrt()).log()),
    "reciprocal": (lambda m, g, u: m.reciprocal(m.fma(g, g, 1)), lambda g, u: 1 / (g * g + 1)),
    "tanh-cdf": (lambda m, g, u: (m.tanh(g), m.normal_cdf(u)), lambda g, u: g.tanh() * torch.special.ndtr(u)),
    "sigmoid": (lambda m, g, u: m.sigmoid(g, 2) * m.sigmoid(1.0), lambda g, u: (2 * g).sigmoid() / (1 + 1 / math.e)),
    "choices": (
        lambda m, g, u: m.where(g <= u, m.clamp(g, -1, 0.5), m.where(u >= 0, m.maximum(1, u), m.where(g < 1, 7, g))),
        lambda g, u: torch.where(
            g <= u, g.clamp(-1, 0.5), torch.where(u >= 0, u.clamp(min=1), torch.where(g < 1, 7, g))
        ),
    ),
}


@every_dtype
def test_it_is_an_op_and_a_function(dtype, device):
    x = (4 * torch.randn(300, 512, device=device)).to(dtype)
    g, u = x.double().chunk(2, dim=1)
    out = torch.empty_like(x[:, :256])
    rk.ActivationForward(capped, width=256, dtype=dtype, cap=3).prepare(device).execute(x, out=out)
    assert_within_ulps(out, silu(g).clamp(max=3) * u, 32 if dtype is torch.float32 else 1, 1e-6)
    assert_same_bits(capped(x, cap=3), out)
    assert_same_bits(capped(*x.chunk(2, dim=1), cap=3), out)
    assert_within_ulps(capped(x), silu(g).clamp(max=5) * u, 32 if dtype is torch.float32 else 1, 1e-6)
    assert (capped.__name__, capped.__doc__) == ("capped", "A docstring.")


@over("case", PRIMITIVES)
def test_primitives(case, device):
    formula, exact = case
    function, x = rk.activation(formula), torch.randn(64, 512, device=device)
    assert rk.ActivationForward(function, width=4).compile("sm_100a")
    for values, ulps in ((x, 32), (x.bfloat16(), 1)):
        assert_within_ulps(function(values), exact(*values.double().chunk(2, dim=1)), ulps, 1e-6)


def test_alternating_inputs(device):
    x = torch.randn(4, 64, device=device)
    assert_same_bits(rk.activation(alternating=True)(lambda m, g, u: g - u)(x), x[:, ::2] - x[:, 1::2])


def test_two_formulas_with_one_name_share_nothing(device):
    x, functions = torch.randn(4, 8, device=device), {factor: scaled(factor) for factor in (2.0, 3.0)}
    compiled = torch.compile(lambda function, x: function(x), fullgraph=True, backend="aot_eager")
    for factor, function in functions.items():
        assert_same_bits(function(x), x * factor)
        assert_same_bits(compiled(function, x), x * factor)
    first, second = (rk.ActivationForward(function, width=4).compile("sm_90a") for function in functions.values())
    assert first[0].cubin != second[0].cubin


def test_a_constant_is_not_taken_for_a_value(launches):
    """u is value number 1, and 1 == 1.0."""
    for formula in (lambda m, g, u: g + u, lambda m, g, u: g + 1.0):
        rk.activation(formula)(torch.ones(2, 8))
    assert launches[0].variant != launches[1].variant


def test_it_may_have_a_built_in_name():
    def silu_and_mul(m, g, u):
        return g, u

    x = torch.tensor([2.0, 3.0])
    assert rk.activation(silu_and_mul)(x).item() == 6
    assert rk.silu_and_mul(x).item() == pytest.approx(5.2847824)


def test_parameters_under_torch_compile():
    compiled, x = (
        torch.compile(lambda x, cap: capped(x, cap=cap), fullgraph=True, backend="aot_eager"),
        torch.randn(4, 8),
    )
    for cap in (0.1, 0.2, 0.3):
        assert_same_bits(compiled(x, cap), capped(x, cap=cap))


def test_its_op_copies_without_the_users_code():
    op, x = rk.ActivationForward(scaled(4.0), width=8, dtype=torch.float32), torch.randn(2, 8)
    for copy in (pickle.loads(pickle.dumps(op)), type(op)(**op.options)):
        out = torch.empty_like(x)
        copy.prepare("cpu").execute(x, out=out)
        assert_same_bits(out, 4 * x)


@pytest.mark.usefixtures("fresh_dynamo")
def test_an_integer_parameter_can_count(device):
    @rk.activation
    def doubled(m, x, *, n=3, shift=None, factor=1.0):
        assert isinstance(factor, float)
        for _ in range(n):
            x = x + x
        return x * factor if shift is None else x * (1 << shift)

    x = torch.randn(2, 8, device=device)
    assert_same_bits(doubled(x), 8 * x)
    assert_same_bits(doubled(x, n=1, factor=2), 4 * x)
    assert_same_bits(doubled(x, shift=2), 32 * x)
    compiled = torch.compile(lambda x, n: doubled(x, n=n), fullgraph=True, backend="aot_eager")
    for n in (1, 2, 4):
        assert_same_bits(compiled(x, n), 2**n * x)
    assert rk.ActivationForward(doubled, width=8, n=2).compile("sm_90a")


def test_an_integer_default_admits_a_fraction():
    assert rk.activation(lambda m, x, *, factor=2: x * factor)(torch.ones(1), factor=0.5).item() == 0.5


@pytest.mark.filterwarnings("error:(?s).*Float32")
def test_a_bound_past_fp32s_range_is_infinite(device):
    x = torch.tensor([-math.inf, -3e38, 1, 3e38, math.inf], device=device)
    for formula, expected in [
        (lambda m, x: m.clamp(x, -1e39, 1e39), x),
        (lambda m, x: m.where(x < 1e300, x, -1e39), torch.where(x == math.inf, -x, x)),
        (lambda m, x: m.minimum(x, 3.4028235e38), x.clamp(max=torch.finfo(x.dtype).max)),
    ]:
        function = rk.activation(formula)
        assert_same_bits(function(x), expected)
        assert rk.ActivationForward(function, width=4).compile("sm_90a")


RECEIVER = """
import pickle, sys, torch
function, x = pickle.loads(bytes.fromhex(sys.argv[1])), torch.ones(1, device=sys.argv[2])
print(function(x).item(), torch.compile(lambda x: function(x), fullgraph=True, backend="eager")(x).item())
"""


def test_cloudpickle_takes_it_to_another_process(device):
    assert run_python("-c", RECEIVER, cloudpickle.dumps(scaled(4.0)).hex(), device).split() == ["4.0", "4.0"]


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_function_and_its_copy_outlive_each_other(survivor):
    function = scaled(4.0)
    function = [function, pickle.loads(cloudpickle.dumps(function))][survivor]
    gc.collect()
    assert function(torch.ones(1)).item() == 4


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        (lambda m: 1, {}, TypeError, r"must take \(m, g, u\) or \(m, x\)"),
        (lambda m, g, u, cap=1.0: g, {}, TypeError, "keywords alone"),
        (lambda m, x, *, width=1: x, {}, TypeError, "named width"),
        (lambda m, x: x if x > 0 else 0, {}, TypeError, "m.where"),
        (lambda m, x: max(x, 0), {}, TypeError, "m.maximum"),
        (lambda m, x: m.where(x == 0, 1, 2), {}, TypeError, "compares values with"),
        (lambda m, x: x * (x > 0), {}, TypeError, "m.where alone"),
        (lambda m, x: m.where(x, 1, 2), {}, TypeError, "takes a comparison"),
        (lambda m, x: x + math.inf, {}, ValueError, "must be finite"),
        (lambda m, x: x * 1e39, {}, ValueError, r"within FP32's range, got 1e\+39"),
        (lambda m, x: m.fma(x, 2, -(10**39)), {}, ValueError, "within FP32's range"),
        (lambda m, x: m.sigmoid(x, 3e38), {}, ValueError, "slope must be from"),
        (lambda m, x: (x, x), {}, TypeError, "must return a value"),
        (lambda m, x: None, {}, TypeError, "must return a value"),
        (lambda m, x, *, cap: x, {}, TypeError, "needs the parameter cap"),
        (lambda m, x: x, {"cap": 1.0}, TypeError, "takes no parameters, got cap"),
        (lambda m, g, u: g * u, {"round_activation": True}, ValueError, "apart"),
    ],
)
def test_bad_formula(formula, options, error, message):
    with pytest.raises(error, match=message):
        rk.ActivationForward(rk.activation(formula), width=8, **options)
