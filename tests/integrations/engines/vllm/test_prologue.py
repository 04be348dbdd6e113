"""Norm + RoPE + KV write in vLLM's real attention layers. Unswapped, a layer runs vLLM's own PyTorch code."""

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.vllm import report
from tests.integrations.engines import formulas, models
from tests.integrations.engines.models import HEAD_DIM, HEADS, KV_HEADS
from tests.integrations.engines.vllm import engine
from tests.integrations.engines.vllm.layers import AXES, POSITIONS, SLOTS, assert_as_vllm, build, hidden_states, run
from tests.support import oracle
from tests.support.memory import assert_same_bits, assert_within_ulps

PLAIN = {"rope_type": "default", "rope_theta": 1000.0}
YARN = {**PLAIN, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"query_pre_attn_scalar": 64, "attn_logit_softcapping": None}
LOCAL = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 32}
MIXED = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 32}
NORMED = [
    ("qwen3.Qwen3Attention", {}),
    ("qwen3.Qwen3Attention", {"rope_parameters": YARN}),
    ("qwen3_moe.Qwen3MoeAttention", {}),
    ("qwen3_dflash.DFlashQwen3Attention", {}),
    ("afmoe.AfmoeAttention", LOCAL),
    ("afmoe.AfmoeAttention", MIXED),  # no RoPE
    ("apertus.ApertusAttention", {}),
    ("bailing_moe.BailingAttention", {"use_qk_norm": True, "use_rmsnorm": True, "use_bias": 0, "use_qkv_bias": 0}),
    ("exaone4.Exaone4Attention", {}),
    ("exaone4.Exaone4Attention", MIXED),  # no RoPE
    ("exaone_moe.ExaoneMoeAttention", {}),
    ("gemma3.Gemma3Attention", {**GEMMA, "rope_parameters": {"full_attention": PLAIN}}),
    # Its scores are unscaled, and on random weights the softmax would magnify every rounding.
    ("gemma4.Gemma4Attention", {"alter": lambda layer: setattr(layer.attn.impl, "scale", HEAD_DIM**-0.5)}),
    ("glm4_moe.Glm4MoeAttention", {"use_qk_norm": True, "rope_parameters": {**PLAIN, "partial_rotary_factor": 0.5}}),
    ("hy_v3.HYV3Attention", {"qk_norm": True}),
    ("laguna.LagunaAttention", {"gating": True}),
    ("lfm2.Lfm2Attention", {"norm_eps": 1e-3}),
    ("lfm2_moe.Lfm2MoeAttention", {"norm_eps": 1e-3}),
    ("step3p5.Step3p5Attention", {}),
]
UNNORMED = [
    ("qwen3.Qwen3Attention", {"qk_norm": False}),
    ("ernie45_moe.Ernie4_5_MoeAttention", {}),
    ("gemma2.Gemma2Attention", GEMMA),
    ("glm4.Glm4Attention", {}),
    ("gpt_oss.OAIAttention", {"rope_parameters": {**YARN, "beta_fast": 32, "beta_slow": 1}}),
    ("granite.GraniteAttention", {"attention_multiplier": 0.1}),
    ("llama.LlamaAttention", {"rope_parameters": LLAMA3}),
    ("minicpm.MiniCPMAttention", {}),
    ("mistral.MistralAttention", {}),
    ("mixtral.MixtralAttention", {}),
    ("nemotron.NemotronAttention", {}),
    ("phimoe.PhiMoEAttention", {}),
]


def exact_heads(layer, positions=POSITIONS, **mrope):
    """Q and K in float64, and V."""
    q, k, v = layer.qkv_proj(hidden_states())[0].unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    normed = [oracle.rms_norm(x, 1e-3, norm.weight) for x, norm in ((q, layer.q_norm), (k, layer.k_norm))]
    return *(formulas.rope(x, positions, layer.rotary_emb.cos_sin_cache, HEAD_DIM, **mrope) for x in normed), v


def record_attention(layer):
    """The Q, K and V that reach the backend. A fused layer gives it Q alone."""
    seen, forward = [], layer.attn.impl.forward

    def recording(attn, q, k, v, *args, **kwargs):
        seen[:] = q, k, v
        return forward(attn, q, k, v, *args, **kwargs)

    layer.attn.impl.forward = recording
    return seen


def assert_only_tokens_cached(cache, k, v):
    expected = torch.zeros_like(cache)
    expected[SLOTS[:5]] = torch.cat([k.view(cache.dtype), v.view(cache.dtype)], dim=-1)[:5]
    assert_same_bits(cache, expected)


def assert_exact(q, cache, exact):
    k = cache[SLOTS, :, :HEAD_DIM]
    assert_within_ulps(q, exact[0], floor=1e-5)
    assert_within_ulps(k[:5], exact[1][:5], floor=1e-5)
    assert_only_tokens_cached(cache, k, exact[2])


@pytest.mark.parametrize(("kind", "settings"), NORMED + UNNORMED, ids=lambda x: x if isinstance(x, str) else "")
def test_a_layer_is_one_launch_with_vllms_result(kind, settings, configure, ours, theirs):
    config = configure()
    layer = build(config, kind, **settings)
    assert "KV write in one launch" in report().fused["layer"]
    assert (layer.attn.rope_kernels_prologue.q_norm is not None) == ((kind, settings) in NORMED)
    run(config, layer)
    assert (ours, theirs) == ({"fused": 1}, {})
    assert_as_vllm(config, layer)
    assert (ours, theirs) == ({"fused": 2}, {"reshape_and_cache_flash": 1})


@pytest.mark.parametrize("fault", [{"interleaved": True}, {"inverse": True}, {"weight_offset": 0.03}, {"eps": 0.1}])
def test_the_comparison_finds_a_planted_fault(fault, configure, monkeypatch):
    config = configure()
    layer = build(config)
    ops = layer.attn.rope_kernels_prologue.ops
    fused = ops.fused
    monkeypatch.setattr(ops, "fused", lambda *args: rk.FusedRoPEForward(**fused(*args).options | fault).prepare("cpu"))
    with pytest.raises(AssertionError, match="off by"):
        assert_as_vllm(config, layer)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
@pytest.mark.parametrize("slots", [SLOTS, SLOTS[:5]], ids=["padded", "short"])
def test_the_result_is_exact_and_padding_is_not_cached(dtype, backend, slots, configure, ours):
    config = configure(dtype=dtype, attention_backend=backend)
    layer = build(config)
    seen = record_attention(layer)
    _, cache = run(config, layer, slots=slots)
    assert layer.attn.attn_backend.get_name() == backend
    assert ours == {"fused": 1}
    assert_exact(seen[0], cache, exact_heads(layer))
    models.assert_close(cache, run(config, layer, swapped=False, slots=slots)[1])


@pytest.mark.parametrize("positions", [AXES, POSITIONS], ids=["three axes", "text"])
@pytest.mark.parametrize("alternating", [False, True])
def test_qwen3_vl(positions, alternating, configure, ours):
    config, section = configure(), [12, 10, 10]
    layer = build(config, rope_parameters={**PLAIN, "mrope_section": section, "mrope_interleaved": alternating})
    seen = record_attention(layer)
    _, cache = run(config, layer, positions=positions)
    assert ours == {"fused": 1}
    assert_exact(seen[0], cache, exact_heads(layer, positions, section=section, alternating=alternating))
    assert_as_vllm(config, layer, positions=positions)


def with_fp8_scales(layer, count):
    """As loading a checkpoint does, after the plugin has seen the layer."""
    from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8

    attn = layer.attn
    attn._q_scale, attn._k_scale, attn._v_scale = (0.02 + torch.rand(3, count, dtype=torch.float32) / 16).squeeze(1)
    if count > 1 and attn.query_quant:
        attn.query_quant = QuantFP8(static=True, group_shape=GroupShape(-1, HEADS // count * HEAD_DIM))
    return layer


@pytest.mark.parametrize("scales", [1, KV_HEADS])
@pytest.mark.parametrize(
    ("cache_dtype", "dtype", "backend"),
    [("fp8", torch.float8_e4m3fn, "FLASH_ATTN"), ("fp8_e5m2", torch.float8_e5m2, "FLASHINFER")],
)
def test_an_fp8_cache_and_q(cache_dtype, dtype, backend, scales, configure, ours, theirs):
    config = configure(kv_cache_dtype=cache_dtype, attention_backend=backend)
    layer = with_fp8_scales(build(config), scales)
    attn, seen = layer.attn, record_attention(layer)
    _, cache = run(config, layer)
    q, (exact_q, exact_k, v) = seen[0], exact_heads(layer)
    k = exact_k.bfloat16()
    assert (ours, theirs) == ({"fused": 1}, {})
    assert_only_tokens_cached(
        cache, formulas.quantize(k, attn._k_scale, dtype), formulas.quantize(v, attn._v_scale, dtype)
    )
    run(config, layer, swapped=False)
    assert q.dtype == seen[0].dtype == (dtype if cache_dtype == "fp8" else torch.bfloat16)
    scale = attn._q_scale.reshape(-1).repeat_interleave(HEADS // scales)[:, None] if attn.query_quant else 1
    assert_within_ulps(q, exact_q / scale, floor=1e-5)
    models.assert_close(q, seen[0], within=2**-4)  # a step of FP8


def test_scales_beside_a_plain_cache_are_ignored(configure):
    config = configure()
    assert_as_vllm(config, with_fp8_scales(build(config), 1))


def test_fp32_norm_weights(configure, ours):
    config = configure()
    layer = build(config, alter=lambda layer: (layer.q_norm.float(), layer.k_norm.float()))
    assert_as_vllm(config, layer)
    assert ours == {"fused": 1}


def test_the_pass_that_measures_memory_has_no_cache(configure, ours):
    config = configure()
    layer = build(config)
    seen = record_attention(layer)
    with engine.step(config, None, None):
        layer(POSITIONS, hidden_states())
    assert ours == {"fused": 1}
    assert_within_ulps(seen[0], exact_heads(layer)[0], floor=1e-5)


def test_a_layer_that_shares_a_cache_does_not_write(configure, ours):
    config = configure()
    layer = build(config)
    layer.attn.kv_sharing_target_layer_name = "another layer"
    assert not run(config, layer)[1].any()
    assert ours == {"fused": 1}


def test_replaced_weights_tables_and_projections_are_used(configure):
    config = configure()
    layer = build(config, rope_parameters={**PLAIN, "rope_theta": 77.0})
    run(config, layer)
    layer.k_norm.weight = torch.nn.Parameter(torch.rand(HEAD_DIM))
    layer.rotary_emb.cos_sin_cache = layer.rotary_emb.cos_sin_cache.flip(0)
    layer.o_proj = models.randomize(type(layer.o_proj)(models.HIDDEN, 64, bias=False))
    assert_as_vllm(config, layer)


def test_the_layers_parts_still_work_for_other_callers(configure):
    """A drafter normalizes and rotates its context with the layer's own parts."""
    layer, x = build(configure()), torch.randn(7, 1, HEAD_DIM)
    models.assert_close(layer.k_norm(x), oracle.rms_norm(x, 1e-3, layer.k_norm.weight))
    assert set(layer.state_dict()) >= {"q_norm.weight", "k_norm.weight"}


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("qk_norm", [True, False])
def test_a_refused_call_gets_vllms_bits(cache_dtype, qk_norm, configure, monkeypatch, ours, lenient):
    def refuse(*_, **__):
        raise rk.NotServedError("refused")

    config = configure(kv_cache_dtype=cache_dtype)
    layer = with_fp8_scales(build(config, qk_norm=qk_norm), 1)
    with monkeypatch.context() as patches:
        patches.setattr(rk.FusedRoPEForward, "execute", refuse)
        actual = run(config, layer)
    for result, expected in zip(actual, run(config, layer, swapped=False), strict=True):
        assert_same_bits(result, expected)
    assert not ours
