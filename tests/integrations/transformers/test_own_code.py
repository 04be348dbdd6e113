"""A patched model runs its own, current code whenever anything could see the difference."""

import copy
import functools
from collections import Counter

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import activations, cache_utils
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from rope_kernels.integrations.guards import CheckedParts, is_hooked
from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import (
    LAYERS,
    assert_close,
    decode,
    new_cache,
    our_calls,
    our_ops,
    tiny,
    tokens,
    twins,
)
from tests.integrations.transformers.test_checks import Quirky, quirky

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

forward_calls = 0


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def logits(model, step=None):
    return decode(model, new_cache(model, "static"), step, chunks=(4, 1, 1))


def patched_twins(device, dtype=torch.float32, **options):
    model, stock = twins("qwen3", device, dtype, attn_implementation="eager")
    patch(model, **options)
    return model, stock


def assert_changes_as_stock(model, stock, before):
    assert not torch.allclose(logits(stock), before, atol=1e-2)
    assert_close(logits(model), logits(stock))


def halving(function):
    """It halves the first result."""

    def halved(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return halved


def halving_values(update):
    return lambda self, k, v, *args, **kwargs: update(self, k, v / 2, *args, **kwargs)


def halving_one_side(forward):
    """The two columns of an angle then differ."""

    def halved(*args, **kwargs):
        cos, sin = forward(*args, **kwargs)
        return torch.cat([cos[..., :16], cos[..., 16:] / 2], dim=-1), sin

    return halved


CODE = {
    "mlp": (qwen3.Qwen3MLP, "forward", halving),
    "mlp, by a decorator": (qwen3.Qwen3MLP, "forward", lambda old: functools.wraps(old)(halving(old))),
    "mlp, reloaded": (
        qwen3.Qwen3MLP.forward,
        "__code__",
        lambda _: (lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))).__code__,
    ),
    "attention": (qwen3.Qwen3Attention, "forward", halving),
    "norm": (qwen3.Qwen3RMSNorm, "forward", halving),
    "activation": (activations.SiLUActivation, "forward", halving),
    "embedding": (qwen3.Qwen3RotaryEmbedding, "forward", halving_one_side),
    "rotary function": (qwen3, "apply_rotary_pos_emb", halving),
    "its helper": (qwen3, "rotate_half", halving),
    "another global": (qwen3, "eager_attention_forward", halving),
    "torch's silu": (nn.functional, "silu", halving),
    "torch's rsqrt": (torch, "rsqrt", halving),
    "cache": (cache_utils.Cache, "update", halving_values),
    "cache layer": (cache_utils.StaticLayer, "update", halving_values),
}


def replace(monkeypatch, case):
    owner, name, change = CODE[case]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))


@pytest.mark.parametrize("case", CODE)
def test_replaced_code_runs(case, device, monkeypatch):
    model, stock = patched_twins(device)
    before, other = logits(model), copy.deepcopy(stock)
    with monkeypatch.context() as context:
        replace(context, case)
        assert_changes_as_stock(model, stock, before)
        patch(other)
        assert_close(logits(other), logits(stock))
    with our_calls() as calls:
        assert torch.equal(logits(model), before)
    assert calls["q_weight"] == calls["gate"] == 3 * LAYERS
    assert_close(logits(other), logits(stock))


@pytest.mark.parametrize("case", ["mlp", "norm", "its helper"])
def test_replaced_code_reaches_a_compiled_model(case, device, monkeypatch):
    model, stock = patched_twins(device)
    step = torch.compile(model, fullgraph=True, backend="eager")
    logits(model, step)
    replace(monkeypatch, case)
    assert_close(logits(model, step), logits(stock))


@pytest.mark.parametrize("case", ["rotary function", "its helper"])
def test_replaced_code_runs_where_the_rotary_function_alone_is_swapped(case, device, monkeypatch):
    model = quirky("two rotations", device)
    stock, before = copy.deepcopy(model), logits(model)
    assert patch(model).swapped["model.layers.0.self_attn"].startswith("the rotary function alone")
    if case == "rotary function":
        monkeypatch.setitem(Quirky.forward.__globals__, "apply_rotary_pos_emb", halving(qwen3.apply_rotary_pos_emb))
    else:
        replace(monkeypatch, case)
    assert_changes_as_stock(model, stock, before)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (nn.functional, "linear")])
def test_replaced_code_runs_in_a_projection(owner, name, device, monkeypatch):
    model, stock = patched_twins(device, torch.bfloat16, rope=False, gate=False, projections=True)
    monkeypatch.setattr(owner, name, halving(getattr(owner, name)))
    assert torch.equal(logits(model), logits(stock))


class Counting(qwen3.Qwen3Attention):
    def forward(self, hidden_states, position_embeddings, **_):
        global forward_calls
        forward_calls += 1
        q = self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        q, k = apply_rotary_pos_emb(q, q.clone(), *position_embeddings)
        return self.o_proj((q + k).transpose(1, 2).flatten(2)), None


apply_rotary_pos_emb = qwen3.apply_rotary_pos_emb


def test_a_forward_that_assigns_to_a_global_is_left(device):
    model = tiny("qwen3", device)
    model.model.layers[0].self_attn.__class__ = Counting
    report, before = patch(model), forward_calls
    model(tokens(device), use_cache=False)
    assert forward_calls == before + 1
    assert report.left == {"model.layers.0.self_attn": "its forward assigns to a global"}


@pytest.mark.parametrize(
    ("model_type", "part", "name", "value"),
    [
        ("qwen3", "self_attn.k_norm", "variance_epsilon", 0.5),
        ("gemma3_text", "self_attn.q_norm", "eps", 0.5),
        ("gemma3_text", "self_attn.q_norm", "_norm", torch.tanh),
        ("gemma3_text", "mlp.act_fn", "act", torch.tanh),
    ],
)
def test_a_changed_setting_takes_effect(model_type, part, name, value, device):
    model, stock = twins(model_type, device)
    patch(model)
    before = logits(model)
    for each in (model, stock):
        setattr(each.model.layers[0].get_submodule(part), name, value)
    assert_changes_as_stock(model, stock, before)


@pytest.mark.parametrize("part", ["cache", "layer"])
def test_a_wrapped_update_of_one_cache_runs(part, device):
    results = []
    for model in patched_twins(device):
        cache = new_cache(model, "static")
        owner = cache if part == "cache" else cache.layers[0]
        owner.update = functools.partial(halving_values(type(owner).update), owner)
        results.append(decode(model, cache))
    assert_close(*results)


def clamp_norms(module, _args, result):
    return result.clamp(-0.5, 0.5) if isinstance(module, qwen3.Qwen3RMSNorm) else None


def double_gates(module, args):
    return 2 * args[0] if isinstance(module, activations.SiLUActivation) else None


@pytest.mark.parametrize(
    ("register", "hook"),
    [(register_module_forward_hook, clamp_norms), (register_module_forward_pre_hook, double_gates)],
)
def test_a_hook_on_every_module_takes_effect(register, hook, device):
    model, stock = patched_twins(device)
    before = logits(model)
    with register(hook):
        assert_changes_as_stock(model, stock, before)
        patch(model)
        assert_close(logits(model), logits(stock))


@pytest.mark.parametrize(
    "hook",
    [
        lambda part: part.register_forward_hook(print),
        lambda part: part.register_forward_pre_hook(print),
        lambda _: register_module_forward_hook(print),
        lambda _: register_module_forward_pre_hook(print),
    ],
)
def test_the_plugins_see_the_same_hooks(hook):
    layer = nn.Sequential(nn.SiLU())
    parts = CheckedParts(layer, "0")
    with hook(layer[0]):
        assert is_hooked(layer[0])
        assert "hook" in parts.change()
    assert not is_hooked(layer[0])
    assert parts.change() is None


def edit_in_the_embedding(model):
    def edit(_module, _args, angles):
        angles[0].mul_(0.5)
        angles[1].data.neg_()

    model.model.rotary_emb.register_forward_hook(edit)


def edit_before_a_layer(model):
    def edit(_module, _args, kwargs):
        kwargs["position_embeddings"][1][..., :5].neg_()

    model.model.layers[1].register_forward_pre_hook(edit, with_kwargs=True)


@pytest.mark.parametrize("compiled", ["no", "whole", "by layer"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [edit_in_the_embedding, edit_before_a_layer])
def test_angles_that_are_edited_in_place(edit, mode, compiled, device):
    (model, stock), ids = patched_twins(device), tokens(device)
    with mode():
        with our_calls() as calls:
            before = model(ids, use_cache=False).logits
        assert calls["fused"] == LAYERS
        edit(model)
        edit(stock)
        if compiled != "no":
            for part in [model] if compiled == "whole" else model.model.layers:
                part.compile(fullgraph=True, backend="eager")
        wanted = stock(ids, use_cache=False).logits
        assert not torch.allclose(wanted, before, atol=1e-2)
        assert_close(model(ids, use_cache=False).logits, wanted)


def test_a_compiled_layer_sees_an_edit_that_came_before_it(device):
    (model, stock), ids = patched_twins(device), tokens(device)
    for layer in model.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="eager")
    model(ids, use_cache=False)
    edit_before_a_layer(model)
    edit_before_a_layer(stock)
    assert_close(model(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)


@pytest.mark.parametrize("compiled", ["whole", "by layer"])
def test_inference_mode_compiles_with_the_kernels(compiled, device):
    model, backend = patched_twins(device)[0], CompileCounterWithBackend("eager")
    for part in model.model.layers if compiled == "by layer" else []:
        part.compile(fullgraph=True, backend=backend)
    run = model if compiled == "by layer" else torch.compile(model, fullgraph=True, backend=backend)
    with torch.inference_mode():
        for _ in range(2):
            run(tokens(device), use_cache=False)
    assert our_ops(backend) == [2 if compiled == "by layer" else 2 * LAYERS]


@pytest.mark.parametrize(("mode", "ops"), [(torch.no_grad, 2), (torch.inference_mode, 1)])
def test_angles_that_one_graph_hands_to_another(mode, ops, device):
    (model, stock), backend = patched_twins(device), CompileCounterWithBackend("aot_eager")
    model.model.rotary_emb.compile(fullgraph=True, backend="aot_eager")
    model.model.layers[0].compile(fullgraph=True, backend=backend)
    with mode():
        assert_close(model(tokens(device), use_cache=False).logits, stock(tokens(device)).logits)
    assert our_ops(backend) == [ops]


def by_embeddings(model):
    """The model as a function of one float tensor, with a mask that no code has to look into."""
    x = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
    mask = x.new_full((5, 5), -1e4).triu(1).expand(2, 1, 5, 5)
    return lambda x: model(inputs_embeds=x, attention_mask={"full_attention": mask}, use_cache=False).logits, x


def dual_input(model):
    run, x = by_embeddings(model)
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.flip(0)))).tangent


def dual_weight(model):
    name = "model.layers.0.self_attn.q_norm.weight"
    weight = model.get_parameter(name)
    with forward_ad.dual_level():
        dual = {name: forward_ad.make_dual(weight, weight.flip(0))}
        return forward_ad.unpack_dual(torch.func.functional_call(model, dual, tokens(model.device)).logits).tangent


def jvp(model):
    run, x = by_embeddings(model)
    return torch.func.jvp(run, (x,), (x.flip(0),))[1]


def vmap(model):
    run, x = by_embeddings(model)
    return torch.vmap(run)(torch.stack([x, -x]))


def functionalize(model):
    run, x = by_embeddings(model)
    return torch.func.functionalize(run)(x)


def fake(model):
    run, x = by_embeddings(model)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        shape = run(mode.from_tensor(x)).shape
    return torch.tensor(shape)


def traced(model):
    run, x = by_embeddings(model)
    return make_fx(run)(x)(-x)


def jit_traced(model):
    mlp, x = model.model.layers[0].mlp, by_embeddings(model)[1]
    return torch.jit.trace(mlp, x, check_trace=False)(-x)


def exported(model):
    ids = tokens(model.device)
    return torch.export.export(model, (ids,), {"use_cache": False}, strict=False).module()(ids, use_cache=False).logits


class HalvedSiLU(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func is nn.functional.silu else result


def function_mode(model):
    with HalvedSiLU():
        return logits(model)


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[str(func)] += 1
        return func(*args, **kwargs or {})


def dispatch_mode(model):
    with Tally() as tally:
        logits(model)
    return torch.tensor([count for _, count in sorted(tally.counts.items())])


@pytest.mark.parametrize(
    "run",
    [
        dual_input,
        dual_weight,
        jvp,
        vmap,
        functionalize,
        fake,
        traced,
        pytest.param(jit_traced, marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no jit.trace")),
        exported,
        function_mode,
        dispatch_mode,
    ],
)
def test_modes_and_transforms_get_the_stock_code(run, device):
    model, stock = patched_twins(device, torch.bfloat16, projections=True)
    with our_calls() as calls:
        assert torch.equal(run(model), run(stock))
    assert not calls


def test_a_mode_reaches_a_compiled_model(device):
    model, stock = patched_twins(device)
    mlp, x = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager"), by_embeddings(model)[1]
    mlp(x)
    with HalvedSiLU():
        assert_close(mlp(x), stock.model.layers[0].mlp(x))


@pytest.mark.parametrize(
    "transform", [torch.vmap, lambda mlp: lambda x: torch.func.jvp(mlp, (x,), (x.flip(0),))], ids=["vmap", "jvp"]
)
def test_a_transform_within_a_compiled_function(transform, device):
    (model, stock), backend = patched_twins(device), CompileCounterWithBackend("aot_eager")
    ours, theirs = (transform(each.model.layers[0].mlp) for each in (model, stock))
    x = by_embeddings(model)[1]
    assert_close(torch.compile(lambda x: ours(x), fullgraph=True, backend=backend)(x), theirs(x))
    assert our_ops(backend) == [0]


def test_a_default_device_keeps_the_kernels(device):
    model, backend = tiny("qwen3", device), CompileCounterWithBackend("eager")
    with torch.device(device):
        assert not patch(model).left
        with our_calls() as calls:
            model(ids := torch.ones(1, 3, dtype=torch.long))
        torch.compile(model, fullgraph=True, backend=backend)(ids, use_cache=False)
    assert calls["fused"] == calls["gate"] == LAYERS
    assert our_ops(backend) == [2 * LAYERS]


def test_nothing_is_swapped_unchecked_under_a_mode(device):
    model = tiny("qwen3", device)
    with HalvedSiLU():
        report = patch(model)
    assert not report.swapped
    assert ["under a torch mode" in reason for reason in report.left.values()] == [True] * 2 * LAYERS


class Doubling(torch.Tensor):
    """Its products are twice what its memory says, and are plain tensors."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if func in (torch.Tensor.mul, torch.Tensor.__mul__) else result


def subclass_a_weight(attention):
    attention.k_norm.weight = nn.Parameter(attention.k_norm.weight.detach().as_subclass(Doubling))


def subclass_q(attention):
    attention.q_proj.register_forward_hook(lambda _module, _args, q: q.as_subclass(Doubling))


@pytest.mark.parametrize("change", [subclass_a_weight, subclass_q])
def test_a_tensor_subclass_sees_its_operations(change, device):
    model, stock = patched_twins(device)
    before = logits(model)
    for each in (model, stock):
        change(each.model.layers[0].self_attn)
    assert_changes_as_stock(model, stock, before)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_equal_layers_share_a_compiled_graph(model_type, device):
    model, backend = tiny(model_type, device), CompileCounterWithBackend("eager")
    patch(model)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    model(tokens(device), use_cache=False)
    assert our_ops(backend) == [2]
