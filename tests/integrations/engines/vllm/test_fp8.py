"""Whole FP8 models from checkpoints, each held to its FP32 model and to vLLM's own distance from that."""

import pytest
import torch

from benchmark.engines.accuracy import distance
from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.vllm import plugin, report
from tests.integrations.engines import formulas, fp8_checkpoints, models
from tests.integrations.engines.vllm import engine
from tests.integrations.engines.vllm.layers import load
from tests.integrations.engines.vllm.test_models import ALWAYS_GPU_BOUND, serve

# isort: split
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.model_loader import get_model

pytestmark = pytest.mark.usefixtures("projections")

LAYERS, COUNT, FORCED = 3, 6, 7
SHORT, LONG = [3, 1, 4, 1, 5], list(range(1, 36)) * 2
each_form = pytest.mark.parametrize("form", fp8_checkpoints.CONFIGS)


def error(exact, prompt, logits):
    with torch.no_grad():
        wanted = exact(torch.tensor([prompt + [FORCED] * (COUNT - 1)])).logits[0, -COUNT:]
    return distance(torch.as_tensor(logits).float().numpy(), wanted.numpy())[0]


@pytest.fixture
def eager_errors(configure, tmp_path, monkeypatch, ours, theirs):
    """vLLM's own distance from FP32, and then ours. The launches that are counted are those with the plugin."""

    configure(in_graph=False)  # which loads the plugin

    def run(form, prompt, model_type="qwen3", **settings):
        exact, errors = fp8_checkpoints.save_tiny(tmp_path, form, model_type, **settings), []
        for parts in ([], plugin.installed):
            monkeypatch.setattr(plugin, "installed", parts)
            ours.clear(), theirs.clear()
            with engine.configured(tmp_path, enforce_eager=True) as config:
                errors.append(error(exact, prompt, engine.generate(config, prompt, COUNT, FORCED)[1]))
        return errors

    return run


@each_form
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen3", {}), ("llama", {"mlp_bias": True, "attention_bias": True})]
)
def test_few_tokens_have_four_projections_and_are_closer_to_fp32(form, model_type, settings, eager_errors, ours):
    off, on = eager_errors(form, SHORT, model_type, **settings)
    assert on < off < 0.15
    assert ours["projection"] == 4 * LAYERS * COUNT


@each_form
def test_with_the_switch_every_input_is_quantized_as_vllm_would(form, eager_errors, ours, monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_DISABLE", "finer_inputs")
    monkeypatch.setattr(projections, "_may_quantize_less", projections._may_quantize_less.__wrapped__)
    formats, project = set(), projections.projection_op
    monkeypatch.setattr(
        projections, "projection_op", lambda *key: formats.add(key[1] == key[0].x_format) or project(*key)
    )
    off, on = eager_errors(form, SHORT)
    assert (formats, ours["projection"]) == ({True}, 4 * LAYERS * COUNT)
    assert on == pytest.approx(off, rel=0.3)


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda layer: setattr(layer, "input_scale_ub", torch.ones(1)), "its input's scales have an upper bound"),
        (lambda layer: setattr(layer.quant_method, "fp8_linear", object()), "it runs object"),
        (
            lambda layer: setattr(layer, "output_partition_sizes", [250]),
            "its weight is padded, or too narrow for the engine's usual GEMM",
        ),
        (
            lambda layer: setattr(layer.weight_scale, "data", layer.weight_scale.bfloat16()),
            "its weight is torch.float8_e4m3fn, with scales of torch.bfloat16",
        ),
        (
            lambda layer: setattr(layer.quant_method.fp8_linear.quant_fp8, "group_shape", (-1, -1)),
            "its input has dynamic scales for groups of (-1, -1)",
        ),
    ],
)
def test_another_form_keeps_vllms_gemm_and_gets_the_rest(alter, reason, configure, tmp_path, monkeypatch):
    fp8_checkpoints.save_tiny(tmp_path, "tensor")
    config = configure(tmp_path)
    with monkeypatch.context() as patches:
        patches.setattr(plugin, "visit", lambda *_: "")
        model = get_model(vllm_config=config)
    alter(model.model.layers[0].self_attn.o_proj)
    load(config, model)
    assert report().left == {"model.layers.0.self_attn.o_proj": reason}
    assert {"model.layers.0.self_attn", "model.layers.0.mlp", "model.norm"} <= set(report().fused)


@pytest.fixture
def layer_by_channel(configure, tmp_path):
    fp8_checkpoints.save_tiny(tmp_path, "channel")
    return get_model(vllm_config=configure(tmp_path, enforce_eager=True)).model.layers[0]


def test_an_input_that_vllm_has_quantized_runs_its_code(layer_by_channel):
    mlp, x = layer_by_channel.mlp, torch.randn(4, models.HIDDEN)
    codes, scales = formulas.quantize_groups(x, models.HIDDEN)
    quantized = QuantizedActivation(codes, scales, x.dtype, x.shape, mlp.gate_up_proj._input_quant_key)
    models.assert_close(mlp(quantized), mlp(formulas.dequantize(codes, scales).to(x.dtype)), within=2**-4)
    assert report().calls["gate_up"] == (1, 0)
    assert report().fused["model.layers.0.mlp"].endswith("but not where its input arrives quantized")


def test_and_so_does_one_of_another_dtype(layer_by_channel):
    layer, x = layer_by_channel.self_attn.o_proj, torch.randn(4, models.HIDDEN)
    models.assert_close(layer(x.float())[0], layer(x)[0], within=2**-4)
    assert report().calls["linear"] == (1, 0)


COMPILED = [("qwen3", form) for form in fp8_checkpoints.CONFIGS] + [("llama", "static")]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each model's FP32 form, and its runs with the plugin off and on. Its prompt has the graph of long prefills."""
    exact, runs = {}, {}
    for model_type, form in COMPILED:
        folder, name = tmp_path_factory.mktemp(form), f"{model_type} {form}"
        exact[name] = fp8_checkpoints.save_tiny(folder, form, model_type)
        runs[name] = {"model": str(folder), "prompt": LONG, "count": COUNT, "forced": FORCED}
    cache = tmp_path_factory.mktemp("vllm")
    return exact, serve(False, cache, runs), serve(True, cache, runs, ALWAYS_GPU_BOUND), runs, cache


@pytest.mark.parametrize("name", [" ".join(each) for each in COMPILED])
def test_a_compiled_model_has_our_norm_and_quantizers_at_any_number_of_tokens(name, compiled):
    exact, off, on = (each[name] for each in compiled[:3])
    # The pass that measures memory and the prompt are past the limit. In the first, we quantize attention's result too.
    launches = {"projection": 4 * (COUNT - 1), "norm": 2 * (COUNT + 1), "fused": 2, "activation": 3}
    assert on["ours"] == {op: count * LAYERS for op, count in launches.items()}
    assert on["not_built"] == []
    assert on["theirs"].pop("cutlass_scaled_mm") == 2 * 4 * LAYERS
    assert on["theirs"] == ({"per_token_group_fp8_quant": LAYERS} if "block" in name else {})
    assert error(exact, LONG, on["logits"]) < 1.1 * error(exact, LONG, off["logits"]) < 0.15


def test_a_prompt_that_the_host_holds_up_runs_vllms_code(compiled):
    exact, off, _, runs, cache = compiled
    on = serve(True, cache / "host", {"run": runs["qwen3 block"]})["run"]
    assert (on["ours"]["norm"], on["ours"]["fused"]) == (2 * COUNT * LAYERS, LAYERS)
    assert on["logits"][0] == pytest.approx(off["qwen3 block"]["logits"][0], abs=0.2)
    assert error(exact["qwen3 block"], LONG, on["logits"]) < 0.15
