"""Under torch.compile every op and function equals eager, on any view, as one launch with no copy."""

import re
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from rope_kernels.runtime.forward import Forward
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE
from tests.support.compiled import assert_as_eager, assert_no_copy, both_sizes, random
from tests.support.geometries import EVERY_OP
from tests.support.memory import assert_same_bits
from tests.support.parameters import over
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:rope_kernels"),
    pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),
]


class Layer:
    """A prologue as an engine holds it: views of one projection, and of one cache."""

    def __init__(self, device):
        self.device = device
        options = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 64, **OWN_TABLE}
        self.op = rk.FusedRoPEForward(**options, cache_dtype=torch.float8_e4m3fn).prepare(device)
        self.weight, self.scale = random(64, device=device), torch.full((1,), 0.5, device=device)
        self.projection = torch.randint(-2, 3, (16, 512), device=device).bfloat16()  # exact in any order

    def __call__(self, x, positions, cache):
        q, k, v = (x @ self.projection).split([256, 128, 128], dim=1)
        k_cache, v_cache = cache.transpose(1, 2).split(64, dim=-1)
        self.op.execute(
            q, k, v, positions=positions, q_out=q, k_out=k, q_weight=self.weight, k_weight=self.weight,
            k_cache=k_cache, v_cache=v_cache, slots=positions, k_scale=self.scale, v_scale=self.scale,
        )  # fmt: skip
        return q, k

    def make(self, tokens):
        cache = torch.zeros(8, 2, 4, 128, dtype=torch.uint8, device=self.device)
        x = torch.randint(-2, 3, (tokens, 16), device=self.device).bfloat16()
        return (x, torch.randperm(32, device=self.device)[:tokens], cache), [cache]


@both_sizes
def test_a_prologue_is_one_launch_and_no_copy(dynamic, functionalization, device):
    layer = Layer(device)
    with torch.inference_mode():
        code = assert_as_eager(layer, layer.make, dynamic)
    assert_no_copy(code)
    assert code.count("torch.ops.rope_kernels.write.default(") == 1
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.gpu
@pytest.mark.alone
def test_the_profile_of_a_prologue(functionalization):
    layer = Layer("cuda")
    compiled, (arguments, _) = torch.compile(layer, fullgraph=True, dynamic=True), layer.make(6)
    compiled(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled(*arguments)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert [name for name in kernels if not re.search("gemm|nvjet|cutlass", name)] == ["rk_fused_bf16_0"]


@pytest.mark.gpu
def test_a_prologue_in_cuda_graphs(functionalization):
    layer = Layer("cuda")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    cache, expected_cache = (layer.make(1)[1][0] for _ in range(2))
    torch._dynamo.mark_static_address(cache)
    for tokens in (6, 6, 6, 6, 9, 9, 9, 6):
        x, positions, _ = layer.make(tokens)[0]
        outputs = (*compiled(x, positions, cache), cache), (*layer(x, positions, expected_cache), expected_cache)
        for actual, expected in zip(*outputs, strict=True):
            assert_same_bits(actual, expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@both_sizes
@over("layout", {"in-place": IN_PLACE, "out-of-place": OUT_OF_PLACE})
def test_every_op_on_views_that_are_inputs(layout, dynamic, functionalization, device):
    """Each tensor lies at an offset in a guarded buffer, and the two caches share theirs."""
    ops = {name: geometry.construct().prepare(device) for name, geometry in EVERY_OP.items()}

    def everything(arguments):
        for name, op in ops.items():
            op.execute(**arguments[name])

    def make(tokens):
        calls = {name: EVERY_OP[name].call(tokens, device, layout, op) for name, op in ops.items()}
        calls["fused"].tokens = 40  # an engine's cache does not grow with the batch
        calls["fused"].allocate_cache(5, False)
        calls["fused"].refresh()
        buffers = [buffer for call in calls.values() for buffer in call.snapshot().live.values()]
        return [{name: call.arguments for name, call in calls.items()}], buffers

    assert_as_eager(everything, make, dynamic)


def functions(y, positions, cache):
    """Every function that writes, on a view with a constant offset and on one whose offset follows the tokens."""
    y, half = y * 2, len(y) // 2
    cos, sin = cache[:half].chunk(2, dim=1)
    for rows in (y[:half], y[half:]):
        q, k, v, gate = rows.split(256, dim=1)
        rk.rotary_embedding(positions[:half], q, k, 64, cache, True)
        rk.tail_rope(v, cos, sin, out=v, inverse=True)
        rk.situ_and_mul(v, beta=4.0, out=gate[:, 128:])
        rk.silu_and_mul(q, k, out=k)
        rk.gelu_new(gate, out=gate, pdl=False)
    heads = q.unflatten(1, (4, 64))
    rotated = rk.apply_rotary_pos_emb(heads[None], heads[None, :, :2], cache[None, :half], cache[None, :half], 2)
    return y, *rk.vision_rope(heads, heads, torch.complex(cos, sin)), *rotated, rk.silu_and_mul(v)


@both_sizes
def test_functions_on_views_of_an_intermediate(dynamic, functionalization, device):
    def make(tokens):
        positions = torch.randint(50, (tokens,), device=device)
        return (random(tokens, 1024, device=device), positions, torch.rand(50, 64, device=device)), []

    assert_as_eager(functions, make, dynamic)


@both_sizes
@pytest.mark.parametrize("flat", [True, False], ids=["flat", "heads"])
def test_two_views_of_one_buffer_as_inputs(flat, dynamic, functionalization, device):
    def make(tokens):
        qkv, cache = random(tokens, 8, 64, device=device), torch.rand(50, 64, device=device)
        q, k, _ = (x.flatten(1) if flat else x for x in qkv.split([4, 2, 2], dim=1))
        return (torch.arange(tokens, device=device), q, k, 64, cache, True), [qkv]

    code = assert_as_eager(rk.rotary_embedding, make, dynamic)
    if flat and torch.__version__ >= "2.16":  # the manual's limit: K is copied, and copied back
        assert len(set(re.findall(r"_fused_\w*(?:clone|copy)\w*", code))) == 2
    else:
        assert_no_copy(code)


def old_value_is_read_later(x):
    old = x.clone()
    rk.relu_squared(x, out=x)
    return (old + x,)


def a_clone_is_written(x):
    y = x.clone()
    rk.relu_squared(y, out=y)
    return (y + 1,)


def torch_does_not_record_the_base(x):
    y = x + 1
    for view in (y[1:].detach(), y.view(torch.float16)[:, 64:]):
        rk.relu_squared(view, out=view)
    return (y,)


def torch_has_written_it_first(x):
    x.mul_(2)
    rk.relu_squared(x[2:], out=x[2:])
    rk.gelu_quick(x[:1], out=x[1:2])
    return ()


def the_released_torch_ops(x):
    y = x + 1
    torch.ops.rope_kernels.relu_squared_into(y[len(y) // 2 :], y[len(y) // 2 :], False)
    angles = torch.ones(len(y), 16, device=x.device)
    q, k = y.chunk(2, dim=1)
    torch.ops.rope_kernels.rotary_embedding(angles[:, 0].long(), q, k, 32, angles, True, 0, False)
    torch.ops.rope_kernels.tail_rope_into(k, angles, angles, k, False)
    return (y,)


@both_sizes
@pytest.mark.parametrize(
    "function",
    [
        old_value_is_read_later,
        a_clone_is_written,
        torch_does_not_record_the_base,
        torch_has_written_it_first,
        the_released_torch_ops,
    ],
)
def test_an_input_that_does_not_start_its_storage(function, dynamic, functionalization, device):
    def make(tokens):
        buffer = torch.randint(-3, 4, (4 * tokens, 192), device=device).bfloat16()
        rows = buffer[:, 64:] if function is torch_has_written_it_first else buffer.view(-1, 128)
        return [rows[tokens : 2 * tokens]], [buffer]

    assert_as_eager(function, make, dynamic)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_other_backends(backend, device):
    layer = Layer(device)
    outcomes = []
    for run in (torch.compile(layer, fullgraph=True, backend=backend), layer):
        torch.manual_seed(0)
        arguments, buffers = layer.make(6)
        outcomes.append([*run(*arguments), *buffers])
    for actual, expected in zip(*outcomes, strict=True):
        assert_same_bits(actual, expected)


def test_one_graph_serves_equal_ops_and_no_other():
    def apply(op, x):
        out = torch.empty_like(x)
        op.execute(x, out=out)
        return out

    compiled, x = torch.compile(apply, fullgraph=True, backend="aot_eager"), torch.randn(2, 8)
    for name in ("gelu_new", "gelu_new", "relu_squared"):
        op = rk.ActivationForward(name, width=8, dtype=torch.float32).prepare("cpu")
        assert torch.equal(compiled(op, x), apply(op, x))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


def test_subclasses_and_options_that_a_graph_cannot_spell(monkeypatch):
    @dataclass(frozen=True)
    class Placed(rk.Frequencies):
        device: torch.device | None = None

    def define(inverse):
        class Mine(rk.RoPEForward):
            def __init__(self, frequencies):
                super().__init__(num_heads=1, num_kv_heads=0, head_dim=8, frequencies=frequencies, max_positions=4)
                self.options = "its own"

            def _reference(self, tensors):
                super()._reference(tensors)
                tensors.q_out.mul_(-1 if inverse else 1)

        Mine.__qualname__ = "Mine"  # as a notebook defines it again
        monkeypatch.setattr(sys.modules[__name__], "Mine", Mine, raising=False)
        return Mine

    q, positions = random(4, 8, device="cpu"), torch.arange(4)
    for inverse, frequencies in [(False, rk.Frequencies()), (True, rk.Frequencies()), (True, Placed(device=q.device))]:
        kind, (compiled, eager) = define(inverse), torch.empty(2, 4, 8).bfloat16()
        op = [kind(frequencies).prepare("cpu") for _ in range(2)].pop()
        torch.compile(op.execute, fullgraph=True, backend="eager")(q, positions=positions, q_out=compiled)
        op.execute(q, positions=positions, q_out=eager)
        assert_same_bits(compiled, eager)


def test_a_parameter_that_changes_is_not_frozen():
    compiled, x = torch.compile(rk.fatrelu_and_mul, fullgraph=True, backend="aot_eager"), torch.randn(4, 64)
    for threshold in (0.0, 0.5, 1.0, 1.5):
        assert torch.equal(compiled(x, threshold=threshold), rk.fatrelu_and_mul(x, threshold=threshold))


def test_errors_under_torch_compile():
    call = EVERY_OP["rope"].call(4, "cpu")
    snapshot, q = call.snapshot(), call.arguments["q"]
    for changes, message in [
        ({"stream": 0}, "stream must be None under torch.compile"),
        ({"q": q.detach().requires_grad_()}, "q requires grad"),
        ({"k": None}, "k must be a torch.Tensor"),
        ({"positions": call.arguments["positions"][:3]}, r"positions must have shape \[4\]"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            torch.compile(call.op.execute, fullgraph=True, backend="eager")(**call.arguments | changes)
    with pytest.raises(RuntimeError, match="is not prepared"):
        torch.compile(EVERY_OP["rope"].construct().execute, fullgraph=True, backend="eager")(**call.arguments)
    snapshot.assert_unchanged()


def test_a_compiled_call_does_not_prepare_again():
    call = EVERY_OP["tail"].but(frequencies=rk.Frequencies(4242.0)).call(4, "cpu")
    compiled = torch.compile(call.op.execute, fullgraph=True, backend="eager")
    with mock.patch.object(Forward, "_prepare", side_effect=AssertionError):
        call.check(lambda: compiled(**call.arguments))


SAVED_GRAPH = """
import sys, torch, rope_kernels as rk
device, path, role = sys.argv[1:]
torch.manual_seed(0)
q, positions = torch.randn(5, 128, device=device), torch.arange(5, device=device)
thetas = (10.0, 1000.0) if role == "save" else (1000.0, 10.0)
ops = {
    theta: rk.RoPEForward(
        num_heads=2, num_kv_heads=0, head_dim=64, dtype=torch.float32, max_positions=8,
        frequencies=rk.Frequencies(theta, rk.YaRN(factor=2, original_max_positions=4)),
    ).prepare(device)
    for theta in thetas
}
@rk.activation
def doubled(m, x): return 2 * x
class Model(torch.nn.Module):
    def forward(self, q, positions):
        out = torch.empty_like(q)
        ops[10.0].execute(q, positions=positions, q_out=out)
        return doubled(out)
expected = Model()(q, positions)
assert torch.equal(torch.compile(Model(), fullgraph=True)(q, positions), expected)
print("hits", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
if role == "save":
    torch.export.save(torch.export.export(Model(), (q, positions)), path)
else:
    ops.clear()  # the graph alone says what to build
    del doubled
    from rope_kernels.runtime import tracing
    tracing._callee.cache_clear()
    assert torch.equal(torch.export.load(path).module()(q, positions), expected)
"""


def test_a_saved_graph_works_in_a_new_process(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    outputs = [run_python("-c", SAVED_GRAPH, device, str(tmp_path / "graph.pt2"), role) for role in ("save", "load")]
    assert [output.split() for output in outputs] == [["hits", "0"], ["hits", "1"]]
