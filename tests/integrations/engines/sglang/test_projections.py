"""Projections in SGLang's real layers, and what keeps them from running."""

import pytest
import torch

from rope_kernels.integrations.engines import proxy, token_limits
from rope_kernels.integrations.sglang import report
from tests.integrations.engines import models
from tests.integrations.engines.sglang import engine
from tests.integrations.engines.sglang.layers import SLOTS, assert_same_result, construct, hidden_states, load, run
from tests.integrations.engines.sglang.test_prologue import LAYERS, UNNORMED
from tests.support.memory import assert_same_bits

# isort: split
from sglang.srt.runtime_context import get_exec, get_lora

pytestmark = pytest.mark.usefixtures("projections")

DECODE = engine.ForwardMode.DECODE
MLP = {"intermediate_size": 96, "hidden_act": "silu"}


def halve(module, args, result):
    return result / 2 if isinstance(result, torch.Tensor) else (result[0] / 2, *result[1:])


@pytest.mark.parametrize(("kind", "settings"), LAYERS + UNNORMED, ids=lambda x: x if isinstance(x, str) else "")
def test_at_decode_qkv_and_the_prologue_are_one_launch(kind, settings, ours, theirs):
    actual = _, keys, _ = run(load(construct(kind, **settings)), mode=DECODE)
    assert (set(ours), theirs, report().calls["qkv"]) == ({"projection"}, {}, (1, 0))
    assert keys.flatten(1).any(dim=1).nonzero().flatten().tolist() == sorted(SLOTS[:5].tolist())
    assert_same_result(actual, run(construct(kind, **settings), mode=DECODE))


@pytest.mark.parametrize("kind", ["qwen3.Qwen3Attention", "llama.LlamaAttention", "qwen3_moe.Qwen3MoeAttention"])
def test_a_short_prefill_keeps_k_and_v_for_its_backend(kind, ours):
    actual = run(load(construct(kind)))
    assert ours == {"projection": 2, "fused": 1}
    assert_same_result(actual, run(construct(kind)))


def test_a_backend_that_we_do_not_know_gets_k_and_v(ours):
    actual = run(load(construct()), mode=DECODE, backend=type("OtherBackend", (engine.TritonAttnBackend,), {}))
    assert ours == {"projection": 2, "fused": 1}
    assert_same_result(actual, run(construct(), mode=DECODE))


def test_a_layer_that_the_host_would_hold_up_runs_sglangs_code(monkeypatch, ours):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    monkeypatch.setattr(token_limits, "UNTIMED_LIMIT", len(SLOTS) - 1)
    actual = run(load(construct()), mode=DECODE)
    assert (ours, report().calls["eager"]) == ({}, (0, 1))
    for found, wanted in zip(actual, run(construct(), mode=DECODE), strict=True):
        assert_same_bits(found, wanted)


def test_with_no_norm_and_no_write_sglangs_rope_stays(ours, theirs):
    def keep_write(layer):
        layer.attn.allow_fused_kv_store = False

    actual = run(load(construct("llama.LlamaAttention", keep_write)), mode=DECODE)
    assert (ours, theirs) == ({"projection": 2}, {"apply_rope_inplace": 1, "store_cache": 1})
    assert_same_result(actual, run(construct("llama.LlamaAttention"), mode=DECODE))


@pytest.mark.parametrize("tokens", [7, 17])
@pytest.mark.parametrize("kind", ["llama.LlamaMLP", "qwen2.Qwen2MLP"])
def test_gate_up_and_silu_are_one_launch(kind, tokens, ours, theirs):
    layer, x = load(construct(kind, **MLP)), torch.randn(tokens, models.HIDDEN)
    actual = layer(x)
    assert (ours, theirs) == (({"projection": 2}, {}) if tokens == 7 else ({}, {"silu_and_mul": 1}))
    models.assert_close(actual, construct(kind, **MLP)(x))


def test_reloaded_weights_are_used():
    def reload(layer):
        layer.qkv_proj.weight.data.neg_()
        layer.o_proj.weight = torch.nn.Parameter(layer.o_proj.weight.flip(0))
        return layer

    layer = load(construct())
    run(layer, mode=DECODE)
    assert_same_result(run(reload(layer), mode=DECODE), run(reload(construct()), mode=DECODE))


@pytest.mark.parametrize("part", ["qkv_proj", "rotary_emb", "attn"])
def test_a_hook_on_a_fused_part_fires(part):
    results = []
    for layer in (load(construct()), construct()):
        with getattr(layer, part).register_forward_hook(halve):
            results.append(run(layer, mode=DECODE))
    assert_same_result(*results)
    assert not torch.allclose(results[0][0], run(construct(), mode=DECODE)[0], atol=0.05)


@pytest.mark.parametrize("part", ["q_norm", "k_norm"])
def test_a_hook_on_a_norm_brings_back_sglangs_code(part):
    layers = load(construct()), construct()
    for layer in layers:
        getattr(layer, part).register_forward_hook(halve)
    assert_same_bits(*(run(layer, mode=DECODE)[0] for layer in layers))
    assert report().left["layer"] == f"its {part} has a hook"


@pytest.mark.parametrize("part", ["gate_up_proj", "act_fn"])
def test_a_hook_in_an_mlp_fires(part):
    layers = load(construct("llama.LlamaMLP", **MLP)), construct("llama.LlamaMLP", **MLP)
    for layer in layers:
        getattr(layer, part).register_forward_hook(halve)
    models.assert_close(*(layer(hidden_states()) for layer in layers))
    assert report().left["layer"] == f"its {part} has a hook"


def test_sglangs_tensor_dump_sees_tensors(tmp_path):
    from sglang.srt.debug_utils.tensor_dump_forward_hook import TensorDumper

    layer, dumper = load(construct()), TensorDumper(str(tmp_path), None, 1, 0, 0)
    hooks = [part.register_forward_hook(dumper._dump_hook(name, False)) for name, part in layer.named_children()]
    run(layer, mode=DECODE)
    for hook in hooks:
        hook.remove()
    assert {"qkv_proj", "rotary_emb", "attn"} <= set(dumper._current_tensors)


def test_a_wrapped_projection_is_called(ours):
    """As LoRA wraps it, once the model has loaded."""

    class Adapted(torch.nn.Module):
        def __init__(self, base_layer):
            super().__init__()
            self.base_layer = base_layer

        def forward(self, x):
            return self.base_layer.quant_method.apply(self.base_layer, x, None) + 1, None

    layers = load(construct()), construct()
    for layer in layers:
        layer.qkv_proj = Adapted(layer.qkv_proj)
    assert_same_result(*(run(layer, mode=DECODE) for layer in layers))
    assert ours == {"projection": 2, "fused": 1}


def test_with_lora_the_report_promises_no_epilogue():
    with get_lora().override(enable_lora=True):
        layer = load(construct())
    assert report().fused["layer"].endswith("without the QKV projection (LoRA adds to its result)")
    assert_same_result(run(layer, mode=DECODE), run(construct(), mode=DECODE))


@pytest.mark.parametrize(
    "setting", [{"enable_deterministic_inference": True}, {"rl_on_policy_target": "fsdp"}], ids=str
)
def test_deterministic_inference_keeps_sglangs_bits(setting, ours):
    layer = construct()
    with get_exec().deterministic.override(**setting):
        load(layer)
    assert_same_bits(run(layer, mode=DECODE)[0], run(construct(), mode=DECODE)[0])
    assert (ours, report().fused) == ({}, {})
    assert report().left["layer"].endswith("asks for the engine's own bits")


def test_sglangs_own_fused_kernel_keeps_its_layer():
    layer = load(construct(alter=lambda layer: setattr(layer, "use_table_qk_norm_rope", True)))
    assert report().left["layer"].startswith("SGLang's own kernel")
    assert "forward" not in vars(layer)


def test_the_check_at_start_up_finds_a_release_that_rotates_otherwise(monkeypatch, lenient):
    from sglang.srt.layers.rotary_embedding import base

    rope = base.apply_rope_with_cos_sin_cache_inplace
    monkeypatch.setattr(
        base, "apply_rope_with_cos_sin_cache_inplace", lambda positions, **rest: rope(positions=positions // 2, **rest)
    )
    layer = load(construct())
    assert report().left["layer"].startswith("our Q differs")
    assert_same_result(run(layer, mode=DECODE), run(construct(), mode=DECODE))
