"""What `LatentRoPEForward.from_config` reads, assumes and refuses."""

import pytest
import torch

import rope_kernels as rk
from rope_kernels.configs import ConfigWarning, latent_options
from tests.configs.support import FULL, PLAIN, SLIDING, TYPES, pick, read, sample

ROW = ("num_heads", "latent_dim", "rotary_dim", "interleaved", "norm", "eps")


def v3(*dropped, **changes):
    return sample("deepseek-v3.2", *dropped, **changes)


def v4(*dropped, **changes):
    return sample("deepseek-v4", *dropped, **changes)


def latent(config, layer_type=None, **overrides):
    options = latent_options(config, layer_type, overrides)
    rk.LatentRoPEForward(**options)
    return options


@pytest.mark.parametrize(
    ("config", "layer_type", "row"),
    [
        (v3(), None, (128, 512, 64, True, "latent", 1e-6)),
        (v3(model_type="glm_moe_dsa", rms_norm_eps=1e-5), None, (128, 512, 64, True, "latent", 1e-5)),
        (v3(model_type="minicpm3", kv_lora_rank=256), None, (128, 256, 64, False, "latent", 1e-6)),
        (
            {"model_type": "kimi_k25", "text_config": v3(model_type="kimi_k2")},
            None,
            (128, 512, 64, True, "latent", 1e-6),
        ),
        (v4(), "main", (64, 448, 64, True, "row", 1e-6)),
        (v4("qk_rope_head_dim", partial_rotary_factor=0.25), "main", (64, 384, 128, True, "row", 1e-6)),
        (v4(model_type="deepseek_v41_text"), "compress", (64, 448, 64, True, "row", 1e-6)),
    ],
)
def test_the_row_is_the_models_and_the_table_is_the_rope_ops(config, layer_type, row):
    options, table = latent(config, layer_type), ("frequencies", "max_positions")
    assert pick(options, *ROW) == row
    assert pick(options, *table) == pick(read(config, layer_type), *table)
    assert not options.keys() & {"nope_dim", "q_format", "cache_format"}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "kimi_k3", "text_config": v3(model_type="kimi_linear", mla_use_nope=True)},
        v3("rope_theta", "rope_scaling", model_type="kimi_linear"),
        v3(mla_use_nope=True),
    ],
)
def test_a_model_without_rope_turns_at_no_position(config):
    op = rk.LatentRoPEForward.from_config(config, num_heads=2, norm=None, max_positions=4096).prepare("cpu")
    q, row = torch.randn(3, 2, 64).bfloat16(), torch.randn(3, 576).bfloat16()
    q_out, cache = torch.zeros_like(q), rk.latent_cache(1, 3, device="cpu")
    positions = torch.tensor([-1, 1, 4095])
    op.execute(q, *row.split([512, 64], dim=1), positions=positions, q_out=q_out, cache=cache, slots=torch.arange(3))
    assert torch.equal(q_out, q)
    assert torch.equal(cache[0], row)


@pytest.mark.parametrize(
    "keys",
    [
        {"swa_kv_lora_rank": 256, "swa_rms_norm_eps": 1e-5},
        {"per_layer_config": {"1": {"kv_lora_rank": 256, "rms_norm_eps": 1e-5}}},
    ],
)
def test_a_layer_type_has_its_own_latent(keys):
    config = v3(layer_types=TYPES, **keys)
    assert pick(latent(config, FULL), "latent_dim", "eps") == (512, 1e-6)
    assert pick(latent(config, SLIDING), "latent_dim", "eps") == (256, 1e-5)
    with pytest.raises(ValueError, match="layer_type must be one of"):
        latent(config)


def test_a_dots3_file_may_omit_its_sliding_latent():
    config = v3(model_type="dots3_note", swa_rope_theta=5e4)
    assert latent(config, SLIDING, norm=None)["latent_dim"] == 1024


def test_latents_that_differ_within_a_type_trouble_only_the_latent_op():
    config = v3(layer_types=[FULL, FULL], per_layer_config={"1": {"kv_lora_rank": 256}})
    assert read(config) == read(v3())
    with pytest.raises(ValueError, match=r"kv_lora_rank gives 512 but per_layer_config\.1\.kv_lora_rank gives 256"):
        latent(config)


@pytest.mark.parametrize(
    ("make", "key", "override"),
    [
        (v3, "num_attention_heads", {"num_heads": 128}),
        (v3, "kv_lora_rank", {"latent_dim": 512}),
        (v3, "qk_rope_head_dim", {"rotary_dim": 64}),
        (v3, "rms_norm_eps", {"eps": 1e-6}),
        (v3, "max_position_embeddings", {"max_positions": 163840}),
        (v4, "head_dim", {"latent_dim": 448}),
        (v4, "qk_rope_head_dim", {"rotary_dim": 64}),
    ],
)
def test_an_override_excuses_a_missing_key(make, key, override):
    with pytest.raises(ValueError, match=f"config has no {key}. Add it, pass {next(iter(override))}="):
        latent(make(key), SLIDING)
    assert latent(make(key), SLIDING, **override) == latent(make(), SLIDING)


def test_no_norm_needs_no_eps_and_no_table_no_theta():
    options = latent(v3("rms_norm_eps", "rope_theta", "max_position_embeddings"), norm=None, frequencies=None)
    assert pick(options, "norm", "eps", "frequencies", "max_positions") == (None,) * 4


@pytest.mark.parametrize(("choices", "heads"), [({}, 0), ({"nope_dim": 512}, 128)])
def test_a_model_with_no_k_pe_has_heads_only_to_copy_q_nope(choices, heads):
    options = latent(v3(model_type="glm5_next_text", qk_rope_head_dim=0), **choices)
    assert pick(options, "rotary_dim", "num_heads", "norm", "frequencies") == (0, heads, "latent", None)


def test_the_engines_choices_reach_the_op():
    choices = {"num_heads": 16, "nope_dim": 512, "q_format": rk.StaticFP8(), "cache_format": "v3.2"}
    assert latent(v3(), **choices) == latent(v3()) | choices


@pytest.mark.parametrize(
    ("config", "message", "override"),
    [
        (PLAIN | {"model_type": "llama"}, r"latent attention \(MLA\), got model_type 'llama'\.", None),
        (v3(model_type="jamba"), "latent attention", None),
        (PLAIN, "latent attention.*and no kv_lora_rank", {"latent_dim": 512, "rotary_dim": 64, "norm": None}),
        (v3(model_type="dots3_note"), "k_pe a norm of its own.*norm=None", {"norm": None, "layer_type": FULL}),
        (v3(model_type="mistral_large4"), "learns its frequencies", {"frequencies": None}),
        (v3(no_rope_layers=[0, 0]), "By no_rope_layers, every layer has no RoPE", {"frequencies": None}),
        (v3(rope_interleave=False), "conflicting keys: rope_interleave", {"interleaved": False}),
        (v4(), "layer_type must be one of 'main', 'compress'", {"layer_type": "main"}),
        (v4(head_dim=64), "head_dim must be at least 65", None),
    ],
)
def test_a_refusal_says_why(config, message, override):
    with pytest.raises(ValueError, match=message):
        latent(config)
    if override:
        latent(config, **override)


@pytest.mark.parametrize(
    ("config", "message", "override"),
    [
        (v3(model_type="new"), "'new' is not known.*adjacent.*of the latent", {"interleaved": True, "norm": "latent"}),
        (v3(model_type="new", rope_interleave=False), "NeoX", {"interleaved": False, "norm": "latent"}),
        (v4(model_type="new"), "of the row", {"interleaved": True, "norm": "row"}),
        (v3(model_type="new", mla_use_nope=True), "Assumed: an RMS norm of the latent", {"norm": "latent"}),
        (v3(model_type="longcat_flash"), "weight has that factor", {"norm": "latent"}),
        (v3(model_type="longcat_flash", mla_scale_kv_lora=True), "weight has that factor", {"norm": "latent"}),
        (v3(mla_scale_kv_lora=True), "mla_scale_kv_lora to True", {"norm": "latent"}),
        (v3(use_qk_norm=True), "use_qk_norm", {"norm": "latent"}),
        (v3(use_gemma_norm=True), "use_gemma_norm", {"norm": "latent"}),
        (v3(model_type="kimi_linear", use_kv_a_layernorm=False), "use_kv_a_layernorm", {"norm": "latent"}),
        (v3(kv_norm_eps=1e-5), "kv_norm_eps", {"eps": 1e-6}),
        (v3(rope_is_neox_style=True), "rope_is_neox_style", {"interleaved": True}),
        (v3(rotary_dim=32), "rotary_dim gives another width", {"rotary_dim": 64}),
        (v3(partial_rotary_factor=0.5), "partial_rotary_factor gives another width", {"rotary_dim": 64}),
    ],
)
def test_a_warning_names_the_keywords_that_silence_it(config, message, override):
    keywords = " and ".join(f"{keyword}=" for keyword in override)
    with pytest.warns(ConfigWarning, match=f"{message}.*pass {keywords} to silence"):
        assumed = latent(config, SLIDING)
    assert latent(config, SLIDING, **override) == assumed


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "longcat_flash", "mla_scale_kv_lora": False},
        {"mla_scale_kv_lora": False, "use_qk_norm": False, "mla_use_nope": False},
        {"latent_moe_use_norm": True, "index_k_norm_type": "rmsnorm", "norm_topk_prob": True, "hc_eps": 1e-5},
        {"partial_rotary_factor": 1.0, "rotary_dim": 64},
        {"partial_rotary_factor": 1 / 3},
        {"partial_rotary_factor": 0.5, "head_dim": 128},
    ],
)
def test_a_key_without_effect_is_silent(keys):
    assert latent(v3(**keys)) == latent(v3())


def test_the_latents_keys_do_not_trouble_the_other_ops():
    assert read(v3(model_type="longcat_flash", kv_norm_eps=1e-5, use_kv_a_layernorm=False)) == read(v3())
