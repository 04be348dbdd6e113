"""Wherever anything could see the difference vLLM's own code runs, and the report says why."""

from functools import partial
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.engines import calls
from rope_kernels.integrations.engines.fallbacks import PluginError
from rope_kernels.integrations.vllm import report
from tests.integrations.engines import models
from tests.integrations.engines.vllm.layers import assert_as_vllm, build, construct, hidden_states, load, run
from tests.integrations.engines.vllm.test_projections import MLP
from tests.support.memory import assert_same_bits

# isort: split
from vllm.model_executor.layers import activation, layernorm, rotary_embedding
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from rope_kernels.integrations.vllm import attention_check

pytestmark = pytest.mark.usefixtures("projections")


def halve(module, args, result):
    return result / 2 if isinstance(result, torch.Tensor) else (result[0] / 2, *result[1:])


def assert_vllms_bits(config, layer):
    for actual, expected in zip(run(config, layer), run(config, layer, swapped=False), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("part", ["q_norm", "k_norm", "rotary_emb", "attn"])
@pytest.mark.parametrize("kind", ["forward", "pre"])
def test_a_hook_on_a_fused_part_fires(part, kind, configure):
    config = configure()
    layer = build(config)
    before, module = run(config, layer)[0], getattr(layer, part)
    if kind == "forward":
        hook = module.register_forward_hook(halve)
    else:
        hook = module.register_forward_pre_hook(lambda _, args: (*args[:-1], -args[-1]))
    with hook:
        assert report().left["layer"] == f"its {part} has a hook"
        assert not torch.allclose(run(config, layer)[0], before, atol=0.05)
        assert_vllms_bits(config, layer)
    assert_same_bits(run(config, layer)[0], before)
    assert "layer" in report().fused


def test_a_hook_on_the_qkv_projection_fires_before_our_prologue(configure, ours):
    config = configure()
    layer = build(config)
    layer.qkv_proj.register_forward_hook(halve)
    assert_as_vllm(config, layer)
    assert (ours["fused"], report().fused["layer"]) == (1, "norm + RoPE + KV write in one launch")


@pytest.mark.parametrize("part", ["gate_up_proj", "act_fn"])
def test_a_hook_in_an_mlp_fires(part, configure):
    layer = build(configure(), "qwen3.Qwen3MLP", **MLP)
    getattr(layer, part).register_forward_hook(halve)
    assert_same_bits(layer(hidden_states()), type(layer).forward(layer, hidden_states()))
    assert report().left["layer"] == f"its {part} has a hook"


def test_a_hook_on_every_module_fires(configure):
    config, seen = configure(), []
    layer = build(config)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        run(config, layer)
    assert {layer.qkv_proj, layer.q_norm, layer.rotary_emb, layer.attn} <= set(seen)


def test_a_class_whose_forward_is_replaced_later_runs_the_new_one(configure, monkeypatch):
    config, forward = configure(), Qwen3Attention.forward
    layer = build(config)
    monkeypatch.setattr(
        Qwen3Attention, "forward", lambda self, positions, hidden_states: -forward(self, positions, hidden_states)
    )
    assert_vllms_bits(config, layer)
    assert report().left["layer"] == "its class's forward has been replaced"


def test_a_cache_that_vllm_refuses_gets_its_error(configure, lenient):
    config = configure(kv_cache_dtype="fp8_e5m2", attention_backend="TRITON_ATTN")
    layer = build(config)
    assert "AssertionError" in report().left["layer"]
    with pytest.raises(AssertionError):
        run(config, layer)


def test_batch_invariance_keeps_vllms_bits(configure, monkeypatch, ours):
    from vllm import envs

    config = configure()
    with monkeypatch.context() as patches:
        patches.setattr(envs, "VLLM_BATCH_INVARIANT", True, raising=False)
        layer = build(config)
    run(config, layer)
    activation.SiluAndMul().forward_cuda(hidden_states())
    assert (ours, report().fused) == ({}, {})
    assert set(report().left.values()) == {"VLLM_BATCH_INVARIANT asks for the engine's own bits"}


def test_a_device_that_cannot_run_the_op_leaves_the_layer_unfused(configure, monkeypatch, lenient, ours):
    def prepare(op, device):
        raise rk.checks.errors.DeviceError("FP8 needs sm_89 or later, got sm_80")

    config = configure(kv_cache_dtype="fp8")
    monkeypatch.setattr(calls, "_prepare", calls.cache(calls._prepare.__wrapped__))
    monkeypatch.setattr(rk.FusedRoPEForward, "prepare", prepare)
    layer = build(config)
    assert report().left["layer"] == "FP8 needs sm_89 or later, got sm_80"
    assert_vllms_bits(config, layer)
    assert not ours["fused"]


def swap_k_and_v(write):
    return lambda impl, attn, key, value, *rest: write(impl, attn, value, key, *rest)


NEXT_RELEASES = {
    "K": (FlashAttentionImpl, "do_kv_cache_update", swap_k_and_v),
    "Q": (layernorm.RMSNorm, "forward_native", lambda norm: lambda self, x: 1.05 * norm(self, x)),
    "Q ": (
        rotary_embedding.RotaryEmbedding,
        "forward_native",
        lambda rope: lambda self, at, *x: rope(self, at // 2, *x),
    ),
}


@pytest.mark.parametrize("differs", NEXT_RELEASES, ids=["write", "norm", "rope"])
@pytest.mark.parametrize("mode", ["1", "strict"])
def test_the_check_at_start_up_finds_a_release_that_computes_otherwise(differs, mode, configure, monkeypatch, caplog):
    config, (owner, name, change) = configure(), NEXT_RELEASES[differs]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    monkeypatch.setenv("ROPE_KERNELS_PLUGIN", mode)
    if mode == "strict":
        with pytest.raises(PluginError, match=f"our {differs.strip()} differs"):
            build(config)
    else:
        assert_vllms_bits(config, build(config))
        (warning,) = [record.getMessage() for record in caplog.records if record.name == "rope_kernels"]
        assert f"our {differs.strip()} differs from the engine's" in warning


def test_a_fault_of_ours_is_not_taken_for_a_refusal(configure, monkeypatch, lenient):
    def fail(*_, **__):
        raise ValueError("a bug")

    config = configure()
    layer = build(config)
    monkeypatch.setattr(rk.ProjectionForward, "execute", fail)
    with pytest.raises(ValueError, match="a bug"):
        run(config, layer)


def test_context_parallelism_is_left_alone(configure):
    config = configure()
    build(config, alter=lambda _: setattr(config.parallel_config, "decode_context_parallel_size", 2))
    assert report().left["layer"].startswith("with context parallelism")


def test_a_draft_model_has_entries_of_its_own(configure):
    config = configure()
    layers = [build(config, prefix=f"layers.{index}.self_attn") for index in range(2)]
    assert {"layer", "Model.layer"} <= set(report().fused)
    assert_as_vllm(config, layers[1])


def load_three_layers(config, alter=lambda layers: None):
    layers = [construct(config, Qwen3Attention, prefix=f"layers.{index}.self_attn").layer for index in range(3)]
    alter(model := models.randomize(torch.nn.ModuleList(layers)))
    return load(config, model)


def test_layers_of_one_kind_share_a_check(configure):
    with mock.patch.object(attention_check, "_run", wraps=attention_check._run) as runs:
        layers = load_three_layers(configure())
    assert {call.args[0] for call in runs.call_args_list} == {layers[0]}
    assert {"0", "1", "2"} <= set(report().fused)


def double_the_norm(layer):
    layer.k_norm._forward_method = lambda x: 2 * layer.k_norm.forward_native(x)


def write_otherwise(layer):
    layer.attn.impl.do_kv_cache_update = partial(swap_k_and_v(FlashAttentionImpl.do_kv_cache_update), layer.attn.impl)


@pytest.mark.parametrize("alter", [double_the_norm, write_otherwise])
def test_a_layer_that_differs_has_a_check_of_its_own(alter, configure, lenient):
    load_three_layers(configure(), lambda layers: alter(layers[2]))
    assert report().left["2"].startswith("our K differs")
    assert {"0", "1"} <= set(report().fused)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_check_that_could_not_have_failed_counts_for_no_other_layer(value, configure, monkeypatch, lenient):
    owner, name, change = NEXT_RELEASES["K"]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    load_three_layers(configure(), lambda layers: layers[0].qkv_proj.weight.data.fill_(value))
    assert [report().left[name].startswith("our K differs") for name in "12"] == [True, True]
