"""The right values for configs that only an engine reads. Each is also compared with the engine's code."""

import math

import pytest
import torch
import transformers

import rope_kernels as rk
from rope_kernels.configs import ConfigWarning, fused_options, latent_options, tail_options
from rope_kernels.configs.families import FAMILIES
from tests.configs import engine_types as types
from tests.configs.engine_types import LLAMA, MLA, NO_MLA, QWEN3, V41, YARN, eagle, isaac, speculator
from tests.configs.release import INSTALLED, VERIFIED
from tests.configs.support import ORIGINAL, pick, read, sample, without

HEADS = ("num_heads", "num_kv_heads", "head_dim", "rotary_dim", "interleaved")
CACHE = {"cache_dtype": torch.bfloat16}


def fused(config, layer_type=None, **overrides):
    return fused_options(config, layer_type, overrides)


def test_every_listed_type_that_transformers_lacks_has_a_config_for_the_engines():
    if INSTALLED < VERIFIED:
        pytest.skip(f"transformers {transformers.__version__} lacks more types")
    known = {name.removesuffix("_text") for name in transformers.CONFIG_MAPPING.keys()}  # noqa: SIM118
    configs = [V41, types.KIMI_K2, types.KIMI_K3, types.MINIMAX_M3, types.STABLELM_EPOCH, types.BAILING_VL, isaac()]
    assert {name for name in FAMILIES if name.removesuffix("_text") not in known} <= {c["model_type"] for c in configs}


@pytest.mark.parametrize(("config", "layer_type"), [(V41, "main"), (V41["text_config"], "compress")])
def test_deepseek_v41_leaves_q_alone(config, layer_type):
    with pytest.warns(ConfigWarning, match="normalizes K but not Q.*pass qk_norm= to"):
        op = rk.FusedRoPEForward.from_config(config, layer_type=layer_type, dtype=torch.float32).prepare("cpu")
    q, k = torch.full((1, 4, 256), 3.0), torch.ones(1, 1, 256)
    op.execute(q, k, positions=torch.tensor([0]), q_out=q, k_out=k)
    assert q.unique().tolist() == [3]
    assert fused(config, layer_type, qk_norm=False)["qk_norm"] is False


def test_sglangs_key_for_the_norm_of_q_is_quiet_where_it_agrees():
    v4, v41 = sample("deepseek-v4", q_head_norm=True), V41["text_config"] | {"q_head_norm": False}
    assert fused(v4, "main")["qk_norm"] is True
    assert latent_options(v41, "main", {})["norm"] == "row"
    with pytest.warns(ConfigWarning, match="sets q_head_norm to False"):
        fused(v4 | {"q_head_norm": False}, "main")


def test_the_v_of_deepseek_v4_is_its_k():
    """SGLang's config class inherits DeepSeek V3's v_head_dim."""
    assert "v_head_dim" not in fused(V41["text_config"] | {"v_head_dim": 128}, "main", qk_norm=False, **CACHE)


@pytest.mark.parametrize(
    ("config", "is_interleaved"),
    [(isaac(), False), (isaac(mrope_interleaved=True), True), (QWEN3 | {"model_type": "isaac"}, False)],
)
def test_isaac_adds_mrope_to_qwen3(config, is_interleaved):
    assert pick(fused(config), "mrope_section", "mrope_interleaved", "qk_norm") == ((16, 8, 8), is_interleaved, True)


def test_isaac_cannot_have_another_section():
    with pytest.raises(ValueError, match=r"mrope_section gives \(8, 12, 12\) but model_type 'isaac' gives \(16, 8"):
        read(isaac(mrope_section=[8, 12, 12]))


@pytest.mark.parametrize("op_class", [rk.RoPEForward, rk.LatentRoPEForward])
@pytest.mark.parametrize(
    "config",
    [types.BAILING_VL, types.BAILING | {"rope_parameters": {"mrope_section": [12, 10, 10]}}],
)
def test_bailings_mrope_is_refused(config, op_class):
    with pytest.raises(ValueError, match="neither chunked nor interleaved"):
        op_class.from_config(config)
    assert op_class.from_config(config, mrope_section=None).options["interleaved"] is True


@pytest.mark.parametrize(
    ("keys", "amplitude"),
    [
        ({"type": "deepseek_yarn", "mscale": 1, "mscale_all_dim": 1}, 1),
        ({"type": "deepseek_yarn"}, 1 + 0.1 * math.log(40)),
        # Under the name yarn, either of these two alone has no effect.
        ({"type": "deepseek_yarn", "mscale": 0.5}, 1 + 0.05 * math.log(40)),
        ({"type": "deepseek_yarn", "mscale_all_dim": 1}, 1),
        # The engines write these names into the config of a model that they have loaded.
        ({"type": "yarn", "rope_type": "deepseek_yarn", "mscale": 0}, 1),
        ({"rope_type": "deepseek_llama_scaling", "attention_factor": 1.0, "mscale_all_dim": 1}, 1),
    ],
)
def test_deepseeks_names_for_yarn(keys, amplitude):
    config = MLA | {"model_type": "sarvam_mla", "rope_scaling": {"factor": 40, ORIGINAL: 4096} | keys}
    scaling = read(config)["frequencies"].scaling
    assert scaling == rk.YaRN(factor=40, original_max_positions=4096, amplitude=scaling.amplitude)
    assert scaling.amplitude == pytest.approx(amplitude, rel=1e-12)


@pytest.mark.parametrize("keys", [{"attention_factor": 0.5}, {"truncate": False}])
def test_a_key_that_deepseeks_yarn_lacks_is_named(keys):
    config = types.KIMI_K2 | {"rope_scaling": YARN | {"type": "deepseek_yarn"}}
    with pytest.warns(ConfigWarning, match=f"sets rope_scaling.{next(iter(keys))}"):
        assert read(config | {"rope_scaling": config["rope_scaling"] | keys}) == read(config)


OCR = NO_MLA | {"hidden_size": 1280, "num_attention_heads": 10, "num_key_value_heads": 10}


@pytest.mark.parametrize(
    "config",
    [
        OCR,
        without(OCR, "use_mla") | {"model_type": "deepseek_v3", "head_dim": 0, "rope_interleave": True},
        OCR | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 96},
        {"model_type": "deepseek_vl_v2", "language_config": OCR},
        {"model_type": "deepseek_ocr2", "language_config": OCR},
    ],
)
def test_deepseek_without_mla_has_llamas_attention(config):
    options = fused(config, **CACHE)
    assert pick(options, *HEADS, "v_head_dim", "qk_norm") == (10, 10, 128, 128, False, None, False)
    for read_options in (latent_options, tail_options):
        with pytest.raises(ValueError, match=r"Use \w*RoPEForward\.from_config"):
            read_options(config, None, {})


def test_a_type_that_no_engine_runs_without_mla():
    with pytest.raises(ValueError, match="'minicpm3' always has latent attention"):
        read(sample("deepseek-v3.2", model_type="minicpm3", use_mla=False))


def test_unlimited_ocr_2_has_a_second_position_axis():
    sparse = {"sparse_attention_config": {"sparse_main_rope_mode": "page2d"}}
    with pytest.warns(ConfigWarning, match="sparse_main_rope_mode.*pass mrope_section= to"):
        read({"model_type": "unlimited-ocr", "language_config": OCR} | sparse)


@pytest.mark.parametrize(
    ("draft", "model"),
    [
        (speculator("eagle3", LLAMA), LLAMA),
        (speculator("eagle3", QWEN3), QWEN3),
        (eagle(LLAMA), LLAMA),
        (eagle(LLAMA, num_key_value_heads=1), LLAMA | {"num_key_value_heads": 1}),
        # The draft's class fixes its attention, whatever type its layers are said to have.
        *((speculator(algorithm, LLAMA), QWEN3) for algorithm in ("dflash", "dflash2", "dspark", "dspine")),
        *((LLAMA | {"architectures": [name]}, QWEN3) for name in ("DFlashDraftModel", "LiLiCorrDraftModel")),
        (QWEN3 | {"architectures": ["LlamaForCausalLMEagle3"]}, LLAMA),
        (QWEN3 | {"model_type": "speculators", "architectures": ["Eagle3Qwen3ForCausalLM"]}, QWEN3),
    ],
)
def test_a_draft_model(draft, model):
    assert fused(draft) == fused(model)


def test_an_unknown_kind_of_draft_warns():
    with pytest.warns(ConfigWarning, match="'new' is not known"):
        assert fused(speculator("new", LLAMA)) == fused(LLAMA)
