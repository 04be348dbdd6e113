"""A launch bypasses torch's dispatcher, but no tracer that watches the dispatcher may lose it."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import rope_kernels as rk
from rope_kernels.runtime import forward, tracing
from tests.support.compiled import random
from tests.support.memory import assert_same_bits
from tests.support.parameters import over

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit"),
]

TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre-dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "symbolic": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
}


def by_function(device):
    return lambda x: rk.silu_and_mul(x)


def by_op(device):
    op = rk.RoPEForward(num_heads=1, num_kv_heads=0, head_dim=32, frequencies=rk.Frequencies(), max_positions=8)
    op.prepare(device)

    def rotate(x):
        y = x * 2
        op.execute(y[:, 32:], positions=torch.arange(4, device=device), q_out=y[:, 32:])
        return y

    return rotate


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@over("trace", TRACERS)
@pytest.mark.parametrize("make", [by_function, by_op])
def test_a_traced_graph_launches(make, trace, launches):
    function, x = make("cpu"), random(4, 64, device="cpu")
    function(x)  # so that it has a plan
    traced = trace(function, x)
    function(x)
    launches.clear()
    traced(x)
    assert len(launches) == 1


@over("trace", TRACERS)
@pytest.mark.parametrize("make", [by_function, by_op])
def test_a_traced_graph_follows_its_input(make, trace, device):
    function, (first, second) = make(device), random(2, 4, 64, device=device)
    function(first)
    assert_same_bits(trace(function, first)(second), function(second))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.parametrize("make", [by_function, by_op])
def test_jit_trace_is_refused(make, launches):
    function, x = make("cpu"), random(4, 64, device="cpu")
    function(x)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(function, x)


def test_any_dispatch_mode_sees_a_call_on_any_stream(device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    op, x, seen = rk.ActivationForward("relu_squared", width=64).prepare(device), random(4, 64, device=device), []
    stream, out = torch.cuda.current_stream() if device == "cuda" else None, torch.empty_like(x)
    op.execute(x, out=torch.empty_like(x), stream=stream)
    with Watcher():
        op.execute(x, out=out, stream=stream)
    assert seen == ["rope_kernels"]
    assert_same_bits(out, x.relu().square())


@over("start", {"export": lambda f, x: torch.export.export(Module(f), (x,)), "compile": None})
def test_an_eager_call_runs_while_another_thread_traces(start, launches):
    op, x = rk.ActivationForward("gelu_new", width=64).prepare("cpu"), random(4, 64, device="cpu")

    def eager():
        assert not tracing.is_compiling()
        with pytest.raises(ValueError, match="stream must be None for an op on cpu"):
            op.execute(x, out=x, stream=7)
        with pytest.raises(TypeError, match=r"up must be a torch\.Tensor, got int"):
            rk.silu_and_mul(x, 3)
        op.execute(x, out=x)

    def meanwhile(result, *_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(eager).result()
        return result

    if start:
        start(meanwhile, x)
    else:
        torch.compile(lambda x: x + 1, backend=meanwhile)(x)
    assert len(launches) == 1


@pytest.mark.gpu
def test_an_eager_call_takes_its_stream_while_another_thread_exports():
    op, x = rk.ActivationForward("relu_squared", width=64).prepare(), random(4, 64, device="cuda")
    out, stream = torch.empty_like(x), torch.cuda.current_stream()

    def meanwhile(result):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(op.execute, x, out=out, stream=stream).result()
        return result

    torch.export.export(Module(meanwhile), (x,))
    assert_same_bits(out, x.relu().square())


@pytest.mark.parametrize("make", [by_function, by_op])
@pytest.mark.parametrize("backend", ["torch", "cute"])
def test_a_tangent_is_refused_and_not_dropped(backend, make, request):
    if backend == "cute":
        request.getfixturevalue("launches")
    function, x = make("cpu"), random(4, 64, device="cpu")
    function(x)
    with forward_ad.dual_level():
        function(x)
        with pytest.raises(ValueError, match="has a tangent"):
            function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("layout", ["columns", "packed"])
@pytest.mark.parametrize(("experts", "width"), [((), 512), ((), 1024), ((3,), 1024)])
def test_scales_export_for_any_number_of_tokens(experts, width, layout, device):
    def quantize(x):
        counts = {"counts": torch.full(experts, x.shape[-2], device=device)} if experts else {}
        codes, scales = rk.relu_squared(x, quantize=rk.FP8(128, power_of_two=True, layout=layout), **counts)
        return codes.view(torch.uint8), scales

    sizes = [{len(experts): torch.export.Dim("tokens", min=2, max=1024)}]
    program = torch.export.export(Module(quantize), (random(*experts, 6, width, device=device),), dynamic_shapes=sizes)
    for graph in (program.module(), program.run_decompositions().module()):
        for tokens in (3, 8, 13):
            x = random(*experts, tokens, width, device=device)
            for actual, expected in zip(graph(x), quantize(x), strict=True):
                assert_same_bits(actual, expected)
                assert actual.stride() == expected.stride()


def saved_graph(kind, device, **options):
    """A loaded graph whose op is gone, an input, and the op's result."""
    frequencies = rk.Frequencies(777.0)
    op = kind(num_heads=1, num_kv_heads=0, head_dim=64, frequencies=frequencies, max_positions=64, **options)

    def rotate(x):
        out = torch.empty_like(x)
        op.execute(x, positions=torch.arange(4, device=device), q_out=out)
        return out

    op.prepare(device)
    x, file = random(4, 64, device=device), io.BytesIO()
    torch.export.save(torch.export.export(Module(rotate), (x,)), file)
    expected = rotate(x)
    op._unprepare()
    tracing._callee.cache_clear()
    return torch.export.load(io.BytesIO(file.getvalue())).module(), x, expected


def test_a_graph_builds_its_table_on_a_thread_that_has_no_pool(monkeypatch):
    graph, x, expected = saved_graph(rk.RoPEForward, "cpu")
    threads, prepare = [], forward.Forward._prepare
    monkeypatch.setattr(
        forward.Forward, "_prepare", lambda *args: (threads.append(threading.get_ident()), prepare(*args))
    )
    assert_same_bits(graph(x), expected)
    assert len(threads) == 1
    assert threads[0] != threading.get_ident()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "options"), [(rk.RoPEForward, {}), (rk.FusedRoPEForward, {"norm_weights": False})])
def test_a_saved_graph_builds_its_table_under_cuda_graphs(kind, options):
    graph, x, expected = saved_graph(kind, "cuda", **options)
    compiled = torch.compile(graph, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same_bits(compiled(x), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
