"""SGLang's real layers with FP8 weights, each held to its float64 result and to SGLang's own distance from that."""

import pytest
import torch

from rope_kernels.integrations.sglang import report
from tests.integrations.engines import fp8_checkpoints, models
from tests.integrations.engines.models import HIDDEN
from tests.integrations.engines.sglang import engine
from tests.integrations.engines.sglang.layers import DEFAULTS, assert_same_result, construct, load, run
from tests.support.memory import assert_same_bits

# isort: split
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.models.llama import LlamaAttention, LlamaMLP
from sglang.srt.models.qwen3 import Qwen3Attention

pytestmark = pytest.mark.usefixtures("projections")

MLP = {"intermediate_size": 256, "hidden_act": "silu"}
FORMS = ["tensor", "static", "block"]  # SGLang gives each row the scale of a tensor, so those are the channel's path
each_form = pytest.mark.parametrize("form", FORMS)


def quantized(kind, form, alter=None, **settings):
    """A layer as SGLang leaves it after loading, and the same in BF16 with the values that its codes stand for."""
    config = {key: value for key, value in fp8_checkpoints.CONFIGS[form].items() if key != "quant_method"}
    layer = models.construct(kind, **DEFAULTS | settings, quant_config=Fp8Config(True, **config))
    plain = construct(kind, **settings)
    for name, part in layer.named_children():
        source = getattr(plain, name)
        if isinstance(part, RMSNorm):
            part.weight.data.copy_(source.weight)
        elif isinstance(part, LinearBase):
            tensors, source.weight.data[:] = fp8_checkpoints.stored(form, source.weight.data.float())
            for key, tensor in tensors.items():
                getattr(part, key).data.copy_(tensor)
            part.quant_method.process_weights_after_loading(part)
    if alter:
        alter(layer)
    return layer, plain


def error(actual, exact):
    return (actual.double() - exact.double()).norm() / exact.double().norm()


@each_form
@pytest.mark.parametrize("kind", [Qwen3Attention, LlamaAttention])
def test_attention_has_two_projections_and_is_closer_to_exact(kind, form, ours, theirs):
    layer, plain = quantized(kind, form)
    stock, exact = (run(each, mode=engine.ForwardMode.DECODE) for each in (layer, plain))
    theirs.clear()
    actual = run(load(layer), mode=engine.ForwardMode.DECODE)
    assert (ours, theirs) == ({"projection": 2}, {})
    assert_same_result(actual, exact)
    assert error(actual[0], exact[0]) < error(stock[0], exact[0]) < 0.1


@each_form
@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize(("tokens", "launches"), [(7, {"projection": 2}), (40, {"norm": 1, "activation": 1})])
def test_the_norm_and_the_gate_quantize_for_the_next_layer(form, tokens, launches, ours, theirs):
    (layer, plain), norm = quantized(LlamaMLP, form, **MLP), models.randomize(RMSNorm(HIDDEN))
    x, residual = torch.randn(2, tokens, HIDDEN, generator=torch.Generator().manual_seed(0))
    normed, total = norm.forward_native(x.clone(), residual.clone())
    stock, exact = layer(normed), plain(normed)
    load(norm).fuse_input_quant(load(layer).gate_up_proj)
    theirs.clear()
    normed, residual = norm(x, residual)
    assert error(layer(normed), exact) < 1.1 * error(stock, exact) < 0.1
    assert_same_bits(residual, total)
    assert ours == {"norm": 1, **launches}
    assert set(theirs) <= {"fp8_scaled_mm", "w8a8_block_fp8_matmul_deepgemm"}
    assert report().fused["ModuleDict.layer"].endswith("and the quantizer of down_proj")


@each_form
def test_outside_a_graph_many_tokens_run_sglangs_code(form, ours):
    (layer, _), x = quantized(LlamaMLP, form, **MLP), torch.randn(40, HIDDEN)
    stock = layer(x)
    assert_same_bits(load(layer)(x), stock)
    assert ours == {}


@pytest.mark.usefixtures("capturing")
def test_a_hook_on_the_down_projection_sees_values():
    (layer, plain), x, seen = quantized(LlamaMLP, "tensor", **MLP), torch.randn(7, HIDDEN), []
    load(layer).down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    models.assert_close(layer(x), plain(x))
    assert (seen, report().left["layer"]) == ([torch.bfloat16], "its down_proj has a hook")


def test_a_weight_that_is_swapped_for_a_slice_runs_sglangs_code(ours):
    (layer, plain), x = quantized(LlamaMLP, "block", **MLP), torch.randn(4, 128)
    down = load(layer).down_proj
    down.weight.data, down.weight_scale_inv.data = down.weight[:, :128].contiguous(), down.weight_scale_inv[:, :1]
    assert error(down(x)[0], x @ plain.down_proj.weight[:, :128].T) < 0.05
    assert ours == {}


@pytest.mark.parametrize(
    ("form", "name", "value", "reason"),
    [
        ("tensor", "use_marlin", True, "its FP8 method has use_marlin set"),
        ("block", "w8a8_block_fp8_linear", print, "it runs print on blocks of [128, 128]"),
        ("block", "weight_block_size", [32, 32], "it runs deepgemm_w8a8_block_fp8_linear_with_fallback on blocks of"),
    ],
)
def test_another_form_keeps_sglangs_gemm(form, name, value, reason):
    load(quantized(LlamaMLP, form, lambda layer: setattr(layer.down_proj.quant_method, name, value), **MLP)[0])
    assert [report().left[each][: len(reason)] for each in ("layer", "layer.down_proj")] == [reason] * 2
    assert report().fused == {"layer.gate_up_proj": "an FP8 projection up to 16 tokens"}
