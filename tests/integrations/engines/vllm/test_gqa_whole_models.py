"""Whole models of the most-served kinds, small and with dense MLPs, as vLLM loads and compiles them."""

import json

import pytest
import torch

from rope_kernels.integrations.vllm import plugin, report
from tests.integrations.engines import models
from tests.integrations.engines.vllm import engine, gqa_layers  # noqa: F401, for its stand-ins

# isort: split
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import dummy_loader, get_model
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

pytestmark = pytest.mark.usefixtures("projections")

_SMALL = {
    "hidden_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2,
    "intermediate_size": 128, "vocab_size": 64, "max_position_embeddings": 256, "dtype": "bfloat16",
    "hidden_act": "silu",
}  # fmt: skip
_NEXT = {"head_dim": 256, "mlp_only_layers": [0, 1], "num_experts": 0}
_MIMO = {"head_dim": 192, "v_head_dim": 128, "attention_value_scale": 0.707, "partial_rotary_factor": 0.334}
_MIMO |= {"hybrid_layer_pattern": [0, 0], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5}
_MAMBA = {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8, "mamba_head_dim": 64}
CONFIGS = {
    "GptOssForCausalLM": {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "Gemma4ForCausalLM": {"model_type": "gemma4_text", "head_dim": 256, "hidden_size_per_layer_input": 0},
    "NemotronHForCausalLM": {"model_type": "nemotron_h", "head_dim": 128, **_MAMBA},
    "Qwen3NextForCausalLM": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        **_NEXT,
    },
    "MiMoV2FlashForCausalLM": {"model_type": "mimo_v2_flash", **_MIMO},
}


@pytest.fixture(autouse=True)
def _seeded_and_dense(monkeypatch):
    def draw(loader, model, *_):
        torch.manual_seed(0)
        models.randomize(model)

    monkeypatch.setattr(dummy_loader.DummyModelLoader, "load_weights", draw)
    monkeypatch.setattr(Qwen3NextForCausalLM, "set_moe_parameters", lambda _: None)


def save(folder, architecture, **settings):
    config = {**_SMALL, "architectures": [architecture], **CONFIGS[architecture], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("architecture", CONFIGS)
def test_attention_every_linear_and_every_residual_norm_is_ours(architecture, configure, tmp_path):
    config = configure(save(tmp_path, architecture), load_format="dummy")
    modules, (fused, left) = dict(get_model(vllm_config=config).named_modules()), (report().fused, report().left)
    # A recurrent layer keeps its convolution's weight in a linear layer.
    linears = {name for name, each in modules.items() if isinstance(each, LinearBase) and "conv1d" not in name}
    assert linears <= set(fused)
    assert [name for name in left if "conv1d" not in name] == []
    attending = sum(isinstance(each, Attention) for each in modules.values())
    assert sum("KV write in one launch" in each for each in fused.values()) == attending
    # An engine that compiles nothing has its norm's kernel swapped instead.
    if config.compilation_config.mode:
        assert sum(each.startswith("add + norm") for each in fused.values()) > attending


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_model_has_its_gate_both_ways(configure, tmp_path, monkeypatch, ours, theirs):
    """The prompt is in a graph that has vLLM's code, and each further token in one that has ours."""
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    folder, logits = save(tmp_path, "Qwen3NextForCausalLM", layer_types=["full_attention"] * 2), []
    configure(in_graph=False)  # which loads the plugin
    for parts in (plugin.installed, []):
        monkeypatch.setattr(plugin, "installed", parts)
        with engine.configured(folder, load_format="dummy", enforce_eager=not parts) as config:
            logits.append(engine.generate(config, list(range(1, 36)) * 2, 4, forced=7)[1])
        if parts:
            assert (ours["projection"], theirs["split_gated"], theirs["reshape_and_cache_flash"]) == (4 * 2 * 3, 2, 2)
    models.assert_close(*logits, within=2**-5)  # of two layers
