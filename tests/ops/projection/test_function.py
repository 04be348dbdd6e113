"""`rk.project` gives the same results and errors on both of its paths."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import linear

import rope_kernels as rk
from rope_kernels.ops.projection import function
from rope_kernels.ops.projection.spec import ProjectionSpec
from rope_kernels.runtime import dispatch, tracing
from tests.ops.projection.geometries import BRANCHES, SMALL
from tests.support.calls import OWN_TABLE, Layout
from tests.support.compiled import assert_no_copy, random
from tests.support.contract import captured
from tests.support.memory import Snapshot, assert_same_bits, guarded
from tests.support.parameters import over
from tests.support.recording import forget_projections

PLAIN, GATED, PROLOGUE = SMALL.values()
FEW, MANY = 32, 33
both_paths = pytest.mark.parametrize("tokens", [FEW, MANY])


@pytest.fixture(autouse=True)
def _both_paths_on_a_cpu(monkeypatch):
    """There the torch backend of `ProjectionForward` stands for its kernel."""
    forget_projections(monkeypatch)
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(tracing, "_callee", functools.cache(tracing._callee.__wrapped__))


@pytest.fixture(autouse=True)
def _exact_cublas():
    """By default it may round the parts of a split sum to BF16, and so miss even an exact sum."""
    settings = torch.backends.cuda.matmul
    before, settings.allow_bf16_reduced_precision_reduction = settings.allow_bf16_reduced_precision_reduction, False
    yield
    settings.allow_bf16_reduced_precision_reduction = before


def make_call(geometry, tokens, device, **layout):
    """A call that can check itself, and an unprepared `then` for it."""
    op = geometry.construct().prepare(device, backend="torch")
    then = geometry.options.get("then")
    call = geometry.call(tokens, device, Layout(**layout), op)
    if tokens > FEW and not then:  # it must have torch's bits, and for an odd width cuBLAS rounds before the bias too
        call.product = lambda before: linear(before["x"], before["weight"], before.get("bias")).double()
    return call, then and then.construct()


def exact(*shape, device, dtype=torch.bfloat16):
    """Values whose products sum exactly, in any order."""
    return (torch.randint(-3, 4, shape, device=device) / 8).to(dtype)


def activated(then, product):
    out = product.new_empty(*product.shape[:-1], then.options["width"])
    rk.ActivationForward(**then.options).prepare(product.device).execute(product, out=out)
    return out


@over("geometry", BRANCHES)
def test_it_agrees_with_the_oracle(geometry, device):
    for tokens in (1, FEW, MANY, 70):
        call, then = make_call(geometry, tokens, device)
        call.check(lambda call=call, then=then: rk.project(**call.arguments, then=then))


@over("geometry", SMALL | {name: each for name, each in BRANCHES.items() if "q_dtype" in repr(each)})
@pytest.mark.parametrize("tokens", [0, FEW, MANY])
def test_it_allocates_the_result_or_returns_the_given_one(geometry, tokens, device):
    call, then = make_call(geometry, tokens, device)
    name = "q_out" if "q_out" in call.arguments else "out"
    given, others = call.arguments[name], {key: each for key, each in call.arguments.items() if key != name}
    result = rk.project(**others, then=then)
    assert result.shape == given.shape
    for keyword in {"out", name}:
        given.view(torch.uint8).zero_()
        assert rk.project(**others, then=then, **{keyword: given}) is given
        assert_same_bits(given, result)


@over("geometry", SMALL)
def test_few_tokens_are_one_launch_and_more_launch_then_alone(geometry, launches):
    for tokens in (1, FEW, MANY, 2, 100):
        call, then = make_call(geometry, tokens, "cpu")
        with mock.patch.object(function, "_gemm", wraps=function._gemm) as gemm:
            rk.project(**call.arguments, then=then)
        is_fused = [isinstance(launch.variant.spec, ProjectionSpec) for launch in launches]
        assert (gemm.call_count, is_fused) == ((0, [True]) if tokens <= FEW else (1, [False] * bool(then)))
        launches.clear()


@over("geometry", SMALL)
@pytest.mark.parametrize("first", [FEW, MANY])
def test_the_first_call_prepares_both_paths(geometry, first, device):
    (call, then), *later = (make_call(geometry, tokens, device) for tokens in (first, 3, 90))
    rk.project(**call.arguments, then=then)
    with mock.patch.object(rk.Forward, "prepare", side_effect=AssertionError("prepared again")):
        for call, equal_then in later:
            call.check(lambda call=call, then=equal_then: rk.project(**call.arguments, then=then))


def test_it_does_not_keep_then_alive():
    then = rk.ActivationForward("gelu_new", width=8)
    rk.project(exact(2, 8, device="cpu"), exact(8, 8, device="cpu"), then=then)
    then = weakref.ref(then)
    gc.collect()
    assert then() is None


@over(
    "make",
    {
        "fp32": lambda device: [exact(rows, 64, device=device, dtype=torch.float32) for rows in (4, 32)],
        "in_features": lambda device: [exact(rows, 60, device=device) for rows in (4, 32)],
        "no features": lambda device: [exact(rows, 0, device=device) for rows in (4, 32)],
        "misaligned x": lambda device: [
            guarded((4, 64), torch.bfloat16, device, offset=1).copy_(exact(4, 64, device=device)),
            exact(32, 64, device=device),
        ],
        "column-major weight": lambda device: [exact(4, 64, device=device), exact(64, 32, device=device).T],
        "one axis": lambda device: [exact(64, device=device), exact(32, 64, device=device)],
        "a batch": lambda device: [exact(2, 3, 64, device=device), exact(32, 64, device=device)],
        "a permuted batch": lambda device: [
            exact(9, 7, 64, device=device).transpose(0, 1),
            exact(32, 64, device=device),
        ],
    },
)
def test_it_takes_what_linear_takes(make, device):
    x, weight = make(device)
    bias = exact(32, device=device, dtype=x.dtype)
    product = linear(x.double(), weight.double(), bias.double()).to(x.dtype)
    silu = rk.ActivationForward("silu_and_mul", width=16, dtype=x.dtype)
    for then, expected in ((None, product), (silu, activated(silu, product))):
        result = rk.project(x, weight, bias, then=then)
        assert result.shape == expected.shape
        assert_same_bits(result, expected)


@both_paths
def test_then_may_be_a_subclass_with_a_formula_of_its_own(tokens, device):
    @rk.activation
    def capped(m, g, u, *, cap=5.0):
        return m.minimum(g, cap), u

    class Capped(rk.ActivationForward):
        def __init__(self):
            super().__init__(capped, width=16, cap=0.25)

    x, weight = exact(tokens, 64, device=device), exact(32, 64, device=device)
    assert_same_bits(rk.project(x, weight, then=Capped()), activated(Capped(), linear(x, weight)))


@both_paths
def test_autocast_and_inference_tensors_change_nothing(tokens, device):
    x, weight = (exact(rows, 64, device=device, dtype=torch.float16) for rows in (tokens, 32))
    then, expected = rk.ActivationForward("gelu_new", width=32, dtype=torch.float16), linear(x, weight)
    with torch.inference_mode():
        out = torch.empty_like(expected)
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(rk.project(x, weight, out=out), expected)
        assert_same_bits(rk.project(x, weight, then=then), activated(then, expected))


def within(tensor, like):
    return tensor.flatten()[: like.numel()].view(like.shape)


BAD_ARGUMENTS = {
    "a list": (PLAIN, lambda a: {"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
    "a scalar": (PLAIN, lambda a: {"x": a["x"][0, 0]}, ValueError, "x must have at least one axis"),
    "no weight": (PLAIN, lambda a: {"weight": None}, TypeError, "weight must be a torch.Tensor"),
    "a flat weight": (PLAIN, lambda a: {"weight": a["weight"][0]}, ValueError, "and weight two"),
    "transposed": (GATED, lambda a: {"weight": a["weight"].T}, ValueError, r"weight must have shape \[192, 264\]"),
    "a narrow x": (PLAIN, lambda a: {"x": a["x"][:, :8]}, ValueError, "must have shape"),
    "integers": (PLAIN, lambda a: {"x": a["x"].int()}, TypeError, "x must have a floating-point dtype"),
    "two dtypes": (PLAIN, lambda a: {"weight": a["weight"].half()}, TypeError, "weight must have dtype"),
    "not then's dtype": (GATED, lambda a: {key: a[key].half() for key in a}, TypeError, "as then has"),
    "two devices": (GATED, lambda a: {"weight": a["weight"].to("meta")}, ValueError, "weight must be on"),
    "a gradient": (GATED, lambda a: {"weight": a["weight"].clone().requires_grad_()}, ValueError, "requires grad"),
    "a bias to broadcast": (PLAIN, lambda a: {"bias": a["bias"][:1]}, ValueError, "bias must have shape"),
    "a number as bias": (PLAIN, lambda a: {"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
    "a list as out": (PLAIN, lambda a: {"out": []}, TypeError, "out must be a torch.Tensor"),
    "a short out": (PLAIN, lambda a: {"out": a["out"][1:]}, ValueError, "out must have shape"),
    "a short activation": (GATED, lambda a: {"out": a["out"][1:]}, ValueError, "out must have shape"),
    "an FP32 out": (PLAIN, lambda a: {"out": a["out"].float()}, TypeError, "out must have dtype"),
    "other leading axes": (PLAIN, lambda a: {"x": a["x"][None]}, ValueError, "with the leading axes"),
    "out on x": (PLAIN, lambda a: {"out": within(a["x"], a["out"])}, ValueError, "out overlaps x"),
    "out on weight": (GATED, lambda a: {"out": within(a["weight"], a["out"])}, ValueError, "out overlaps weight"),
    "q on weight": (PROLOGUE, lambda a: {"q_out": within(a["weight"], a["q_out"])}, ValueError, "overlaps weight"),
    "q twice": (PROLOGUE, lambda a: {"out": a["q_out"]}, TypeError, "the same argument"),
    "no slots": (PROLOGUE, lambda a: {"slots": None}, TypeError, "slots must be a torch.Tensor"),
    "few positions": (PROLOGUE, lambda a: {"positions": a["positions"][1:]}, ValueError, "positions must have shape"),
    "an input of then": (GATED, lambda a: {"up": a["out"]}, TypeError, "got up, which then does not take"),
    "a stream": (GATED, lambda a: {"stream": 0}, TypeError, "got stream, which then does not take"),
    "slots with no then": (PLAIN, lambda a: {"slots": a["x"]}, TypeError, "got slots, which then does not take"),
    "a name as then": (GATED, lambda a: {"then": "silu_and_mul"}, TypeError, "then must be a FusedRoPEForward"),
    "no cache": (
        PROLOGUE,
        lambda a: {"then": rk.FusedRoPEForward(num_heads=4, num_kv_heads=2, head_dim=128, **OWN_TABLE)},
        ValueError,
        "then must have a cache_dtype",
    ),
}


@over("case", BAD_ARGUMENTS)
@both_paths
def test_bad_input_is_refused_before_any_write(case, tokens, device):
    geometry, spoil, error, message = case
    call, then = make_call(geometry, tokens, device)
    good = call.arguments | {"then": then}
    for _ in ("as the first call", "after a good one"):
        for out in call.outputs:
            out.view(torch.uint8).fill_(1)
        snapshot = Snapshot(*good.values())
        with pytest.raises(error, match=message):
            rk.project(**good | spoil(call.arguments))
        snapshot.assert_unchanged()
        rk.project(**good)


def layer(x, weights, prologue, activation, arguments):
    q = rk.project(x, weights[0], then=prologue, **arguments)
    return q, rk.project(rk.project(x, weights[1], then=activation), weights[2], weights[3])


def layer_arguments(tokens, device):
    cache = torch.zeros(2, 8, 16, 1, 32, dtype=torch.bfloat16, device=device)
    positions = torch.arange(tokens, device=device)
    return {"positions": positions, "slots": positions + 5, "k_cache": cache[0].clone(), "v_cache": cache[1].clone()}


def layer_parts(device):
    prologue = rk.FusedRoPEForward(
        num_heads=2, num_kv_heads=1, head_dim=32, qk_norm=False, cache_dtype=torch.bfloat16, **OWN_TABLE
    )
    weights = [random(*shape, device=device) for shape in ((128, 64), (96, 64), (64, 48), (64,))]
    return weights, prologue, rk.ActivationForward("silu_and_mul", width=48)


def assert_layer_as_eager(results, x, parts, arguments):
    fresh = layer_arguments(len(x), x.device)
    for actual, expected in zip(
        [*results, *arguments.values()], [*layer(x, *parts, fresh), *fresh.values()], strict=True
    ):
        assert actual.shape == expected.shape
        assert_same_bits(actual, expected)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("prepared", [True, False])
def test_one_graph_serves_any_tokens(prepared, device):
    compiled, parts, codes = torch.compile(layer, fullgraph=True, dynamic=True), layer_parts(device), []
    for tokens in (5, FEW, MANY, 100):
        if prepared:  # then equal ops share the graph
            parts = parts[0], *(op.prepare(device) for op in layer_parts(device)[1:])
        x, arguments = random(tokens, 64, device=device), layer_arguments(tokens, device)
        if codes:
            results = compiled(x, *parts, arguments)
        else:
            results, codes = run_and_get_code(compiled, x, *parts, arguments)
        assert_layer_as_eager(results, x, parts, arguments)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_no_copy(codes[0])


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("prepared", [True, False])
def test_a_graph_tells_ops_apart(prepared, device):
    compiled = torch.compile(rk.project, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = exact(32, 64, device=device)
    for name, width in (("silu_and_mul", 16), ("gelu_and_mul", 16), ("gelu_new", 32)):
        then = rk.ActivationForward(name, width=width)
        for batch in (2, 20):
            x = exact(batch, 3, 64, device=device)
            result = compiled(x, weight, then=then.prepare(device) if prepared else then)
            assert result.shape == (batch, 3, width)
            assert_same_bits(result, activated(then, linear(x, weight)))


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_dynamo")
@both_paths
def test_reduce_overhead(tokens):
    compiled, parts = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), layer_parts("cuda")
    arguments = layer_arguments(tokens, "cuda")
    for tensor in arguments.values():
        torch._dynamo.mark_static_address(tensor)
    for op in parts[1:]:
        op.prepare("cuda")
    for _ in range(4):
        x = random(tokens, 64, device="cuda")
        assert_layer_as_eager(compiled(x, *parts, arguments), x, parts, arguments)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@over("geometry", SMALL)
@both_paths
def test_a_cuda_graph_after_a_first_call(geometry, tokens):
    first, then = make_call(geometry, 70, "cuda")
    rk.project(**first.arguments, then=then)
    call, _ = make_call(geometry, tokens, "cuda")
    graph = captured(lambda: rk.project(**call.arguments, then=then))
    call.refresh()
    call.check(graph.replay)


@pytest.mark.usefixtures("fresh_dynamo")
@over("geometry", {name: BRANCHES[name] for name in ("gated-q", "v-out")})
def test_a_traced_call_writes_every_output(geometry, device):
    call, then = make_call(geometry, 5, device)
    call.check(lambda: torch.compile(rk.project, fullgraph=True, backend="aot_eager")(**call.arguments, then=then))
