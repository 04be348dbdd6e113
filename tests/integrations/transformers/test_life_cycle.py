"""The report, the options, undo, and all that can happen to a model after it is patched."""

import copy
import doctest
import io

import accelerate
import pytest
import torch
import transformers

from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import (
    LAYERS,
    assert_close,
    assert_same_caches,
    decode,
    new_cache,
    our_calls,
    tiny,
    tokens,
    twins,
)
from tests.support.processes import ROOT


def static_logits(model, **options):
    return decode(model, new_cache(model, "static"), **options)


def classes(model):
    return [type(module) for module in model.modules()]


def test_report(device):
    assert str(patch(tiny("smollm3", device, no_rope_layers=[1, 0]))).splitlines() == [
        "swapped 1 × model.rotary_emb: a table of its cos and sin",
        "swapped 1 × model.layers.*.self_attn: RoPE + cache write",
        "swapped 2 × model.layers.*.mlp: silu_and_mul",
        "left 1 × model.layers.*.self_attn: it does not call apply_rotary_pos_emb",
    ]


@pytest.mark.parametrize(
    ("options", "called"),
    [
        ({"rope": False}, {"gate"}),
        ({"gate": False}, {"fused", "q_weight", "k_cache"}),
        ({"qk_norm": False}, {"fused", "k_cache", "gate"}),
        ({"cache_write": False}, {"fused", "q_weight", "gate"}),
    ],
)
def test_options(options, called, device):
    model, stock = twins("qwen3", device)
    patch(model, **options)
    with our_calls() as calls:
        assert_close(static_logits(model, padded=False), static_logits(stock, padded=False))
    assert calls.keys() == called


def test_patching_changes_no_weight_mode_or_generator(device):
    model = tiny("qwen3", device, attention_dropout=0.5).train()
    before, state = model.state_dict(), torch.get_rng_state()
    values = copy.deepcopy(before)
    with torch.inference_mode(), torch.autocast(device):
        assert len(patch(model).swapped) == 2 * LAYERS + 1
    after = model.state_dict()
    assert list(after) == list(before)
    assert all(after[key].data_ptr() == before[key].data_ptr() and after[key].equal(values[key]) for key in before)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_undo_and_other_models(device):
    model, stock = twins("qwen3", device)
    wanted = static_logits(stock)
    patch(model)
    report = patch(model)
    assert len(report.swapped) == 2 * LAYERS + 1
    with our_calls() as calls:
        assert torch.equal(static_logits(stock), wanted)
        report.undo()
        report.undo()
        assert torch.equal(static_logits(model), wanted)
    assert not calls
    assert not report.swapped
    assert classes(model) == classes(stock)


def test_undo_of_a_replaced_patch_keeps_the_live_one(device):
    model = tiny("qwen3", device)
    first, second = patch(model), patch(model)
    assert not first.swapped
    first.undo()
    with our_calls() as calls:
        static_logits(model)
    assert len(second.swapped) == 2 * LAYERS + 1
    assert calls["fused"] == calls["gate"] == 4 * LAYERS


def test_a_patch_of_one_part_takes_over_that_part_alone(device):
    pair = torch.nn.ModuleList(twins("qwen3", device))
    stock_classes = classes(pair[0])
    whole, part = patch(pair), patch(pair[1], rope=False)
    assert {name[0] for name in whole.swapped} == {"0"}
    whole.undo()
    assert classes(pair[0]) == stock_classes
    with our_calls() as calls:
        static_logits(pair[1])
    assert calls == {"gate": 4 * len(part.swapped)}


def wrap_every_forward(model):
    for module in model.model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


def wrap_the_layers(model):
    for layer in model.model.layers:
        for module in (layer.self_attn, layer.mlp):
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


@pytest.mark.parametrize("then", ["undo", "patch", "deepcopy"])
@pytest.mark.parametrize("wrap", ["offload", wrap_every_forward, wrap_the_layers])
def test_a_forward_that_was_wrapped_after_the_patch_outlives_it(wrap, then, device, tmp_path):
    model, stock = twins("qwen3", device)
    report, wanted = patch(model), static_logits(stock)
    if wrap == "offload":
        parts = ["lm_head", "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0"]
        places = dict.fromkeys(parts, "cpu" if device == "cpu" else 0) | {"model.layers.1": "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    else:
        wrap(model)
    assert_close(static_logits(model), wanted)
    if then == "undo":
        report.undo()
    elif then == "patch":
        patch(model)
    else:
        model = copy.deepcopy(model)
    with our_calls() as calls:
        assert_close(static_logits(model), wanted)
    assert then == "patch" or not calls


def test_copies_and_saved_models_are_stock(device, tmp_path):
    model, stock = twins("qwen3", device)
    patch(model)
    model.save_pretrained(tmp_path)
    torch.save(model, pickled := io.BytesIO())
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device),
    ):
        assert classes(other) == classes(stock)
        assert_close(static_logits(other), static_logits(stock))
        assert patch(other).swapped == patch(model).swapped


@pytest.mark.parametrize("training", [False, True])
def test_gradients_are_the_stock_ones(training, device):
    model, stock = twins("qwen3", device, attn_implementation="eager")
    patch(model)
    with our_calls() as calls:
        for each in (model, stock):
            each.train(training)(tokens(device), labels=tokens(device)).loss.backward()
    assert not calls
    assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])


def test_autocast_runs_the_stock_code(device):
    model, stock = twins("qwen3", device)
    patch(model)
    with torch.autocast(device), torch.no_grad():
        assert torch.equal(model(tokens(device)).logits, stock(tokens(device)).logits)


def test_a_cast_model_is_right_and_can_be_patched_again(device):
    model, stock = twins("qwen3", device, torch.bfloat16)
    patch(model)
    with our_calls() as calls:
        assert_close(static_logits(model.float()), static_logits(stock.float()))
    assert not calls["fused"]
    patch(model)
    with our_calls() as calls:
        assert_close(static_logits(model), static_logits(stock))
    assert calls["fused"] == 4 * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_moved_model_is_right(first, then):
    model, stock = twins("qwen3", first)
    patch(model)
    assert_close(static_logits(model.to(then)), static_logits(stock.to(then)))


def load_other_weights(model):
    torch.manual_seed(1)
    model.load_state_dict(tiny("qwen3", model.device).state_dict(), assign=True)


def hook_a_norm(model):
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda _module, _args, result: 2 * result)


def hook_an_activation(model):
    model.model.layers[0].mlp.act_fn.register_forward_pre_hook(lambda _module, args: 2 * args[0])


def replace_modules(model):
    layer = model.model.layers[0]
    layer.self_attn.k_norm, layer.mlp.act_fn = torch.nn.Identity(), torch.nn.Tanh()


def wrap_a_projection(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj, torch.nn.Tanh())


@pytest.mark.parametrize(
    "change", [load_other_weights, hook_a_norm, hook_an_activation, replace_modules, wrap_a_projection]
)
def test_later_changes_take_effect(change, device):
    model, stock = twins("qwen3", device)
    patch(model)
    before = static_logits(model)
    change(model)
    change(stock)
    assert not torch.allclose(static_logits(model), before, atol=1e-2)
    assert_close(static_logits(model), static_logits(stock))


@torch.no_grad()
def test_recorded_outputs_are_the_stock_ones(device):
    models, recorded = twins("qwen3", device, attn_implementation="eager"), []
    patch(models[0])
    for model in models:
        kept = []
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *call, kept=kept: kept.append(call[2]))
        output = model(tokens(device), output_attentions=True, output_hidden_states=True)
        assert len(output.attentions) == LAYERS
        recorded.append([*kept, *output.attentions, *output.hidden_states])
    assert_close(*recorded)


def test_a_cache_is_shared_with_stock_code_and_reset(device):
    model, stock = twins("qwen3", device)
    patch(model)
    cache, stock_cache = new_cache(model, "static"), new_cache(stock, "static")
    wanted = decode(stock, stock_cache)
    for first, rest in ((stock, model), (model, stock)):
        cache.reset()
        assert_close(decode(first, cache, rest), wanted)
        assert_same_caches(cache, stock_cache)


def test_a_full_cache_fails_and_spills_into_no_other_sequence():
    """On a GPU the same failure is a device assert, which ends the process."""
    model = tiny("qwen3", "cpu")
    patch(model)
    cache = new_cache(model, "static", length=9)
    decode(model, cache, padded=False)
    keys = cache.layers[0].keys.clone()
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match=r"out of (range|DATA bounds)"):
        model(tokens("cpu", length=1), past_key_values=cache)
    assert torch.equal(cache.layers[0].keys, keys)


def test_a_replaced_forward_is_left(device):
    model = tiny("qwen3", device)
    layer = model.model.layers[0]
    layer.self_attn.forward, layer.mlp.forward = layer.self_attn.forward, layer.mlp.forward
    reason = "another library has replaced its forward"
    assert patch(model).left == {"model.layers.0.self_attn": reason, "model.layers.0.mlp": reason}


@pytest.mark.parametrize(("target", "reason"), [("meta", "meta device"), (torch.float64, "float64")])
def test_unserved_models_are_left(target, reason):
    report = patch(tiny("qwen3", "cpu").to(target))
    assert not report.swapped
    assert [reason in text for text in report.left.values()] == [True] * 2 * LAYERS


@pytest.mark.parametrize("value", ["Qwen/Qwen3-0.6B", torch.nn.Linear(2, 2)])
def test_not_a_model(value):
    with pytest.raises(TypeError, match="PreTrainedModel"):
        patch(value)


def test_the_manual(device):
    page = (ROOT / "docs" / "transformers.md").read_text(encoding="utf-8").replace("```", "")
    examples = doctest.DocTestParser().get_doctest(page.replace('"cuda"', f'"{device}"'), {}, "the manual", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed
