"""Weights and results that are not aligned to 16 bytes."""

import pytest
import torch
import transformers

from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import LAYERS, assert_close, decode, new_cache, our_calls, tiny, twins

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def move_to_one_buffer(model):
    """From its element 1."""
    parameters = list(model.parameters())
    flat = torch.cat([parameters[0].new_zeros(1), *(parameter.detach().flatten() for parameter in parameters)])
    for parameter, part in zip(parameters, flat[1:].split([each.numel() for each in parameters]), strict=True):
        parameter.data = part.view_as(parameter)


def shift_the_keys(model):
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda _module, _args, k: torch.cat([k[..., :1], k], -1)[..., 1:])


def assert_fused_as_stock(model, stock):
    with our_calls() as calls:
        assert_close(decode(model, new_cache(model, "static")), decode(stock, new_cache(stock, "static")))
    assert calls["q_weight"] >= 4 * LAYERS


@pytest.mark.parametrize("misalign", [move_to_one_buffer, shift_the_keys])
def test_before_the_patch(misalign, device):
    model, stock = twins("qwen3", device)
    misalign(model)
    assert patch(model).swapped["model.layers.0.self_attn"] == "QK-norm + RoPE + cache write"
    assert_fused_as_stock(model, stock)


@pytest.mark.parametrize("misalign", [move_to_one_buffer, shift_the_keys])
def test_after_the_patch(misalign, device):
    model, stock = twins("qwen3", device)
    patch(model)
    misalign(model)
    assert_fused_as_stock(model, stock)


def test_after_compilation(device):
    model, stock = twins("qwen3", device)
    patch(model)
    step, chunks = torch.compile(model, fullgraph=True, backend="aot_eager"), (4, 1, 1)
    decode(model, new_cache(model, "static"), step, chunks=chunks)
    move_to_one_buffer(model)
    wanted = decode(stock, new_cache(stock, "static"), chunks=chunks)
    assert_close(decode(model, new_cache(model, "static"), step, chunks=chunks), wanted)


def test_a_strided_norm_weight(device):
    model, stock = twins("qwen3", device)
    patch(model)
    weight = model.model.layers[0].self_attn.q_norm.weight
    weight.data = weight.data.repeat_interleave(2)[::2]
    assert_close(decode(model, new_cache(model, "static")), decode(stock, new_cache(stock, "static")))


def test_the_report_says_how_to_align_projections(device):
    model = tiny("llama", device, torch.bfloat16, intermediate_size=128, num_key_value_heads=4)
    move_to_one_buffer(model)
    report = patch(model, projections=True)
    assert ["clone them" in reason for reason in report.left.values()] == [True] * 7 * LAYERS
    assert decode(model, new_cache(model, "static")).isfinite().all()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    assert not patch(model, projections=True).left


@pytest.mark.network
def test_smollm2_as_it_is_mapped_from_its_file():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert all("clone them" in reason for reason in patch(model, projections=True).left.values())
    with our_calls() as calls:
        assert decode(model, new_cache(model, "static"), chunks=(4,)).isfinite().all()
    assert calls["fused"] == model.config.num_hidden_layers
