"""Builds any model's attention layer at one small geometry, from whichever arguments its constructor names."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from benchmark.engines.models import Model

HEADS, KV_HEADS, HEAD_DIM, POSITIONS = 4, 2, 64, 256
HIDDEN = HEADS * HEAD_DIM
SETTINGS = {
    "hidden_size": HIDDEN,
    "num_heads": HEADS,
    "num_attention_heads": HEADS,
    "num_kv_heads": KV_HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position": POSITIONS,
    "max_position_embeddings": POSITIONS,
    "rms_norm_eps": 1e-3,
    "num_hidden_layers": 2,
}


def construct(kind, **settings):
    """Settings that the constructor does not name reach it in its `config`."""
    settings = {**SETTINGS, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}, **settings}
    config = PreTrainedConfig()
    vars(config).update(settings)
    parameters = inspect.signature(kind.__init__).parameters
    return kind(**{name: value for name, value in {**settings, "config": config}.items() if name in parameters})


def randomize(layer):
    """Norm weights far from one and from each other, so that a norm that is dropped or mixed up shows."""
    for weight in layer.parameters():
        draw(weight)
    return layer


def draw(weight):
    weight.data.normal_(0, weight.shape[-1] ** -0.5) if weight.dim() == 2 else weight.data.uniform_(0.25, 1.25)


def assert_close(actual, expected, within=2**-6):
    """Row by row. The engines round several times where we round once, each time by up to 2**-9."""
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    assert expected.any()
    error = torch.linalg.vector_norm(actual - expected, dim=1)
    assert (error <= within * torch.linalg.vector_norm(expected, dim=1)).all(), f"off by up to {error.max():.3g}"


def save_tiny(folder, model_type="qwen3", **settings):
    """Three layers, since vLLM compiles the first and the last apart from the rest."""
    geometry = {key: SETTINGS[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")}
    geometry |= {"num_hidden_layers": 3, "intermediate_size": 128, "vocab_size": 64, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **geometry | settings))
    randomize(model).bfloat16().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def tiny_benchmark_model(name):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Model.parse(f"{name},layers=2").config
    if "num_experts" in config:
        sizes |= {"num_experts": 16, "moe_intermediate_size": 64}
    return Model(name, config | sizes | {"head_dim": 64, "vocab_size": 1000, "pad_token_id": None})
