"""The option `norm`."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook
from transformers.models.gemma import modeling_gemma as gemma

from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import (
    LAYERS,
    assert_close,
    decode,
    kinds,
    new_cache,
    our_calls,
    our_ops,
    tiny,
    tokens,
    twins,
)
from tests.integrations.transformers.test_projections import (
    BF16,
    Halved,
    assert_decodes_as_well_as_stock,
    hook,
    replace_forward,
    rows,
    set_weight,
    unaligned,
)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

ALONE = {"rope": False, "gate": False, "norm": True}
NORMS = 2 * LAYERS + 1
LAST = "model.norm"


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def last_norms(device="cpu", model_type="llama"):
    """One that is swapped, and its stock twin."""
    models = twins(model_type, device, BF16)
    assert LAST in patch(models[0], **ALONE).swapped
    return [model.get_submodule(LAST) for model in models]


def test_it_is_off_by_default():
    assert not kinds(patch(tiny("llama", "cpu", BF16), projections=True).swapped, "norm")


@pytest.mark.parametrize(("model_type", "norms"), [("llama", NORMS), ("gemma3_text", 4 * LAYERS + 1)])
def test_every_norm_is_swapped_and_undone(model_type, norms, device):
    model, stock = twins(model_type, device)
    report = patch(model, **ALONE)
    assert (len(report.swapped), report.left) == (norms, {})
    assert type(copy.deepcopy(model).get_submodule(LAST)) is type(stock.get_submodule(LAST))
    with our_calls() as calls:
        assert_close(*(decode(each, new_cache(each, "static")) for each in (model, stock)))
        report.undo()
        assert torch.equal(model(tokens(device)).logits, stock(tokens(device)).logits)
    assert calls == {"norm": 4 * norms}


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_16_bit_models_are_as_close_to_fp32(dtype, device):
    model, stock = twins("llama", device, dtype)
    assert len(patch(model, **ALONE).swapped) == NORMS
    assert_decodes_as_well_as_stock(model, stock)


def test_heads_as_wide_as_the_hidden_size_stay_in_the_prologue():
    model, stock = twins("qwen3", "cpu", head_dim=64)
    patch(model, norm=True)
    with our_calls() as calls:
        assert_close(model(tokens("cpu")).logits, stock(tokens("cpu")).logits)
    assert (calls["norm"], calls["q_weight"]) == (NORMS, LAYERS)


class Unnamed(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda y: y, eps=1e-5):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(64, dtype=BF16)), 1e-5
        self.steps = before, after, eps

    def forward(self, x):
        before, after, eps = self.steps
        return after(nn.functional.rms_norm(before(x), (64,), self.weight, eps))


class Gated(Unnamed):
    def forward(self, x, gate=1.0):
        return super().forward(x * gate)


def changed(change):
    change(norm := Unnamed())
    return norm


REFUSALS = {
    "layer norm": (lambda: nn.LayerNorm(64, dtype=BF16), "formula"),
    "centred": (lambda: Unnamed(before=lambda x: x - x.mean(-1, keepdim=True)), "formula"),
    "in place": (lambda: Unnamed(before=lambda x: x.mul_(2), eps=4e-5), "formula"),
    "clamped": (lambda: Unnamed(after=lambda y: y.clamp(-3, 3)), "formula"),
    "another epsilon": (lambda: Unnamed(eps=1e-6), "formula"),
    "fp32 result": (lambda: Unnamed(after=lambda y: y.float()), "for torch.float32"),
    "gated": (Gated, "more than hidden states"),
    "fp32 weight": (lambda: Unnamed().float(), "tensor of torch.bfloat16"),
    "subclassed weight": (lambda: changed(set_weight(lambda x: x.as_subclass(Halved))), "not a plain"),
    "hook": (lambda: changed(hook), "has a hook"),
    "forward": (lambda: changed(replace_forward), "replaced its forward"),
    "offloaded": (lambda: Unnamed().to("meta"), "meta device"),
}


def test_a_norm_is_known_by_its_results():
    model = tiny("llama", "cpu", BF16)
    model.model.norm = Unnamed()
    assert len(patch(model, **ALONE).swapped) == NORMS


@pytest.mark.parametrize("kind", REFUSALS)
def test_other_modules_are_left(kind):
    model, (make, reason) = tiny("llama", "cpu", BF16), REFUSALS[kind]
    model.model.norm = make()
    report = patch(model, **ALONE)
    assert report.left.keys() == {LAST}
    assert reason in report.left[LAST]


def test_a_norm_outside_the_transformers_model_is_not_touched():
    report = patch(nn.Sequential(tiny("llama", "cpu", BF16), Unnamed()), **ALONE)
    assert (len(report.swapped), report.left) == (NORMS, {})


LATER_CHANGES = {
    "hook": hook,
    "forward": replace_forward,
    "epsilon": lambda norm: setattr(norm, "variance_epsilon", 0.5),
    "training": lambda norm: norm.train(),
    "cast": lambda norm: norm.float(),
    "subclassed weight": set_weight(lambda x: x.as_subclass(Halved)),
    "strided weight": set_weight(lambda x: x.repeat(2)[::2]),
    "resized": set_weight(lambda x: x[:1]),
}


@pytest.mark.parametrize("kind", LATER_CHANGES)
def test_later_changes_run_the_stock_code(kind):
    (ours, stock), x = last_norms(), rows(3)
    for norm in (ours, stock):
        LATER_CHANGES[kind](norm)
    with our_calls() as calls:
        assert torch.equal(ours(x), stock(x))
    assert not calls


@pytest.mark.parametrize(
    ("owner", "name"), [(gemma.GemmaRMSNorm, "forward"), (gemma.GemmaRMSNorm, "_norm"), (torch, "rsqrt")]
)
def test_replaced_code_runs(owner, name, monkeypatch):
    (ours, stock), x, function = last_norms(model_type="gemma"), rows(3), getattr(owner, name)
    wanted = stock(x) / 2
    with monkeypatch.context() as patcher:
        patcher.setattr(owner, name, lambda *args: function(*args) / 2)
        assert torch.equal(ours(x), wanted)
    with our_calls() as calls:
        ours(x)
    assert calls == {"norm": 1}


def test_other_modes_and_inputs_run_the_stock_code():
    (ours, stock), x = last_norms(), rows(2, 3)
    with our_calls() as calls:
        with torch.enable_grad():
            assert ours(x).requires_grad
        with torch.autocast("cpu"):
            assert torch.equal(ours(x), stock(x))
        with register_module_forward_hook(lambda *_: None):
            assert torch.equal(ours(x), stock(x))
        for other in (x.transpose(0, 1), x.as_subclass(Halved), x.float(), x[None], x[..., :1].clone()):
            assert torch.equal(ours(other), stock(other))
        assert torch.equal(ours(hidden_states=x), stock(x))
        assert torch.equal(torch.vmap(ours)(x), stock(x))
        assert "rope_kernels" not in make_fx(ours)(x).code
    assert not calls


def test_any_token_count_and_alignment_gives_the_same_bits(device):
    (ours, _), x = last_norms(device), rows(300, device=device)
    with our_calls() as calls:
        wanted = ours(x)
        assert torch.equal(ours(x[:1]), wanted[:1])
        assert ours(x[:0]).shape == (0, 64)
        ours.weight.data = unaligned(ours.weight)
        assert torch.equal(ours(unaligned(x)), wanted)
    assert calls == {"norm": 4}


def test_torch_compile_gets_the_models_own_norm(device):
    (model, stock), backend = (
        twins("llama", device, BF16, attn_implementation="eager"),
        CompileCounterWithBackend("eager"),
    )
    assert len(patch(model, **ALONE).swapped) == NORMS
    compiled, ids = torch.compile(model, fullgraph=True, backend=backend), tokens(device)
    assert torch.equal(compiled(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)
    assert our_ops(backend) == [0]
