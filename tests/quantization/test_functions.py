"""The one-call functions with a format or counts, eager and under torch.compile."""

import pickle
from contextlib import nullcontext

import pytest
import torch

import rope_kernels as rk
from rope_kernels.runtime import dispatch
from tests.support import oracle
from tests.support.compiled import assert_as_eager, assert_no_copy, both_sizes, random
from tests.support.geometries import COLUMNS, FORMATS, MXFP8, activation, tail
from tests.support.memory import assert_same_bits
from tests.support.parameters import over

pytestmark = [
    pytest.mark.filterwarnings("error:rope_kernels"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),
]


def assert_same(outputs, expected):
    for actual, wanted in zip(outputs, expected, strict=True):
        if wanted is None:
            assert actual is None
        else:
            assert actual.stride() == wanted.stride()
            assert_same_bits(actual, wanted)


def scale_for(fmt, device):
    return torch.full((1,), 0.03, device=device) if isinstance(fmt, (rk.StaticFP8, rk.NVFP4)) else None


@over("fmt", FORMATS)
def test_a_gate_allocates_its_outputs(fmt, device):
    """The token counts come round again, and so meet the plans of earlier calls."""
    for tokens in (3, 128, 130, 1, 0, 128, 256, 3):
        x, scale = random(tokens, 1280, device=device), scale_for(fmt, device)
        assert_same(rk.silu_and_mul(x, quantize=fmt, scale=scale), fmt.quantize(rk.silu_and_mul(x), scale))


@pytest.mark.parametrize("name", [*oracle.GATED, *oracle.PLAIN])
def test_every_activation(name, device):
    call = activation(name, 384, quantize=COLUMNS, **(parameters := dict(oracle.ACTIVATIONS)[name])).call(5, device)
    call.check(lambda: getattr(rk, name)(**call.arguments, quantize=COLUMNS, **parameters))


@over("fmt", {"plain": None, "columns": COLUMNS, "nvfp4": FORMATS["nvfp4-tiled"]})
def test_counts(fmt, device):
    for rows in (5, 9, 130):
        call = activation("silu_and_mul", 640, quantize=fmt, masked=True).call(rows, device)
        call.check(lambda call=call: rk.silu_and_mul(**call.arguments, quantize=fmt))
    result = rk.silu_and_mul(call.arguments["x"], counts=call.arguments["counts"])
    assert_same_bits(result[-1, :65], rk.silu_and_mul(call.arguments["x"][-1, :65]))


@over("fmt", {name: FORMATS[name] for name in ("static", "fp8-columns", "nvfp4-tiled")})
@pytest.mark.parametrize("shape", [(5, 128), (5, 5, 128)])
def test_tail_rope(fmt, shape, device):
    x, (cos, sin), scale = random(*shape, device=device), torch.rand(2, 5, 32, device=device), scale_for(fmt, device)
    codes, scales = fmt.quantize(rk.tail_rope(x, cos, sin).flatten(1), scale)
    by_head, flat = codes.view(*shape[:-1], -1), fmt.allocate(x.flatten(1).shape, device)[0]
    assert_same(rk.tail_rope(x, cos, sin, quantize=fmt, scale=scale), (by_head, scales))
    assert_same(rk.tail_rope(x, cos, sin, quantize=fmt, scale=scale, out=flat), (codes, scales))
    assert rk.tail_rope(x, cos, sin, quantize=fmt, scale=scale, round_trip=True, out=x) is x
    assert_same([x], [fmt.dequantize(by_head, scales, scale).bfloat16()])


def test_no_format_is_the_plain_call():
    for x in (torch.randn(4, 64), torch.empty(4, 0)):
        assert torch.equal(rk.silu_and_mul(x, quantize=None), rk.silu_and_mul(x))


def test_a_formula_keeps_a_scale_of_its_own(device):
    @rk.activation
    def stretched(m, x, *, scale=1.0):
        return x * scale

    x = random(3, 32, device=device)
    assert_same(stretched(x, scale=4.0, quantize=MXFP8), MXFP8.quantize(x * 4))


def test_what_the_kernels_do_not_serve_runs_in_torch(device, monkeypatch):
    for x in (random(128, 6, device=device).T, random(6, 128, device=device).double()):
        monkeypatch.setattr(dispatch, "_warned", set())
        with pytest.warns(match="falls back to plain PyTorch") if device == "cuda" else nullcontext():
            outputs = rk.relu_squared(x, quantize=COLUMNS)
        assert_same(outputs, COLUMNS.quantize(x.relu().square().contiguous()))


@over(
    "geometry", {"gate": activation("gelu_new", 32, quantize=MXFP8, masked=True), "tail": tail(1, 64, quantize=MXFP8)}
)
def test_an_op_keeps_its_format(geometry):
    op = geometry.construct()
    for copy in (pickle.loads(pickle.dumps(op)), type(op)(**op.options)):
        assert copy.options["quantize"] == MXFP8
        geometry.call(3, "cpu", op=copy.prepare("cpu")).check()


@rk.activation
def shifted(m, x, *, by=1.0):
    return x + by


def quantizing_layer(x, counts, angles, scale):
    """Outputs that the functions allocate, in every layout, with a format made inside the graph too."""
    y = x * 2
    return (
        *rk.silu_and_mul(y, quantize=rk.FP8(64, floor=1e-4)),
        *rk.silu_and_mul(y, quantize=COLUMNS),
        *rk.gelu_new(y[:, 128:], quantize=FORMATS["fp8-packed"]),
        *rk.tail_rope(y.unflatten(1, (4, 128)), angles, angles, quantize=FORMATS["nvfp4-tiled"], scale=scale),
        *shifted(y, by=2.0, quantize=rk.FP8(None)),
        rk.situ_and_mul(y, quantize=rk.StaticFP8(), scale=scale, beta=4.0)[0],
        rk.silu_and_mul(y.unflatten(0, (2, -1)), quantize=COLUMNS, counts=counts)[1],
        rk.tail_rope(y, angles, angles, quantize=rk.MXFP4(), round_trip=True),
    )


@both_sizes
def test_compiled_equals_eager_with_no_copy(dynamic, fresh_dynamo, functionalization, device):
    def make(tokens):
        counts, angles = torch.tensor([1, 2], device=device), torch.rand(tokens, 32, device=device)
        return (random(tokens, 512, device=device), counts, angles, scale_for(rk.NVFP4(), device)), []

    code = assert_as_eager(quantizing_layer, make, dynamic)
    assert code.count("torch.ops.rope_kernels.write.default(") == 8
    assert_no_copy(code)


def test_a_format_that_changes_is_not_frozen(fresh_dynamo):
    compiled, x = torch.compile(rk.gelu_new, fullgraph=True, backend="aot_eager"), torch.randn(4, 128)
    for fmt in (rk.FP8(), rk.FP8(floor=100), rk.FP8(floor=200), rk.FP8(64), rk.FP8(32), rk.MXFP4()):
        assert_same(compiled(x, quantize=fmt), rk.gelu_new(x, quantize=fmt))
