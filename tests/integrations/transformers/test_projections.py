"""The option `projections`. On a GPU the tests share one model's two shapes of weight, as each is a compilation."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.utils import parametrize

import rope_kernels as rk
from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import LAYERS, decode, new_cache, our_calls, our_ops, tiny, tokens, twins

BF16 = torch.bfloat16
SHAPES = {"intermediate_size": 128, "num_key_value_heads": 4}
LINEARS = 7 * LAYERS
ALONE = {"rope": False, "gate": False, "projections": True}
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield


def llamas(device):
    return twins("llama", device, BF16, **SHAPES)


def up_projections(device):
    """One that is swapped, and its stock twin."""
    models = llamas(device)
    assert UP in patch(models[0], **ALONE).swapped
    return [model.get_submodule(UP) for model in models]


def rows(*shape, device="cpu"):
    return torch.randn(*shape, 64, dtype=BF16, device=device)


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def assert_decodes_as_well_as_stock(model, stock, step=None, **options):
    """Two 16-bit runs round independently, so each is measured from an FP32 one."""
    exact = copy.deepcopy(stock).float()
    wanted, theirs = (decode(each, new_cache(each, "static"), **options) for each in (exact, stock))
    ours = decode(model, new_cache(model, "static"), step, **options)
    assert (ours - wanted).norm() <= 1.5 * (theirs - wanted).norm()


def test_it_is_off_by_default():
    assert not any(name.endswith("proj") for name in patch(tiny("llama", "cpu", BF16)).swapped)


def test_every_projection_but_the_head_is_swapped_and_undone(device):
    model, stock = llamas(device)
    addresses = {name: x.data_ptr() for name, x in model.state_dict().items()}
    report = patch(model, **ALONE)
    assert report.swapped.keys() == {name for name, _ in model.named_modules() if name.endswith("_proj")}
    assert not report.left
    assert {name: x.data_ptr() for name, x in model.state_dict().items()} == addresses
    assert type(copy.deepcopy(model).get_submodule(UP)) is nn.Linear
    with our_calls() as calls:
        assert_decodes_as_well_as_stock(model, stock)
        report.undo()
        assert torch.equal(model(tokens(device)).logits, stock(tokens(device)).logits)
    assert calls == {"projection": 4 * LINEARS}


@pytest.mark.parametrize(
    ("model_type", "dtype", "linears"),
    [("qwen3", BF16, 7), ("qwen2", torch.float16, 7), ("phi3", BF16, 4), ("gpt_neox", BF16, 4), ("mixtral", BF16, 4)],
)
def test_with_the_other_swaps(model_type, dtype, linears):
    model, stock = twins(model_type, "cpu", dtype, **({"head_dim": ...} if model_type == "gpt_neox" else {}))
    patch(model, projections=True)
    with our_calls() as calls:
        assert_decodes_as_well_as_stock(model, stock)
    assert (calls["projection"], calls["fused"]) == (4 * linears * LAYERS, 4 * LAYERS)


@pytest.mark.parametrize(("shape", "launches"), [((), 1), ((0,), 1), ((32,), 1), ((2, 4, 4), 1), ((3, 11), 0)])
def test_tokens_are_counted_over_all_axes(shape, launches, device):
    ours, stock = up_projections(device)
    x = rows(*shape, device=device).round()
    # Every sum is exact, so its order moves no bit.
    stock.weight.copy_(ours.weight.mul_(10).round_())
    with our_calls() as calls:
        assert torch.equal(ours(x), stock(x))
    assert calls["projection"] == launches


class Halved(torch.Tensor):
    """Stands for a quantized weight: its memory does not hold its values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) / 2 if func is nn.functional.linear else result


class OtherLinear(nn.Linear):
    pass


def set_weight(change):
    return lambda linear: setattr(linear, "weight", nn.Parameter(change(linear.weight.detach())))


def hook(linear):
    linear.register_forward_hook(lambda *_: None)


def replace_forward(linear):
    linear.forward = linear.forward


CHANGES = {
    "hook": (hook, "has a hook"),
    "forward": (replace_forward, "replaced its forward"),
    "subclass": (lambda linear: setattr(linear, "__class__", OtherLinear), "not nn.Linear itself"),
    "parametrized": (lambda linear: parametrize.register_parametrization(linear, "weight", nn.Tanh()), "itself"),
    "quantized": (set_weight(lambda weight: weight.as_subclass(Halved)), "not plain"),
    "transposed": (set_weight(lambda weight: weight.T.contiguous().T), "contiguous"),
    "unaligned": (set_weight(unaligned), "not aligned"),
    "fp32": (lambda linear: linear.float(), "does not take torch.float32"),
    "offloaded": (lambda linear: linear.to("meta"), "meta device"),
    "narrow": (lambda linear: linear.__init__(60, 128, dtype=BF16), "not a multiple of 8"),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_unserved_layers_are_left(kind):
    model, (change, reason) = tiny("llama", "cpu", BF16), CHANGES[kind]
    change(model.get_submodule(UP))
    report = patch(model, **ALONE)
    assert report.left.keys() == {UP}
    assert reason in report.left[UP]
    assert len(report.swapped) == LINEARS - 1


def test_a_layer_whose_results_differ_is_left(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda linear, x: 1.1 * x @ linear.weight.T)
    report = patch(tiny("llama", "cpu", BF16), **ALONE)
    assert ["differ" in reason for reason in report.left.values()] == [True] * LINEARS


LATER_CHANGES = {
    **{kind: CHANGES[kind][0] for kind in ("hook", "forward", "parametrized", "quantized", "transposed", "fp32")},
    "fp16": lambda linear: linear.half(),
    "training": lambda linear: linear.train(),
    "resized": set_weight(lambda weight: weight[:40]),
    "biased": lambda linear: setattr(linear, "bias", nn.Parameter(torch.ones(128, dtype=BF16))),
}


@pytest.mark.parametrize("kind", LATER_CHANGES)
def test_later_changes_run_the_stock_code(kind):
    ours, stock = up_projections("cpu")
    for linear in (ours, stock):
        LATER_CHANGES[kind](linear)
    x = rows(3).to(stock.weight.dtype)
    with our_calls() as calls:
        assert torch.equal(ours(x), stock(x))
    assert not calls


def test_other_modes_and_inputs_run_the_stock_code():
    (ours, stock), x = up_projections("cpu"), rows(2, 3)
    with our_calls() as calls:
        with torch.enable_grad():
            assert ours(x).requires_grad
        with torch.autocast("cpu", torch.float16):
            assert ours(x).dtype == torch.float16
        for other in (x.transpose(0, 1), x.as_subclass(Halved)):
            assert torch.equal(ours(input=other), stock(other))
        for wrong in (x.float(), x.view(12, 32)):
            with pytest.raises(RuntimeError, match=r"dtype|shapes"):
                ours(wrong)
        assert ours.to("meta")(x.to("meta")).is_meta
    assert not calls


@pytest.mark.parametrize("compiled", [False, True])
def test_unaligned_tensors_go_to_torch(compiled, device):
    (ours, stock), x = up_projections(device), rows(3, device=device)
    run = torch.compile(lambda x: ours(x), fullgraph=True, backend="aot_eager") if compiled else ours
    run(x)
    assert torch.equal(run(unaligned(x)), stock(unaligned(x)))
    for linear in (ours, stock):
        linear.weight.data = unaligned(linear.weight)
    assert torch.equal(run(x), stock(x))


def test_a_dynamic_token_count_takes_a_graph_on_each_side_of_the_limit(device):
    model, backend = llamas(device)[0], CompileCounterWithBackend("aot_eager")
    report = patch(model, **ALONE)
    mlp = model.model.layers[0].mlp
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend=backend)
    for length in (3, 16, 17, 5, 40):
        x = rows(2, length, device=device)
        assert torch.equal(compiled(x), mlp(x))
    report.undo()
    compiled(rows(2, 3, device=device))
    assert our_ops(backend) == [3, 0, 0]


def test_a_token_count_that_cannot_be_guarded_goes_to_torch():
    (ours, stock), x, backend = up_projections("cpu"), rows(3), CompileCounterWithBackend("aot_eager")
    torch._dynamo.decorators.mark_unbacked(x, 0)
    assert torch.equal(torch.compile(lambda x: ours(x), fullgraph=True, backend=backend)(x), stock(x))
    assert our_ops(backend) == [0]


def test_decode_is_one_graph_that_runs_the_kernel(device, monkeypatch):
    model, stock = llamas(device)
    patch(model, projections=True)
    execute, launches = rk.ProjectionForward.execute, []
    monkeypatch.setattr(rk.ProjectionForward, "execute", lambda *a, **k: launches.append(execute(*a, **k)))
    step = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    assert_decodes_as_well_as_stock(model, stock, step, chunks=(4, 1, 1, 1, 1))
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]
    # A CUDA graph is warmed up, captured, and then replayed without Python.
    assert len(launches) >= (5 if device == "cpu" else 3) * LINEARS
