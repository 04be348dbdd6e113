"""Real architectures: what is swapped in each, and that the patched model computes what the stock one does."""

import copy

import pytest
import torch
import transformers

from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import (
    LAYERS,
    assert_close,
    assert_same_caches,
    config_of,
    decode,
    kinds,
    new_cache,
    our_calls,
    tiny,
    tokens,
    twins,
    unsettled,
)

ALL, NO_NORM, ROPE = "QK-norm + RoPE + cache write", "RoPE + cache write", "RoPE"
SILU, GELU_TANH = "silu_and_mul", "gelu_tanh_and_mul"
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4, "experts_implementation": "eager"}
LATENT = {"head_dim": ..., "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}

# The model, its options, and the swaps of its attention and its MLP.
SWAPPED = {
    "llama": ("llama", {}, NO_NORM, SILU),
    "qwen3": ("qwen3", {}, ALL, SILU),
    "biases": ("qwen2", {}, NO_NORM, SILU),
    "weight offset and sliding layers": ("gemma3_text", MIXED, ALL, GELU_TANH),
    "packed projections": ("phi3", {"partial_rotary_factor": 0.5}, NO_NORM, SILU),
    "interleaved pairs": ("glm4", {}, NO_NORM, SILU),
    "interleaved angles and a layer norm": ("cohere", {"use_qk_norm": True, "head_dim": 16}, NO_NORM, SILU),
    "angles given once, and sinks": ("gpt_oss", MIXED | EXPERTS, NO_NORM, None),
    "an output gate": ("qwen3_5_text", {"layer_types": ["full_attention"] * 2}, ALL, SILU),
    "a norm over all heads": ("olmo2", {}, NO_NORM, SILU),
    "a norm after the opposite rotation": ("nanochat", {}, ROPE, None),
    "a slice of each head": ("stablelm", {"head_dim": ..., "partial_rotary_factor": 0.5}, ROPE, SILU),
    "a Q scaled after the rotation": ("ministral3", {}, ROPE, SILU),
    "no gate": ("gpt_neox", {"head_dim": ..., "num_key_value_heads": ...}, NO_NORM, None),
    "latent attention": ("deepseek_v3", LATENT | {"rope_interleave": False}, ROPE, SILU),
    "exact gelu": ("llama", {"hidden_act": "gelu"}, NO_NORM, "gelu_and_mul"),
}


@pytest.mark.parametrize("case", SWAPPED)
def test_swapped(case, device):
    model_type, options, attention, gate = SWAPPED[case]
    model, stock = twins(model_type, device, **options)
    report = patch(model)
    assert kinds(report.swapped, ("self_attn", "attention")) == {attention}
    assert kinds(report.swapped, "mlp") == {gate} - {None}
    for kind in ("dynamic", "static"):
        cache, stock_cache = new_cache(model, kind), new_cache(stock, kind)
        with our_calls() as calls:
            logits = decode(model, cache)
        assert_close(logits, decode(stock, stock_cache))
        assert_same_caches(cache, stock_cache)
        assert (calls["fused"], calls["rotation"]) == (4 * LAYERS, 0)
        assert calls["q_weight"] == 4 * LAYERS * (attention == ALL)
        assert calls["gate"] == 4 * LAYERS * bool(gate)
        # The first chunk allocates the cache, and sliding layers keep their own write.
        assert calls["k_cache"] == 3 * cache.is_sliding.count(False) * (kind == "static" and attention != ROPE)


@pytest.mark.parametrize(
    ("model_type", "options", "module", "reason"),
    [
        ("smollm3", {"no_rope_layers": [0, 0]}, "self_attn", "does not call"),
        ("deepseek_v3", LATENT, "self_attn", "does not call"),
        ("llama4_text", {"moe_layers": [], "intermediate_size_mlp": 96}, "self_attn", "by other code"),
        ("gptj", {"rotary_dim": 8, "head_dim": ..., "num_key_value_heads": ...}, "attn", "other arguments"),
        ("llama", {"hidden_act": "gelu_10"}, "mlp", "neither SiLU nor GELU"),
        ("llama", {"hidden_act": "quick_gelu"}, "mlp", "neither SiLU nor GELU"),
        ("starcoder2", {}, "mlp", "not a gate"),
    ],
)
def test_left_alone(model_type, options, module, reason, device):
    model, stock = twins(model_type, device, **options)
    report = patch(model)
    left = [name for name in report.left if name.endswith(module)]
    assert len(left) == LAYERS
    for name in left:
        assert reason in report.left[name]
        assert type(model.get_submodule(name)) is type(stock.get_submodule(name))
    assert_close(decode(model, new_cache(model, "dynamic")), decode(stock, new_cache(stock, "dynamic")))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_half_precision_is_as_close_to_fp32_as_stock(model_type, dtype, device):
    model, stock = twins(model_type, device, dtype)
    exact = copy.deepcopy(stock).float()
    assert not patch(model).left
    with our_calls() as calls:
        ours, theirs, wanted = (decode(m, new_cache(m, "static"), batch=16).float() for m in (model, stock, exact))
    assert calls["k_cache"] == 3 * LAYERS
    assert 0 < (ours - wanted).norm() <= 1.05 * (theirs - wanted).norm()


def test_fp32_norm_weights_in_a_bf16_model(device):
    model = tiny("gemma3_text", device, torch.bfloat16, **MIXED)
    for layer in model.model.layers:
        layer.self_attn.q_norm.float()
        layer.self_attn.k_norm.float()
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    patch(model)
    with our_calls() as calls:
        ours, theirs, wanted = (decode(m, new_cache(m, "dynamic"), batch=16).float() for m in (model, stock, exact))
    assert calls["q_weight"] == 4 * LAYERS
    assert 0 < (ours - wanted).norm() <= 1.05 * (theirs - wanted).norm()


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 16,
            "long_factor": [3.0] * 16,
            "original_max_position_embeddings": 4,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scalings_that_change_with_the_length(scaling, device):
    model, stock = twins("llama", device, max_position_embeddings=8, rope_parameters={"rope_theta": 100.0, **scaling})
    patch(model)
    with our_calls() as calls:
        # Past the trained length at once, which shows any longer one that the checks left behind.
        logits = decode(model, new_cache(model, "static"), chunks=(9, 3, 1))
    assert calls["fused"] == 3 * LAYERS
    assert_close(logits, decode(stock, new_cache(stock, "static"), chunks=(9, 3, 1)))


@torch.no_grad()
def test_mrope_with_three_different_axes(device):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    stock = unsettled(transformers.AutoModel.from_config(config_of("qwen3_vl_text", rope_parameters=rope))).to(device)
    model = copy.deepcopy(stock)
    assert kinds(patch(model).swapped, "self_attn") == {ALL}
    inputs = {"input_ids": tokens(device), "position_ids": torch.randint(50, (3, 2, 9), device=device)}
    with our_calls() as calls:
        assert_close(model(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)
    assert calls["fused"] == LAYERS


@torch.no_grad()
def test_vision_tower(device):
    sizes = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen2_5_VLConfig(vision_config=sizes | {"patch_size": 2, "window_size": 8}).vision_config
    tower = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
    config.initializer_range = 0.1
    stock = unsettled(tower(config)).to(device)
    model = copy.deepcopy(stock)
    assert kinds(patch(model).swapped, "attn") == {"the rotary function"}
    patches, grid = torch.randn(24, 3 * 2 * 2 * 2, device=device), torch.tensor([[1, 4, 6]], device=device)
    with our_calls() as calls:
        assert_close(model(patches, grid).last_hidden_state, stock(patches, grid).last_hidden_state)
    assert calls == {"rotation": 2, "gate": 2}


@torch.no_grad()
def test_encoder(device):
    sizes = {"head_dim": ..., "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4}
    stock = unsettled(transformers.AutoModel.from_config(config_of("modernbert", **sizes))).to(device)
    model = copy.deepcopy(stock)
    patch(model)
    with our_calls() as calls:
        assert_close(model(tokens(device)).last_hidden_state, stock(tokens(device)).last_hidden_state)
    assert calls == {"fused": LAYERS, "gate": LAYERS}


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static", "disable_compile": True},
        {"cache_implementation": "static", "disable_compile": True, "num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"use_cache": False},
    ],
    ids=["static", "beams", "speculative", "no cache"],
)
def test_generate(options, device):
    model, prompt = tiny("qwen3", device), tokens(device, batch=1, length=3).repeat(1, 2)
    wanted = model.generate(prompt, max_new_tokens=6, min_new_tokens=6, **options)
    patch(model)
    with our_calls() as calls:
        assert torch.equal(model.generate(prompt, max_new_tokens=6, min_new_tokens=6, **options), wanted)
    assert calls["fused"] == calls["gate"] > 0


@pytest.mark.network
def test_smollm2_generates_the_same_tokens(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompts = ["The three largest cities in France are", "def fibonacci(n):"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left").to(device)
    options = {"do_sample": False, "max_new_tokens": 32, "min_new_tokens": 32}
    wanted = model.generate(**batch, **options)
    assert not patch(model).left
    with our_calls() as calls:
        got = model.generate(**batch, **options, cache_implementation="static", disable_compile=True)
    assert torch.equal(got, wanted)
    layers = model.config.num_hidden_layers
    assert calls["fused"] == calls["gate"] == 32 * layers
    assert calls["k_cache"] >= 31 * layers
