"""The latent op against the model code of every MLA type in the installed transformers."""

from dataclasses import replace

import pytest
import torch
import transformers

from rope_kernels.configs import latent_options
from rope_kernels.configs.families import FAMILIES, find_family
from tests.configs.defaults import levels
from tests.configs.latent_judge import judge_latent
from tests.configs.probe import norm_weight
from tests.configs.release import INSTALLED, VERIFIED, config_of, require_up_to_verified
from tests.configs.support import ORIGINAL
from tests.configs.test_sweep import CHANGED

MLA_TYPES = [name for name, family in FAMILIES.items() if family.latent or family.layer_scheme == "deepseek_v4"]
NOT_RIGHT = {
    "dots3_note": ("refused", "k_pe a norm of its own"),
    "longcat_flash": ("warned", "multiplies the normalized latent"),
    "mistral_large4": ("refused", "learns its frequencies"),
}
# Their configs say 1e-5, which the op and the engines take. transformers builds this one norm with 1e-6.
FIXED_EPS = {"glm4_moe_lite", "glm_moe_dsa", "hy_v4", "kimi_linear", "longcat_flash", "minicpm3"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, ORIGINAL: 32}


def assert_outcome(verdict, outcome, words=""):
    assert verdict.outcome != "wrong" or outcome == "wrong", verdict.detail
    assert verdict.outcome != "right" or outcome != "wrong"
    require_up_to_verified(verdict.outcome == outcome and words in verdict.detail, str(verdict))


@pytest.mark.parametrize("model_type", MLA_TYPES)
def test_no_op_is_silently_wrong(model_type):
    if INSTALLED < VERIFIED and model_type in CHANGED:
        pytest.skip(f"transformers {transformers.__version__} has an earlier rotation for it")
    eps = {"eps": 1e-6} if model_type in FIXED_EPS else {}
    assert_outcome(judge_latent(config_of(model_type), **eps), *NOT_RIGHT.get(model_type, ["right"]))


def test_the_sweep_has_every_type_with_a_latent():
    with_rank = [name for name, config in transformers.CONFIG_MAPPING.items() if hasattr(config, "kv_lora_rank")]
    unswept = [name for name in with_rank if not getattr(find_family(name), "latent", False)]
    require_up_to_verified("deepseek_v3" in with_rank and not unswept, f"not listed as MLA: {unswept}")


@pytest.mark.parametrize("model_type", sorted(FIXED_EPS))
def test_the_configs_eps_is_taken_where_transformers_ignores_it(model_type):
    config = config_of(model_type)
    assert latent_options(config, None, {"norm": "latent"})["eps"] == config.rms_norm_eps == 1e-5
    assert_outcome(judge_latent(config, norm="latent"), "wrong", "the latent differs")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rope_parameters": YARN}),  # The table has an amplitude.
        ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}}),
        ("deepseek_v4", {"rms_norm_eps": 3e-5, "layer_types": ["sliding_attention"], "num_hidden_layers": 1}),
    ],
)
def test_a_config_with_other_settings(model_type, changes):
    assert_outcome(judge_latent(config_of(model_type, **changes)), "right")


def test_longcat_is_right_with_the_factor_in_the_weight():
    config = config_of("longcat_flash")
    factor = (config.hidden_size / config.kv_lora_rank) ** 0.5
    verdict = judge_latent(config, norm="latent", eps=1e-6, prepare=lambda row, weight: (row, weight * factor))
    assert_outcome(verdict, "right")


def test_dots3_is_right_after_its_own_norms():
    """Its sliding layers have a wider latent."""
    config = config_of("dots3_note")
    text = levels(config)[-1].to_dict()

    def normalized(x):
        return torch.nn.functional.rms_norm(x, x.shape[1:], norm_weight(x.shape[1:]), text["rms_norm_eps"])

    def prepare(row, weight):
        latent, k_pe = map(normalized, row.tensor_split([-text["qk_rope_head_dim"]], dim=1))
        return torch.cat([latent * (text["hidden_size"] / latent.shape[1]) ** 0.5, k_pe], dim=1), None

    assert_outcome(judge_latent(config, norm=None, prepare=prepare), "right")


@pytest.mark.parametrize(
    ("model_type", "fault"),
    [
        ("deepseek_v32", {"interleaved": False}),
        ("deepseek_v32", {"has_rope": False}),
        ("hy_v4_vl", {"mrope_interleaved": False}),
    ],
)
def test_the_sweep_notices_a_wrong_family(model_type, fault, monkeypatch):
    monkeypatch.setitem(FAMILIES, model_type, replace(FAMILIES[model_type], **fault))
    assert_outcome(judge_latent(config_of(model_type)), "wrong", "k_pe differs")


@pytest.mark.parametrize(
    ("model_type", "fault"),
    [("deepseek_v3", {"norm": None}), ("deepseek_v3", {"norm": "row"}), ("deepseek_v4", {"norm": "latent"})],
)
def test_the_sweep_notices_a_wrong_norm(model_type, fault):
    assert_outcome(judge_latent(config_of(model_type), **fault), "wrong", "the latent differs")
