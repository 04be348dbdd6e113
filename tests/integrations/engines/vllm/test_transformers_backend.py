"""Whole models that vLLM runs with transformers' code, against that code by itself in FP32."""

import pytest
import torch
import transformers

from rope_kernels.integrations.engines import proxy
from rope_kernels.integrations.vllm import report
from tests.integrations.engines import models
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.vllm import engine

# isort: split
from vllm.model_executor.model_loader import get_model

pytestmark = pytest.mark.usefixtures("projections")

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"rope_parameters": {**LLAMA3, "rope_theta": 1e3, "original_max_position_embeddings": 32}},
    "qwen2": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen3": {},
    "glm4": {},  # neighbours are pairs
}


def load(configure, folder, kind, **arguments):
    reference = models.save_tiny(folder, kind, **MODELS.get(kind, {})).float()
    config = configure(folder, model_impl="transformers", enforce_eager=True, in_graph=False, **arguments)
    return config, get_model(vllm_config=config), reference


def assert_as_transformers(config, model, reference, tokens):
    ids, slots = torch.randint(64, (tokens,)), torch.randperm(engine.PAGES * engine.PAGE_SIZE)[:tokens]
    engine.bind_caches(config)
    with engine.step(config, Sequence(slots, tokens), slots):
        hidden = model(ids, torch.arange(tokens))
    models.assert_close(hidden, reference.model(ids[None]).last_hidden_state[0], within=2**-5)


@pytest.mark.parametrize("tokens", [7, 40])
@pytest.mark.parametrize("kind", MODELS)
def test_every_linear_is_reached_and_attention_is_fused(kind, tokens, configure, tmp_path, ours, theirs):
    assert_as_transformers(*load(configure, tmp_path, kind), tokens)
    assert report().fused["model.layers.2.self_attn"].endswith("with the QKV projection up to 16 tokens")
    assert ours["projection" if tokens == 7 else "fused"] == (4 if tokens == 7 else 1) * 3
    assert "reshape_and_cache_flash" not in theirs
    # These two split gate and up themselves.
    assert ("model.layers.2.mlp" in report().fused) == (kind not in ("phi3", "glm4"))


def test_without_projections_the_prologue_is_still_fused(configure, tmp_path, monkeypatch, ours):
    monkeypatch.delenv("ROPE_KERNELS_ENABLE")
    assert_as_transformers(*load(configure, tmp_path, "llama"), 7)
    assert ours == {"fused": 3}


@pytest.mark.parametrize(("tokens", "launches"), [(7, {"projection": 12}), (40, {})])
def test_a_step_that_the_host_holds_up_makes_no_table(tokens, launches, configure, tmp_path, monkeypatch, ours):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    config, model, reference = load(configure, tmp_path, "llama")
    assert_as_transformers(config, model, reference, tokens)
    assert ours == launches
    angles = model.model.rotary_emb(torch.zeros(1, tokens, 8), position_ids=torch.arange(tokens)[None])
    assert hasattr(angles, "table") == bool(launches)


def test_a_hook_that_edits_the_angles_has_its_effect(configure, tmp_path, ours):
    config, model, reference = load(configure, tmp_path, "llama")
    for each in (model, reference):
        each.model.rotary_emb.register_forward_hook(lambda module, args, angles: (angles[0], -angles[1]))
    assert_as_transformers(config, model, reference, 40)
    assert not ours["fused"]


def test_a_hook_that_edits_the_angles_in_place_has_its_effect(configure, tmp_path):
    def negate(module, args, angles):
        angles[1].neg_()

    config, model, reference = load(configure, tmp_path, "llama")
    for each in (model, reference):
        each.model.rotary_emb.register_forward_hook(negate)
    assert_as_transformers(config, model, reference, 7)
    assert report().left["model.layers.0.self_attn"] == "its rotary_emb has a hook"


def test_a_norm_over_all_heads_is_left_to_the_model(configure, tmp_path):
    assert_as_transformers(*load(configure, tmp_path, "olmo2"), 7)
    assert report().left["model.layers.0.self_attn"].startswith("its forward does more")
    assert "model.layers.0.self_attn.qkv_proj" in report().fused


def test_transformers_own_models_are_as_they_were(configure, tmp_path):
    """The plugin has wrapped a function of their module."""
    load(configure, tmp_path, "llama")
    function = transformers.models.llama.modeling_llama.apply_rotary_pos_emb
    assert function.rope_kernels_defers
    (q, k), (cos, sin) = torch.randn(2, 1, 3, 9, 8), torch.randn(2, 1, 9, 8)
    for found, x in zip(function(q, k, cos, sin), (q, k), strict=True):
        assert torch.equal(found, x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin)
