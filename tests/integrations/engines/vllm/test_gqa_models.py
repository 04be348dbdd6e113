"""The most-served models that have no MLA, in vLLM's real attention layers."""

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.vllm import report
from tests.integrations.engines import formulas, models
from tests.integrations.engines.vllm import engine, layers
from tests.integrations.engines.vllm.gqa_layers import MODELS, build
from tests.integrations.engines.vllm.layers import AXES, POSITIONS, SEQUENCE, SLOTS, assert_as_vllm, hidden_states, run
from tests.integrations.engines.vllm.test_compile_ranges import both_ways
from tests.integrations.engines.vllm.test_prologue import with_fp8_scales
from tests.support.memory import assert_same_bits

# isort: split
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

NEW = ["MiMo V2", "Qwen3.5", "Qwen3-Next"]
GATE = {"fused_sigmoid_gate_mul"}


def positions_of(name):
    return AXES if name == "Qwen3.5" else POSITIONS


@pytest.mark.parametrize("name", NEW)
def test_without_projections_a_layer_is_one_launch(name, configure, ours, theirs):
    config = configure()
    layer = build(config, name)
    run(config, layer)
    assert (ours, set(theirs) - GATE) == ({"fused": 1}, set())
    assert_as_vllm(config, layer, positions=positions_of(name))


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize("name", MODELS)
def test_both_linears_are_projections(name, configure, ours, theirs):
    config = configure()
    layer = build(config, name)
    run(config, layer)
    assert (ours, set(theirs) - GATE) == ({"projection": 2} | ({"fused": 1} if name == "MiMo V2" else {}), set())
    assert "layer" in report().fused
    assert_as_vllm(config, layer, positions=positions_of(name))


@pytest.mark.parametrize("backend", ["FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_mimo_has_vllms_v_in_each_backend(backend, cache_dtype, configure, ours):
    config = configure(attention_backend=backend, kv_cache_dtype=cache_dtype)
    layer = with_fp8_scales(build(config, "MiMo V2"), 1)
    (_, actual), (_, expected) = (run(config, layer, swapped) for swapped in (True, False))
    assert (layer.attn.attn_backend.get_name(), ours) == (backend, {"fused": 1})
    assert expected[..., 192:].any()
    assert_same_bits(actual[..., 64:], expected[..., 64:])  # all that does not rotate


@pytest.mark.usefixtures("projections")
def test_mimo_says_why_its_projection_is_apart(configure):
    build(configure(), "MiMo V2")
    assert "without the QKV projection (its K and V differ in width" in report().fused["layer"]


def test_mimo_with_padded_chunks_of_k_and_v(configure, ours):
    config = configure()
    layer = build(config, "MiMo V2", fused_qkv_chunks=2)
    assert layer.kv_chunk_rows == 384
    assert_as_vllm(config, layer)
    assert ours == {"fused": 1}


def test_a_multiplier_that_changes_later_is_an_error(configure):
    config = configure()
    layer = build(config, "MiMo V2")
    layer.v_scale = 0.5
    with pytest.raises(RuntimeError, match="V's multiplier was"):
        run(config, layer)
    assert not layer.attn.kv_cache.any()


def test_qwen3_next_takes_the_first_of_three_axes(configure):
    config = configure()
    assert_as_vllm(config, build(config, "Qwen3-Next"), positions=AXES)


def test_a_gated_q_with_an_fp8_cache(configure, ours, theirs):
    config = configure(kv_cache_dtype="fp8")
    layer = with_fp8_scales(build(config, "Qwen3.5"), 1)
    actual, _ = run(config, layer)
    assert (ours, set(theirs)) == ({"fused": 1}, GATE)
    models.assert_close(actual, run(config, layer, swapped=False)[0], within=2**-4)  # a step of FP8


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_an_input_that_qwen3_5s_norm_has_quantized(is_hooked, configure, ours):
    config = configure(enforce_eager=True)
    layer = build(config, "Qwen3.5", "static")
    if is_hooked:
        layer.qkv_proj.register_forward_hook(lambda *_: None)
    x, scale = hidden_states(), layer.qkv_proj.input_scale
    codes = formulas.quantize(x[:, None], scale, torch.float8_e4m3fn)[:, 0]
    quantized, caches = QuantizedActivation(codes, scale, x.dtype, x.shape, kFp8StaticTensorSym), []
    for each in (quantized, (codes.float() * scale).to(x.dtype)):
        engine.bind_caches(config)
        with engine.step(config, SEQUENCE, SLOTS):
            layer(POSITIONS, each)
        caches.append(layer.attn.kv_cache.flatten(1))
    assert ours == {"projection": 4} | ({"fused": 2} if is_hooked else {})
    models.assert_close(*caches)


class EarlyGate(Qwen3NextAttention):
    def forward(self, positions, hidden_states):
        q, k, v, gate = self._project_qkv_gate(self.qkv_proj(hidden_states)[0], positions)
        gate = gate.sigmoid()
        return self.o_proj(self.attn(q, k, v) * gate)[0]


class OtherGate(Qwen3NextAttention):
    def _project_qkv_gate(self, qkv, positions):
        *heads, gate = super()._project_qkv_gate(qkv, positions)
        return *heads, -gate


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    ("kind", "reason"), [(EarlyGate, "its gate is read before attention"), (OtherGate, "our gate differs")]
)
def test_another_use_of_the_gate_is_left_alone(kind, reason, configure, ours):
    config = configure()
    assert_as_vllm(config, layers.build(config, kind))
    assert report().left["layer"].startswith(reason)
    assert not ours


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", NEW)
def test_a_refused_call_gets_vllms_bits(name, configure, monkeypatch):
    def refuse(*_, **__):
        raise rk.NotServedError("refused")

    config = configure()
    layer = build(config, name)
    monkeypatch.setattr(rk.FusedRoPEForward, "execute", refuse)
    for actual, expected in zip(run(config, layer), run(config, layer, swapped=False), strict=True):
        assert_same_bits(actual, expected)
    assert report().calls["prologue"] == (0, 1)


@pytest.mark.usefixtures("projections", "fresh_dynamo")
@pytest.mark.parametrize("name", ["MiMo V2", "Qwen3-Next", "Nemotron 3"])
def test_a_traced_layer_has_vllms_own_way_too(name, configure, ours):
    config = configure()
    for traced, stock in zip(*both_ways(config, build(config, name)), strict=True):
        models.assert_close(traced, stock)
    assert not ours["fused"]


def test_a_layer_with_no_steps_needs_its_projection(configure):
    build(configure(), "Nemotron 3")
    assert report().left["layer"].startswith("it has no norm or RoPE that we serve, and its QKV projection cannot")


@pytest.mark.usefixtures("projections")
def test_and_past_its_limit_it_runs_vllms_write(configure, ours, theirs):
    config = configure()
    layer = build(config, "Nemotron 3")
    engine.bind_caches(config)
    with engine.step(config, formulas.Sequence(torch.arange(17), 17), torch.arange(17)):
        assert layer(torch.randn(17, models.HIDDEN)).any()
    assert (ours, theirs) == ({}, {"reshape_and_cache_flash": 1})


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_a_router_is_a_projection_unless_it_has_its_own_gemm(out_dtype, configure):
    config = configure()
    layers.load(config, models.randomize(torch.nn.ModuleDict({"gate": GateLinear(256, 64, out_dtype=out_dtype)})))
    assert report().left == ({"gate": "vLLM has a GEMM of its own for it"} if out_dtype else {})
    assert ("gate" in report().fused) == (not out_dtype)
