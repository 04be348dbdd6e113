"""Eager models on a host that holds up every step of more than 16 tokens."""

from unittest import mock

import pytest
import torch

from rope_kernels.integrations.engines import fallbacks, proxy, token_limits
from rope_kernels.integrations.engines.eager_steps import EagerSwitch
from rope_kernels.integrations.vllm import report
from tests.integrations.engines import models
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.vllm import engine

# isort: split
from vllm.model_executor.model_loader import get_model

from rope_kernels.integrations.vllm import attention

pytestmark = pytest.mark.usefixtures("projections")
FEW, MANY, LAYERS = 7, 40, 3


@pytest.fixture(params=[("qwen3", "vllm"), ("llama", "transformers")], ids="-".join)
def model_step(request, configure, tmp_path, monkeypatch):
    """A model, and a function that steps it as vLLM's runner does and compares it with transformers' in FP32."""
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    kind, implementation = request.param
    reference = models.save_tiny(tmp_path, kind).float()
    config = configure(tmp_path, model_impl=implementation, enforce_eager=True, in_graph=False)
    model = get_model(vllm_config=config)

    def step(tokens):
        ids, positions = torch.randint(64, (tokens,)), torch.arange(tokens)
        engine.bind_caches(config)
        with engine.step(config, Sequence(positions, tokens), positions):
            hidden = model(input_ids=ids, positions=positions)
        models.assert_close(hidden, reference.model(ids[None]).last_hidden_state[0], within=2**-5)

    return model, step


def test_such_a_step_enters_no_fused_layer_and_a_short_one_does_again(model_step, ours):
    _, step = model_step
    before = report()
    with mock.patch.object(proxy.FusedLayer, "current_function", side_effect=AssertionError):
        step(MANY)
        step(MANY)
    assert (ours, report().calls) == ({}, {"eager": (0, 4 * LAYERS)})
    assert (report().fused, report().left) == (before.fused, before.left)
    step(FEW)
    assert ours == {"projection": 4 * LAYERS}
    assert report().calls["qkv"].served == report().calls["gate_up"].served == LAYERS


@pytest.mark.parametrize(("tokens_before", "stays_fused"), [(FEW, True), (MANY, False)])
def test_a_wrapper_of_a_layers_forward_runs_in_every_step(tokens_before, stays_fused, model_step):
    model, step = model_step
    step(tokens_before)
    layer = model.model.layers[1].self_attn
    layer.forward = wrapper = mock.Mock(wraps=layer.forward)
    served, passed_on = fallbacks.served["qkv"], fallbacks.passed_on["eager"]
    for tokens in (MANY, FEW, MANY):
        step(tokens)
    assert wrapper.call_count == 3
    assert fallbacks.passed_on["eager"] - passed_on == 4 * LAYERS
    assert fallbacks.served["qkv"] - served == (LAYERS if stays_fused else LAYERS - 1)
    assert report().left.get("model.layers.1.self_attn") == (None if stays_fused else "its forward has been replaced")


@pytest.mark.parametrize(("longest_step", "is_fused"), [(199, False), (200, True)])
def test_by_default_only_the_attention_of_long_steps_is_fused(longest_step, is_fused, configure, monkeypatch):
    monkeypatch.delenv("ROPE_KERNELS_ENABLE")
    monkeypatch.setattr(token_limits, "TIMED_GPUS", ("cpu",))
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    monkeypatch.setattr(attention, "gpu_bound_tokens", lambda *_: 200)
    limits = {"max_num_batched_tokens": longest_step, "max_num_seqs": 8}
    model = get_model(vllm_config=configure(enforce_eager=True, in_graph=False, **limits))
    assert {name.rpartition(".")[2] for name in report().fused} == ({"self_attn"} if is_fused else set())
    assert report().left["model.layers.0.mlp"].startswith("an eager step waits for the host")
    assert EagerSwitch(model).host_bound == range(1, 200 * is_fused)
    assert len(model._forward_pre_hooks) == is_fused


def test_fp8_layers_wait_for_twice_the_tokens(configure, monkeypatch):
    monkeypatch.delenv("ROPE_KERNELS_ENABLE")
    monkeypatch.setattr(token_limits, "GPU_BOUND_PRODUCTS", 100 * 2 * models.HIDDEN**2)
    model = get_model(vllm_config=configure(enforce_eager=True, in_graph=False, quantization="fp8"))
    assert EagerSwitch(model).host_bound == range(1, 200)


def test_projections_are_set_aside_from_one_token_where_attention_has_none(configure, monkeypatch, ours):
    monkeypatch.setattr(attention, "token_limit", mock.Mock(side_effect=fallbacks.Unsupported("it gains nothing")))
    config, positions = configure(enforce_eager=True, in_graph=False), torch.arange(FEW)
    model = get_model(vllm_config=config)
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    engine.bind_caches(config)
    with engine.step(config, Sequence(positions, FEW), positions):
        model(input_ids=positions, positions=positions)
    assert (ours, report().calls) == ({}, {"eager": (0, 2 * LAYERS)})
    for name, text in report().fused.items():
        assert text.endswith("in CUDA graphs only") != name.endswith("self_attn")


@pytest.mark.parametrize("compilation", [{}, {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}], ids=str)
def test_a_model_with_graphs_is_not_switched(compilation, configure):
    model = get_model(vllm_config=configure(compilation_config=compilation))
    assert report().fused
    assert not model._forward_pre_hooks
