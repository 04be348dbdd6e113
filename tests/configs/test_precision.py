"""Ops built by `from_config` against a model's rotary module and norms, to the last bit or rounding."""

import importlib
import json

import pytest
import torch
import transformers

import rope_kernels as rk
from rope_kernels.configs import fused_options
from rope_kernels.configs.families import FAMILIES
from rope_kernels.configs.family import Norm
from tests.configs.rotary_module import Oracle
from tests.configs.support import SAMPLES

LAYER_TYPES = {
    "gemma-3-27b": ["sliding_attention", "full_attention"],
    "gemma-4-31b": ["sliding_attention", "full_attention"],
    "deepseek-v4": ["main", "compress"],
}
SAMPLE_LAYERS = [
    (path.stem, layer_type)
    for path in sorted(SAMPLES.glob("*.json"))
    for layer_type in LAYER_TYPES.get(path.stem, [None])
]
TOKENS = 7

# The sweep covers every type. These also get random inputs, and a tolerance of one rounding.
_COMPARED = """
afmoe apertus axk1 axk2 bailing_hybrid blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher
chameleon cohere cohere2 cohere2_moe cosmos3_edge deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 dots3_note
ergo ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified glm glm4
glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glm_moe_dsa glm_ocr gpt_neox gpt_oss helium hunyuan_v1_dense
hunyuan_v1_moe hy_v3 hy_v4_vl lfm2 lfm2_moe llama4 longcat_flash minicpm3 minimax_m2 minimax_m3_vl mistral4 nanochat
nemotron olmo2 olmo3 olmo_hybrid olmoe paddleocr_vl persimmon phi phi3 phi4_multimodal qwen2_5_omni qwen2_5_vl
qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_exp
qwen4_moe recurrent_gemma stablelm youtu
"""
COMPARED_FAMILIES = _COMPARED.split()
# Some default configs do not fit their own MRoPE sections, or are incomplete.
FITTING = {
    "glm4v": {"partial_rotary_factor": 0.5},
    "glm4v_moe": {"head_dim": 128},
    "glm_image": {"partial_rotary_factor": 0.5},
    "minimax_m3_vl": {"partial_rotary_factor": 0.5},
    "qwen3_omni_moe": {"head_dim": 128},
    "qwen4": {"partial_rotary_factor": 0.25},
    "qwen4_exp": {
        "partial_rotary_factor": 0.25,
        **{f"indexer_{key}": 1 for key in ("n_heads", "kv_heads", "budget", "compress_ratio")},
        "indexer_head_dim": 256,
    },
    "qwen4_moe": {"partial_rotary_factor": 0.25},
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True},
    "hy_v4_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}},
}


def config_class(*model_types):
    for model_type in model_types:
        if model_type in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[model_type]
    pytest.skip(f"transformers {transformers.__version__} has no {model_types[-1]}")


def load_sample(name):
    values = json.loads((SAMPLES / f"{name}.json").read_text())
    return config_class(values["model_type"]).from_dict(values)


def default_config(model_type):
    return config_class(f"{model_type}_text", model_type)(**json.loads(json.dumps(FITTING.get(model_type, {}))))


def table_length(model_type):
    # Ergo forms its angles in float64, and the two agree only where the product is exact.
    return 3 if model_type == "ergo" else 256


def nested_layer_types(config):
    nested = [name for name, value in config.rope_parameters.items() if isinstance(value, dict)]
    used = [name for name in nested if name in (getattr(config, "layer_types", None) or ())]
    return used or nested or [None]


def random_inputs(options, limit):
    torch.manual_seed(0)
    q, k = (torch.randn(TOKENS, options[heads], options["head_dim"]) for heads in ("num_heads", "num_kv_heads"))
    positions = torch.randint(limit, (3, TOKENS) if options["mrope_section"] else (TOKENS,))
    positions[..., 0] = limit - 1
    return q, k, positions


def options_of(config, layer_type, **overrides):
    return fused_options(config, layer_type, {"qk_norm": False} | overrides)


def assert_same_rotation(config, layer_type, **overrides):
    options = options_of(config, layer_type, **overrides)
    q, k, positions = random_inputs(options, options["max_positions"])
    q_out, k_out = torch.empty_like(q), torch.empty_like(k)
    op = rk.RoPEForward.from_config(config, layer_type=layer_type, dtype=torch.float32, **overrides).prepare("cpu")
    op.execute(q, k, positions=positions, q_out=q_out, k_out=k_out)
    oracle = Oracle(config, layer_type)
    # The model rounds both products and the op only one: at most an ULP of the largest product, which is under 8.
    torch.testing.assert_close(
        (q_out, k_out), (oracle.rotate(q, positions), oracle.rotate(k, positions)), rtol=0, atol=1e-6
    )
    return op, oracle, options


@pytest.mark.parametrize(("name", "layer_type"), SAMPLE_LAYERS)
def test_a_file_its_object_and_the_file_that_saves_give_the_same_options(name, layer_type, tmp_path):
    config = load_sample(name)
    config.save_pretrained(tmp_path)
    expected = fused_options(SAMPLES / f"{name}.json", layer_type, {})
    assert fused_options(config, layer_type, {}) == expected
    assert fused_options(config.get_text_config(), layer_type, {}) == expected
    assert fused_options(tmp_path, layer_type, {}) == expected


@pytest.mark.parametrize(("name", "layer_type"), SAMPLE_LAYERS)
def test_a_sample_has_the_models_rotation_and_its_whole_table(name, layer_type):
    op, oracle, options = assert_same_rotation(load_sample(name), layer_type)
    assert len(op.table) == oracle.config.max_position_embeddings * (4 if name == "qwen2.5-vl-7b" else 1)
    last = torch.tensor([len(op.table) - 1])
    for rows in torch.arange(len(op.table)).split(8191):
        rows = torch.cat([rows, last])  # The model chooses LongRoPE's factors by the largest position that it sees.
        expected = oracle.table(rows, options)
        if oracle.config.model_type == "llama4_text":  # torch.polar has a cosine of its own, within an ULP.
            torch.testing.assert_close(op.table[rows], expected, rtol=0, atol=2**-24)
        else:
            assert torch.equal(op.table[rows], expected)


@pytest.mark.parametrize("max_positions", [4096, 4097])
def test_longrope_changes_factors_where_the_model_does(max_positions):
    assert_same_rotation(load_sample("phi-3-tiny"), None, max_positions=max_positions)


@pytest.mark.parametrize("max_positions", [512, 8192, 10_001])
def test_dynamic_ntk_is_the_models_at_the_tables_length(max_positions):
    scaling = {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=2048, rope_parameters=scaling)
    assert_same_rotation(config, None, max_positions=max_positions)


def test_longrope_does_not_depend_on_the_batch():
    op = rk.RoPEForward.from_config(SAMPLES / "phi-3-tiny.json", num_kv_heads=0, dtype=torch.float32).prepare("cpu")
    q = torch.randn(4, 4, 16)
    alone, together = torch.empty_like(q[:1]), torch.empty_like(q)
    op.execute(q[:1], positions=torch.tensor([1]), q_out=alone)
    op.execute(q, positions=torch.tensor([1, 0, 5000, 10000]), q_out=together)
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("layer_type", ["main", "compress"])
def test_the_tail_op_turns_as_deepseek_v4(layer_type):
    config = load_sample("deepseek-v4")
    op = rk.TailRoPEForward.from_config(config, layer_type=layer_type, dtype=torch.float32, max_positions=70_000)
    x, _, positions = random_inputs(options_of(config, layer_type), 70_000)
    out = torch.empty_like(x)
    op.prepare("cpu").execute(x, out=out, positions=positions)
    torch.testing.assert_close(out, Oracle(config, layer_type).rotate(x, positions), rtol=0, atol=1e-6)


@pytest.mark.parametrize("model_type", COMPARED_FAMILIES)
def test_every_listed_family_turns_as_its_model(model_type):
    config = default_config(model_type)
    for layer_type in nested_layer_types(config):
        assert_same_rotation(config, layer_type, max_positions=table_length(model_type))


@pytest.mark.parametrize("model_type", ["gptj", "codegen"])
def test_gptj_turns_as_its_model(model_type):
    config = config_class(model_type)()
    code = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    q, _, positions = random_inputs(options_of(config, None), config.n_positions)
    sin, cos = code.create_sinusoidal_positions(config.n_positions, 64)[positions][None].chunk(2, dim=-1)
    expected = torch.cat([code.apply_rotary_pos_emb(q[None, ..., :64], sin, cos)[0], q[..., 64:]], dim=-1)
    op = rk.RoPEForward.from_config(config, num_kv_heads=0, dtype=torch.float32).prepare("cpu")
    op.execute(q, positions=positions, q_out=q)
    torch.testing.assert_close(q, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "model_type", [name for name in COMPARED_FAMILIES if FAMILIES[name].norm not in (Norm.NONE, Norm.UNSUPPORTED)]
)
def test_every_listed_norm_is_its_models(model_type):
    config = default_config(model_type)
    for layer_type in nested_layer_types(config):
        oracle = Oracle(config, layer_type)
        q, k, positions = random_inputs(options_of(config, layer_type), table_length(model_type))
        q, k, v = q / 500, k / 500, k.flip(0) / 500  # Small enough for eps to matter.
        q_norm = oracle.norm("q_norm", "q_layernorm", "q_b_norm", "qk_norm")
        k_norm = oracle.norm("k_norm", "k_layernorm", "kv_norm", "qk_norm")
        v_norm = oracle.norm("v_norm") or torch.nn.Identity()
        weights = {}
        if hasattr(k_norm, "weight"):
            q_weight = getattr(q_norm, "weight", None)
            weights = {
                "q_weight": torch.ones_like(k_norm.weight) if q_weight is None else q_weight,
                "k_weight": k_norm.weight,
            }

        op = rk.FusedRoPEForward.from_config(
            config,
            layer_type=layer_type,
            dtype=torch.float32,
            cache_dtype=torch.float32,
            max_positions=table_length(model_type),
        ).prepare("cpu")
        q_out, k_cache, v_cache = torch.empty_like(q), torch.empty_like(k)[None], torch.empty_like(v)[None]
        caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": torch.arange(TOKENS)}
        op.execute(q, k, v, positions=positions, q_out=q_out, **caches, **weights)
        expected = oracle.rotate(q_norm(q), positions), oracle.rotate(k_norm(k), positions), v_norm(v)
        torch.testing.assert_close((q_out, k_cache[0], v_cache[0]), expected)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gpt-oss-120b", "deepseek-v3.2", "qwen2.5-vl-7b"])
def test_a_model_without_a_qk_norm_gets_none(name):
    config = load_sample(name)
    assert Oracle(config, None).norm("q_norm", "k_norm", "qk_norm") is None
    assert fused_options(config, None, {})["qk_norm"] is False
