"""The one-call functions, eager and under torch.compile."""

import gc
import warnings
import weakref
from itertools import product
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from benchmark import peers
from rope_kernels.dtypes import FLOAT_DTYPES
from rope_kernels.ops.activation.formulas import ACTIVATIONS
from rope_kernels.runtime import dispatch, launcher, tracing
from tests.support import oracle
from tests.support.contract import captured
from tests.support.memory import Snapshot, assert_same_bits, assert_within_ulps, guarded
from tests.support.parameters import every_dtype, over

every_form = pytest.mark.parametrize(
    ("leading", "flat", "with_key", "is_neox", "offset", "inverse"),
    [
        (leading, flat, with_key, *rotation)
        for leading in [(6,), (2, 3)]
        for flat in (False, True)
        for with_key in (False, True)
        for rotation in [(True, 0, False), (False, 0, False), (True, 32, True), (False, 32, True)]
    ],
)


@pytest.fixture(autouse=True)
def _no_silent_fallback(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(dispatch, "_plans", {})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rope_kernels")
        yield


def random(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def table(rows, width, device, dtype=torch.float32):
    angles = torch.rand(rows, width // 2, device=device) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)


def packed(leading, flat, with_key, device, dtype):
    q, k, _ = random(*leading, 8, 64, device=device, dtype=dtype).split([4, 2, 2], dim=-2)
    q, k = (q.flatten(-2), k.flatten(-2)) if flat else (q, k)
    return torch.randint(50, leading, device=device), q, k if with_key else None


def expected_rotation(positions, x, cache, is_neox, offset=0, inverse=False):
    angles = oracle.gather(cache, positions.reshape(-1, 1), oracle.pair_sources(cache.shape[1] // 2))
    heads = x.reshape(positions.numel(), -1, 64)
    return oracle.rotate(heads, *angles, offset=offset, interleaved=not is_neox, inverse=inverse, fma_order="complex")


def adjacent(x, cos, sin, **options):
    padding = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    return oracle.rotate(x, cos, sin, padding, interleaved=True, **options)


@every_form
def test_rotary_embedding(leading, flat, with_key, is_neox, offset, inverse, device):
    positions, q, k = packed(leading, flat, with_key, device, torch.bfloat16)
    cache, snapshot = table(50, 64 - offset, device, torch.bfloat16), Snapshot(q)
    assert rk.rotary_embedding(positions, q, k, 64, cache, is_neox, offset, inverse) is None
    for x in (q, k)[: 1 + with_key]:
        assert_same_bits(x, expected_rotation(positions, snapshot.before(x), cache, is_neox, offset, inverse))
    snapshot.assert_unchanged(but=[q, k])


@pytest.mark.gpu
@every_form
@pytest.mark.parametrize("dtypes", list(product(FLOAT_DTYPES, repeat=2)), ids=str)
def test_rotary_embedding_agrees_with_vllm(leading, flat, with_key, is_neox, offset, inverse, dtypes, record_property):
    pytest.importorskip("vllm._C_stable_libtorch")
    cache, results = table(50, 64 - offset, "cuda", dtypes[1]), []
    for function in (rk.rotary_embedding, peers.vllm_ops().rotary_embedding):
        torch.manual_seed(1)
        positions, q, k = packed((*leading[:-1], 100 * leading[-1]), flat, with_key, "cuda", dtypes[0])
        function(positions, q, k, 64, cache, is_neox, offset, inverse)
        results.append(torch.cat([x.flatten() for x in (q, k)[: 1 + with_key]]))
    record_property("equal_bits", (results[0] == results[1]).double().mean().item())
    assert_within_ulps(*results)


@every_dtype
def test_vision_rope(dtype, device):
    q, k, _ = random(2, 5, 3, 4, 72, device=device, dtype=dtype).unbind(2)
    freqs = torch.complex(*table(10, 72, device).chunk(2, dim=1))
    for factors, inverse in ((freqs, False), (freqs.conj(), True)):
        for out, x in zip(rk.vision_rope(q, k, factors.view(2, 5, 36)), (q, k), strict=True):
            assert out.is_contiguous()
            assert out.shape == x.shape
            assert_same_bits(out, adjacent(x.flatten(0, 1), freqs.real, freqs.imag, inverse=inverse))


@pytest.mark.parametrize("shape", [(5, 512), (5, 3, 128)])
def test_tail_rope(shape, device):
    x, (cos, sin) = random(*shape, device=device), table(5, 64, device).chunk(2, dim=1)
    expected = adjacent(x.view(5, -1, shape[-1]), cos, sin, offset=shape[-1] - 64, inverse=True)
    assert_same_bits(rk.tail_rope(x, cos, sin, inverse=True), expected)
    assert rk.tail_rope(x, cos, sin, out=x, inverse=True) is x
    assert_same_bits(x, expected)


@pytest.mark.parametrize(("name", "parameters"), oracle.ACTIVATIONS, ids=str)
def test_activation(name, parameters, device):
    x = 8 * random(2, 3, 256, device=device)
    out = getattr(rk, name)(x, **parameters)
    assert_within_ulps(out, oracle.activate(name, x, **parameters), floor=1e-6)
    options = parameters | ({"round_activation": True} if name in oracle.GATED else {})
    rk.ActivationForward(name, width=out.shape[-1], **options).prepare(device).execute(x, out=out)
    given = torch.empty_like(out)
    assert getattr(rk, name)(x, out=given, **options) is given
    assert_same_bits(given, out)


def test_empty_input(device):
    q, positions = random(0, 4, 64, device=device), torch.arange(0, device=device)
    cos, sin = table(0, 64, device).chunk(2, dim=1)
    rk.rotary_embedding(positions, q.flatten(1), q, 64, table(8, 64, device), True)
    assert rk.vision_rope(q, q, torch.complex(cos, sin))[1].shape == (0, 4, 64)
    assert rk.tail_rope(q, cos, sin).shape == (0, 4, 64)
    assert rk.silu_and_mul(random(0, 8192, device=device)).shape == (0, 4096)
    assert rk.silu_and_mul(random(3, 0, device=device)).shape == (3, 0)


def test_misaligned_views_still_use_the_kernel(device):
    for offset in (0, 1, 4, 2):
        x = guarded((3, 256), torch.bfloat16, device, offset=offset).normal_()
        assert_within_ulps(rk.silu_and_mul(x), oracle.activate("silu_and_mul", x), floor=1e-6)


@over(
    "make",
    {
        "float64": lambda device: random(2, 3, 4, 64, device=device, dtype=torch.float64),
        "strided channels": lambda device: random(2, 3, 4, 128, device=device)[..., ::2],
        "two token strides": lambda device: random(3, 2, 4, 64, device=device).transpose(0, 1),
    },
)
def test_fallback_warns_once_and_never_on_the_cpu(make, device):
    positions, cache = torch.randint(50, (2, 3), device=device), table(50, 64, device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (3, 2):
            x = make(device)[:, :tokens]
            assert_within_ulps(
                rk.gelu_quick(x), oracle.activate("gelu_quick", x), 1, 1e-14 if x.itemsize == 8 else 1e-6
            )
            expected = expected_rotation(positions[:, :tokens], x, cache, True)
            rk.rotary_embedding(positions[:, :tokens].contiguous(), x, None, 64, cache, True)
            assert_same_bits(x, expected)
    named = [str(warning.message).split()[0] for warning in caught]
    assert named == (["rope_kernels.gelu_quick", "rope_kernels.rotary_embedding"] if device == "cuda" else [])
    assert all(warning.filename == __file__ for warning in caught)


def test_errors_do_not_fall_back(device):
    x, positions, cache = random(4, 256, device=device), torch.arange(4, device=device), table(8, 64, device)
    snapshot = Snapshot(x)
    for call, error, message in [
        (lambda: rk.silu_and_mul(x[:, :7]), ValueError, "even last axis"),
        (lambda: rk.silu_and_mul(x, out=x[:, :128]), ValueError, "out overlaps x"),
        (lambda: rk.silu_and_mul(x, out=x[:, :128].float()), TypeError, "out must have dtype"),
        (lambda: rk.silu_and_mul(x, out=x[:, :128].to("meta")), ValueError, "out must be on"),
        (lambda: rk.silu_and_mul(x.int()), TypeError, "floating-point"),
        (lambda: rk.silu_and_mul([1.0, 2.0]), TypeError, "x must be a torch.Tensor"),
        (lambda: rk.gelu_new(x.detach().requires_grad_()), ValueError, "requires grad"),
        (lambda: rk.swigluoai_and_mul(x, limit=[7]), TypeError, "limit must be a number"),
        (lambda: rk.swigluoai_and_mul(x, limit=0.0), ValueError, "limit"),
        (lambda: rk.rotary_embedding(positions, x, x, 64, cache, True), ValueError, "query overlaps key"),
        (lambda: rk.rotary_embedding(positions[:3], x, None, 64, cache, True), ValueError, "query must have shape"),
        (lambda: rk.rotary_embedding(positions, x, None, 96, cache, True), ValueError, "multiple of 96"),
        (lambda: rk.rotary_embedding(positions, x, None, 32, cache, True), ValueError, "rotary_dim"),
        (lambda: rk.rotary_embedding(positions.float(), x, None, 64, cache, True), TypeError, "positions"),
        (lambda: rk.tail_rope(x, cache[:4], cache[:3], out=x), ValueError, "sin must have shape"),
        (lambda: rk.vision_rope(*[x.view(4, 2, 128)] * 2, cache[:4]), TypeError, "complex64"),
    ]:
        with pytest.raises(error, match=message):
            call()
    snapshot.assert_unchanged()


def test_an_option_is_checked_whatever_ran_before(device):
    x, positions, cache = random(4, 64, device=device), torch.arange(4, device=device), table(8, 64, device)
    for _ in range(2):
        for wrong in ((64, cache, 1), (64.0, cache, True), (64, cache, True, False)):
            with pytest.raises(TypeError, match="must be"):
                rk.rotary_embedding(positions, x, None, *wrong)
        with pytest.raises(TypeError, match="limit must be a number"):
            rk.swiglustep_and_mul(x, limit=True)
        rk.rotary_embedding(positions, x, None, 64, cache, True)
        rk.swiglustep_and_mul(x, limit=1)


def test_eager_calls_skip_the_dispatcher(device):
    with mock.patch.object(tracing, "emit") as trace:
        rk.silu_and_mul(random(2, 16, device=device))
    trace.assert_not_called()


@pytest.mark.gpu
def test_a_graph_outlives_a_thousand_other_geometries(monkeypatch):
    x, out = random(4, 2 * 136, device="cuda"), random(4, 136, device="cuda")
    monkeypatch.setattr(dispatch, "_ops", {})
    graph = captured(lambda: rk.silu_and_mul(x, out=out))
    (op,) = map(weakref.ref, dispatch._ops.values())
    # The others go through both caches as real ones do, but get a kernel that is quick to make and does nothing.
    monkeypatch.setattr(launcher, "_load", lambda variant, device, waits: None)
    monkeypatch.setattr(launcher.Launcher, "launch", lambda *_: None)
    for width in range(200, 1200):
        rk.silu_and_mul(random(1, 2 * width, device="cuda"))
    gc.collect()
    assert op() is not None
    x.normal_()
    graph.replay()
    assert_within_ulps(out, oracle.activate("silu_and_mul", x), floor=1e-6)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensors_without_memory_are_named():
    with torch._subclasses.FakeTensorMode():
        x, out = torch.empty(2, 16), torch.empty(2, 8)
    with pytest.raises(TypeError, match="x must have memory of its own"):
        rk.silu_and_mul(x, out=out)


def library_samples(device):
    positions, q, k = packed((6,), False, True, device, torch.bfloat16)
    cos, sin = (half.contiguous() for half in table(6, 64, device).chunk(2, dim=1))
    yield "rotary_embedding", (positions, q.clone(), k.clone(), 64, table(50, 64, device), True, 0, False)
    yield "rotary_embedding", (positions, q.clone(), None, 64, table(50, 32, device), False, 16, True)
    yield "vision_rope", (q, q.clone(), torch.complex(cos, sin))
    yield "tail_rope", (q, cos, sin, False)
    yield "tail_rope_into", (q, cos, sin, torch.zeros_like(q), True)
    for name, given in dict(reversed(oracle.ACTIVATIONS)).items():
        x, options = random(6, 64, device=device), (False, *ACTIVATIONS[name].parameters(given).values())
        yield name, (x, *options)
        yield f"{name}_into", (x, random(6, 32 if name in oracle.GATED else 64, device=device), *options)


@pytest.mark.parametrize("place", range(len(list(library_samples("cpu")))))
def test_opcheck(place, device):
    name, arguments = list(library_samples(device))[place]
    assert set(torch.library.opcheck(getattr(torch.ops.rope_kernels, name), arguments).values()) == {"SUCCESS"}


def test_the_torch_ops_run_forward_on_a_tensor_that_requires_grad():
    x, out = torch.ones(2, 4, requires_grad=True), torch.zeros(2, 4)
    torch.ops.rope_kernels.relu_squared_into(x, out, False)
    assert torch.equal(torch.ops.rope_kernels.relu_squared(x, False), out)
    assert out.all()


def block(qkv, positions, cache):
    qkv, (cos, sin) = qkv * 2, cache[positions].chunk(2, dim=1)
    q, k, v = qkv.split(256, dim=1)
    rk.rotary_embedding(positions, q, k, 64, cache, True)
    q, k = rk.vision_rope(q.unflatten(1, (4, 64)), k.unflatten(1, (4, 64)), torch.complex(cos, sin))
    rk.tail_rope(q, cos, sin, out=q, inverse=True)
    out = rk.situ_and_mul(v, beta=4.0, linear_beta=25.0)
    return qkv, q, rk.tail_rope(k, cos, sin), rk.gelu_new(out, out=out), rk.silu_and_mul(v)


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "default"),
        *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in ("default", "reduce-overhead")),
    ],
)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_torch_compile(mode, device):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled, cache = torch.compile(block, fullgraph=True, mode=mode), table(50, 64, device)
    for tokens in (5, 9, 9, 9, 9, 33):
        inputs = (random(tokens, 768, device=device), torch.randint(50, (tokens,), device=device))
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        for actual, expected in zip(compiled(*inputs, cache), block(*inputs, cache), strict=True):
            assert_same_bits(actual, expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_torch_compile_with_packed_views_as_inputs(device):
    torch._dynamo.reset()
    compiled, cache = torch.compile(rk.rotary_embedding, fullgraph=True), table(50, 64, device)
    for tokens in (4, 7, 9):
        positions, q, k = packed((tokens,), True, True, device, torch.bfloat16)
        expected = [expected_rotation(positions, x, cache, True) for x in (q, k)]
        compiled(positions, q, k, 64, cache, True)
        for x, wanted in zip((q, k), expected, strict=True):
            assert_same_bits(x, wanted)
