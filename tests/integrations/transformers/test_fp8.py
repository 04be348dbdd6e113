"""FP8 layers under the option `projections`. A model has one shape of weight, as each is a compilation on a GPU."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from transformers.integrations import compressed_tensors, finegrained_fp8
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import rope_kernels as rk
from rope_kernels.integrations.transformers import patch, projection
from rope_kernels.integrations.transformers.projection import MAX_TOKENS
from rope_kernels.runtime import compiler, devices
from tests.integrations.transformers.support import LAYERS, decode, kinds, new_cache, our_calls, our_ops, tiny, tokens
from tests.integrations.transformers.test_projections import ALONE, BF16, LINEARS, UP, Halved, hook, unaligned

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

E4M3, WIDTH = torch.float8_e4m3fn, 256
SHAPES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 8, "num_key_value_heads": 8}
FORMS = ["block", "block static", "tensor", "tensor static", "channel"]


def dequantized(codes, scale):
    """For scales that each cover an equal tile."""
    scale = scale.reshape(1, 1) if scale.dim() < 2 else scale
    tiles = codes.float().view(len(scale), -1, scale.shape[1], codes.shape[1] // scale.shape[1])
    return (tiles * scale.float()[:, None, :, None]).view(codes.shape)


def through_fp8(x, group, scale):
    groups = x.float().unflatten(-1, (-1, group))
    if scale is None:
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scale).clamp(-448, 448).to(E4M3).float() * scale).flatten(-2)


def matmul(x, codes, scale, block_size, dtype, activation_scale=None):
    """Stands in for the hub's Triton kernel, which needs a GPU and a download."""
    x = through_fp8(x, block_size[1] if block_size else x.shape[-1], activation_scale)
    return (x @ dequantized(codes, scale).T).to(dtype)


def rowwise_matmul(x, codes, scale_a, scale_b, out_dtype, bias=None):
    """Stands in for `scaled_mm`, which torch 2.11 lacks on a CPU."""
    product = (x.float() * scale_a) @ (codes.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def hub_kernel():
    return SimpleNamespace(matmul=matmul)


@pytest.fixture(autouse=True)
def _offline_inference(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(compressed_tensors, "_scaled_mm_rowwise", rowwise_matmul)
    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", hub_kernel())
    monkeypatch.setattr(finegrained_fp8, "is_deepgemm_loadable", lambda: False)
    with torch.no_grad():
        yield


def fp8_layer(form, bias=None, block_size=(128, 128), shape=(WIDTH, WIDTH)):
    """With random codes, and scales that are far enough apart for a wrong one to show."""
    sizes = {"out_features": shape[0], "in_features": shape[1], "has_bias": bias is not None}
    if form == "channel":
        layer = CompressedTensorsFP8Linear(**sizes)
    else:
        scheme = "static" if "static" in form else "dynamic"
        layer = FP8Linear(**sizes, block_size=block_size if "block" in form else None, activation_scheme=scheme)
    layer.weight.copy_((64 * torch.randn(shape)).clamp(-448, 448))
    scale_of(layer).uniform_(2e-4, 1e-3)
    layer.bias = bias
    if "static" in form:
        layer.activation_scale.fill_(0.03)
    return layer.eval()


def scale_of(layer):
    return layer.weight_scale.T if isinstance(layer, CompressedTensorsFP8Linear) else layer.weight_scale_inv


def fp8_twins(form, device="cpu", model_type="llama", dtype=BF16):
    model = tiny(model_type, "cpu", dtype, **SHAPES)
    for name, linear in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, fp8_layer(form, linear.bias))
    return model.to(device), copy.deepcopy(model)


def up_projections(form, device="cpu", **options):
    """One that is swapped, and its stock twin."""
    models = fp8_twins(form, device)
    report = patch(models[0], **ALONE, **options)
    assert UP in report.swapped, report.left[UP]
    return [model.get_submodule(UP) for model in models]


def rows(count, device="cpu"):
    return torch.randn(count, WIDTH, dtype=BF16, device=device)


def distance(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def errors(model, stock, step=None, **options):
    """Of our logits and of the stock ones, from those of an FP32 model with the dequantized weights."""
    exact = copy.deepcopy(stock).float()
    for name, layer in stock.named_modules():
        if name.endswith("_proj"):
            exact.set_submodule(name, linear := nn.Linear(WIDTH, WIDTH))
            linear.weight = nn.Parameter(dequantized(layer.weight, scale_of(layer)))
            linear.bias = None if layer.bias is None else nn.Parameter(layer.bias.float())
    wanted, theirs = (decode(each, new_cache(each, "static"), **options) for each in (exact, stock))
    return distance(decode(model, new_cache(model, "static"), step, **options), wanted), distance(theirs, wanted)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_layer_is_swapped_and_undone(form, quantize, device):
    model, stock = fp8_twins(form, device)
    addresses = {name: x.data_ptr() for name, x in model.state_dict().items()}
    report = patch(model, **ALONE, quantize_activations=quantize)
    assert not report.left
    formats = f"fp8_{form.split()[0]} weights and {'FP8' if quantize else '16-bit'} activations"
    assert list(report.swapped.values()) == [f"a GEMM for up to {MAX_TOKENS} tokens, with {formats}"] * LINEARS
    assert {name: x.data_ptr() for name, x in model.state_dict().items()} == addresses
    assert type(copy.deepcopy(model).get_submodule(UP)) is type(stock.get_submodule(UP))
    with our_calls() as calls:
        ours, theirs = errors(model, stock)
        report.undo()
        assert torch.equal(model(tokens(device)).logits, stock(tokens(device)).logits)
    assert calls == {"projection": 4 * LINEARS}
    assert ours <= (1.5 if quantize else 0.5) * theirs


@pytest.mark.parametrize("form", FORMS)
def test_x_is_quantized_only_on_request_and_then_as_the_layer_does(form, device):
    x = rows(MAX_TOKENS, device)
    x[:, :128] *= 5  # it saturates a static scale, and sets one group's scale apart
    # Each group's largest value is a prime over a power of two, so that no code is a tie for a last bit to decide.
    x[:, 0], x[:, 128] = 251 / 8, 251 / 32
    ours, stock = up_projections(form, device)
    exact = x.float() @ dequantized(stock.weight, scale_of(stock)).T
    assert distance(ours(x), exact) < 2**-8 < 2**-6 < distance(stock(x), exact)
    ours, stock = up_projections(form, device, quantize_activations=True)
    assert distance(ours(x), stock(x)) < 2**-7


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("model_type", "form"), [("qwen3", "block"), ("qwen2", "tensor static"), ("qwen2", "channel")])
def test_with_the_other_swaps(model_type, form, quantize):
    model, stock = fp8_twins(form, model_type=model_type)
    assert not patch(model, projections=True, quantize_activations=quantize, norm=True).left
    with our_calls() as calls:
        ours, theirs = errors(model, stock)
    assert ours <= (1.5 if quantize else 0.5) * theirs
    assert [calls[kind] / 4 for kind in ("projection", "fused", "gate", "norm")] == [LINEARS, LAYERS, LAYERS, 5]


@pytest.mark.parametrize("quantize", [False, True])
def test_fp16(quantize):
    model, stock = fp8_twins("block static", dtype=torch.float16)
    assert len(patch(model, **ALONE, quantize_activations=quantize).swapped) == LINEARS
    ours, theirs = errors(model, stock)
    assert ours <= (1.5 if quantize else 0.5) * theirs


@pytest.mark.parametrize("form", ["block", "tensor static"])
def test_a_checkpoint_as_transformers_loads_it(form, tmp_path, monkeypatch):
    stock = fp8_twins(form, model_type="qwen2")[0]
    block_size, scheme = ((128, 128), "dynamic") if form == "block" else (None, "static")
    stock.config.quantization_config = transformers.FineGrainedFP8Config(scheme, block_size)
    stock.save_pretrained(tmp_path)
    # Without a GPU it would dequantize the weights.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    assert sum("fp8" in text for text in patch(model, **ALONE).swapped.values()) == LINEARS
    ours, theirs = errors(model, stock)
    assert ours <= 0.5 * theirs


def test_longer_calls_run_the_layers_own_gemm(device):
    (ours, stock), x = up_projections("block", device), rows(MAX_TOKENS + 1, device)
    with our_calls() as calls:
        assert torch.equal(ours(x), stock(x))
    assert not calls


def test_a_write_to_the_weight_or_a_scale_is_seen(device):
    (ours, _), x = up_projections("block static", device, quantize_activations=True), rows(3, device)
    before = ours(x)
    ours.weight.view(torch.uint8).bitwise_xor_(0x80)
    ours.weight_scale_inv.mul_(2)
    ours.activation_scale.mul_(4)
    assert distance(ours(4 * x), -8 * before) < 2**-8


def set_parameter(name, change):
    return lambda layer: setattr(layer, name, nn.Parameter(change(getattr(layer, name).detach()), requires_grad=False))


def become(**options):
    return lambda layer: vars(layer).update(vars(fp8_layer("block", **options)))


CHANGES = {
    "hook": (hook, "has a hook"),
    "blocks": (become(block_size=(64, 64)), "its blocks are [64, 64], not [128, 128]"),
    "ue8m0": (set_parameter("weight_scale_inv", lambda x: x.to(torch.float8_e8m0fnu)), "are torch.float8_e8m0fnu"),
    "bf16 scales": (set_parameter("weight_scale_inv", lambda x: x.to(BF16)), "its scales are torch.bfloat16"),
    "dequantized": (set_parameter("weight", lambda x: x.to(BF16)), "its weight is torch.bfloat16, not E4M3"),
    "subclassed scales": (set_parameter("weight_scale_inv", lambda x: x.as_subclass(Halved)), "not plain"),
    "fp32 bias": (lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(WIDTH))), "of the dtypes"),
}
REFUSALS = {
    **CHANGES,
    "fp4": (set_parameter("weight", lambda x: x.view(torch.int8)[:, ::2].clone()), "its weight is torch.int8"),
    "grouped": (lambda layer: setattr(layer, "__class__", finegrained_fp8.FP8GroupedLinear), "FP8GroupedLinear, is"),
    "unaligned": (set_parameter("weight", unaligned), "not aligned"),
    "scales of another shape": (set_parameter("weight_scale_inv", lambda x: x[:1]), "weight_scale must have shape"),
    "part of a group": (become(shape=(WIDTH, 192)), "in_features must be a multiple of 128"),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_unserved_layers_are_left(kind):
    model, (change, reason) = fp8_twins("block")[0], REFUSALS[kind]
    change(model.get_submodule(UP))
    report = patch(model, **ALONE, quantize_activations=True)
    assert report.left.keys() == {UP}
    assert reason in report.left[UP]
    assert len(report.swapped) == LINEARS - 1


def only_reason(model):
    report = patch(model, **ALONE)
    assert not report.swapped
    (reason,) = kinds(report.left, "_proj")
    return reason


def test_an_fp32_model_is_left():
    assert only_reason(fp8_twins("block", dtype=torch.float32)[0]) == "the GEMM does not take torch.float32"


def test_a_gpu_without_fp8_is_left(monkeypatch):
    monkeypatch.setattr(projection, "_prepared", functools.cache(projection._prepared.__wrapped__))
    monkeypatch.setattr(devices, "resolve_backend", lambda *_: "cute")
    monkeypatch.setattr(devices, "architecture", lambda _: compiler.Architecture.named("sm_80"))
    monkeypatch.setattr(devices, "sm_count", lambda _: 108)
    assert "FP8 needs sm_89 or later, got sm_80" in only_reason(fp8_twins("block")[0])


def test_layers_whose_own_gemm_is_missing_are_left(monkeypatch):
    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", None)
    monkeypatch.setattr(finegrained_fp8, "is_kernels_available", lambda: False)
    assert "its own GEMM, which the check and longer calls need, is missing" in only_reason(fp8_twins("block")[0])


@pytest.mark.parametrize(("dtype", "factor"), [(BF16, 1.05), (torch.float16, 1.01)])
def test_layers_whose_results_differ_are_left(dtype, factor):
    finegrained_fp8._FINEGRAINED_FP8.matmul = lambda *args, **kwargs: factor * matmul(*args, **kwargs)
    report = patch(fp8_twins("block", dtype=dtype)[0], **ALONE)
    assert ["differ" in reason for reason in report.left.values()] == [True] * LINEARS


LATER_CHANGES = {
    **{kind: change for kind, (change, _) in CHANGES.items()},
    "block size alone": lambda layer: setattr(layer, "block_size", [128, 64]),
    "static": lambda layer: setattr(layer, "activation_scale", nn.Parameter(torch.tensor(0.01))),
    "training": lambda layer: layer.train(),
    "cast": lambda layer: layer.to(BF16),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", LATER_CHANGES)
# Without these, not even a stock layer's graph sees a later hook, or in torch 2.11 a cast.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, skip_tensor_guards_with_matching_dict_tags=False)
def test_later_changes_run_the_stock_code(kind, compiled):
    (ours, stock), x = up_projections("block"), rows(3)
    run = torch.compile(lambda x: ours(x), backend="eager") if compiled else ours
    assert not torch.equal(run(x), stock(x))
    for layer in (ours, stock):
        torch.manual_seed(1)
        LATER_CHANGES[kind](layer)
    assert torch.equal(run(x), stock(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_replaced_code_runs(compiled, monkeypatch):
    (ours, stock), x = up_projections("block"), rows(3)
    run, own = torch.compile(lambda x: ours(x), backend="eager") if compiled else ours, stock(x)
    before, function = run(x), finegrained_fp8.finegrained_fp8_linear
    with monkeypatch.context() as patcher:
        patcher.setattr(finegrained_fp8, "finegrained_fp8_linear", lambda *args: function(*args) / 2)
        assert torch.equal(run(x), own / 2)
    assert torch.equal(run(x), before)


def test_gradients_run_the_stock_code():
    (ours, stock), x = up_projections("block"), rows(3)
    with torch.enable_grad():
        assert torch.equal(ours(x), stock(x))


def test_a_hub_kernel_that_loads_later_is_no_change(monkeypatch):
    ours, _ = up_projections("block")
    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", hub_kernel())
    with our_calls() as calls:
        ours(rows(3))
    assert calls == {"projection": 1}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("quantize", [False, True])
def test_unaligned_tensors_give_the_same_bits(quantize, compiled, device):
    (ours, _), x = up_projections("block", device, quantize_activations=quantize), rows(3, device)
    run, wanted = torch.compile(lambda x: ours(x), fullgraph=True, backend="aot_eager") if compiled else ours, ours(x)
    assert torch.equal(run(x), wanted)
    assert torch.equal(run(unaligned(x)), wanted)
    ours.weight.data = unaligned(ours.weight)
    assert torch.equal(run(x), wanted)


def test_a_dynamic_token_count_takes_a_graph_on_each_side_of_the_limit():
    (ours, _), backend = up_projections("block", quantize_activations=True), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: ours(x), fullgraph=True, dynamic=True, backend=backend)
    for count in (3, MAX_TOKENS, MAX_TOKENS + 1, 5):
        x = rows(count)
        assert torch.equal(compiled(x), ours(x))
    assert our_ops(backend) == [1, 0]


@pytest.mark.parametrize(("form", "quantize"), [("block", False), ("tensor static", True), ("channel", True)])
def test_decode_is_one_graph_that_runs_the_kernel(form, quantize, device, monkeypatch):
    model, stock = fp8_twins(form, device)
    patch(model, projections=True, quantize_activations=quantize)
    execute, launches = rk.ProjectionForward.execute, []
    monkeypatch.setattr(rk.ProjectionForward, "execute", lambda *a, **k: launches.append(execute(*a, **k)))
    step = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    ours, theirs = errors(model, stock, step, chunks=(4, 1, 1, 1, 1))
    assert ours <= (1.5 if quantize else 0.5) * theirs
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]
    # A CUDA graph is warmed up, captured, and then replayed without Python.
    assert len(launches) >= (5 if device == "cpu" else 3) * LINEARS
