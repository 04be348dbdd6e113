"""Reading configs: the options of each sample, the forms that files come in, overrides and errors."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rope_kernels.configs import fused_options, rope_options, tail_options
from rope_kernels.tables.frequencies import (
    DynamicNTK,
    Frequencies,
    Linear,
    Llama3,
    Proportional,
    YaRN,
    pair_frequencies,
    table_amplitude,
)

SAMPLES = Path(__file__).parent / "configs"
ORIGINAL = "original_max_position_embeddings"
PLAIN = {"hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500000}
YARN = {"rope_type": "yarn", "factor": 16, ORIGINAL: 512}
LLAMA_3_1 = Frequencies(5e5, Llama3(factor=8, original_max_positions=8192))
GPT_OSS = Frequencies(1.5e5, YaRN(factor=32, original_max_positions=4096, truncate=False))
DEEPSEEK_V3 = Frequencies(1e4, YaRN(factor=40, original_max_positions=4096, amplitude=1))
V4_COMPRESS = Frequencies(1.6e5, YaRN(factor=16, original_max_positions=65536, amplitude=1))


def sample(name, *dropped, **changes):
    """A sample's text model, less some keys and with others changed."""
    config = json.loads((SAMPLES / f"{name}.json").read_text())
    text_config = config.get("text_config", config)
    for key in dropped:
        del text_config[key]
    text_config.update(changes)
    return config


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def read(config, layer_type=None, **overrides):
    return rope_options(config, layer_type, overrides)


def pick(options, *keywords):
    return tuple(options.get(keyword) for keyword in keywords)


@pytest.mark.parametrize(
    ("name", "layer_type", "geometry", "frequencies"),
    [
        ("llama-3.1-8b", None, (32, 8, 128, 128, False), LLAMA_3_1),
        ("qwen3-32b", None, (64, 8, 128, 128, False), Frequencies(1e6)),
        ("qwen3-235b", None, (64, 4, 128, 128, False), Frequencies(1e6)),
        ("qwen3-vl-8b", None, (32, 8, 128, 128, False), Frequencies(5e6)),
        ("qwen3.5-27b", "full_attention", (24, 4, 256, 64, False), Frequencies(1e7)),
        ("gpt-oss-120b", "sliding_attention", (64, 8, 64, 64, False), GPT_OSS),
        ("gemma-3-27b", "sliding_attention", (32, 16, 128, 128, False), Frequencies(1e4)),
        ("gemma-3-27b", "full_attention", (32, 16, 128, 128, False), Frequencies(1e6, Linear(factor=8))),
        ("gemma-4-31b", "sliding_attention", (32, 16, 256, 256, False), Frequencies(1e4)),
        ("gemma-4-31b", "full_attention", (32, 4, 512, 512, False), Frequencies(1e6, Proportional(fraction=0.25))),
        ("deepseek-v3.2", None, (128, 1, 64, 64, True), DEEPSEEK_V3),
        ("deepseek-v4", "main", (64, 1, 512, 64, True), Frequencies(1e4)),
        ("deepseek-v4", "sliding_attention", (64, 1, 512, 64, True), Frequencies(1e4)),
        ("deepseek-v4", "compress", (64, 1, 512, 64, True), V4_COMPRESS),
        ("deepseek-v4", "heavily_compressed_attention", (64, 1, 512, 64, True), V4_COMPRESS),
        ("minimax-m3", None, (64, 4, 128, 64, False), Frequencies(5e6)),
        ("pythia-1b", None, (8, 8, 256, 64, False), Frequencies(1e4)),
    ],
)
def test_options_of_each_sample(name, layer_type, geometry, frequencies):
    options = read(sample(name), layer_type)
    assert pick(options, "num_heads", "num_kv_heads", "head_dim", "rotary_dim", "interleaved") == geometry
    assert options["frequencies"] == frequencies
    assert "dtype" not in options


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (sample("qwen2.5-vl-7b"), ((16, 24, 24), False)),
        (sample("qwen3-vl-8b"), ((24, 20, 20), True)),
        (sample("qwen3-vl-8b", "rope_scaling"), ((24, 20, 20), True)),
        (sample("qwen3.5-27b"), ((11, 11, 10), True)),
        (PLAIN | {"rope_scaling": {"mrope_section": [0, 32, 32], "mrope_interleaved": True}}, ((0, 32, 32), True)),
        (PLAIN | {"rope_scaling": YARN | {"type": "mrope", "mrope_section": [16, 24, 24]}}, ((16, 24, 24), False)),
        (PLAIN, (None, None)),
    ],
)
def test_mrope(config, expected):
    assert pick(read(config), "mrope_section", "mrope_interleaved") == expected


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("llama-3.1-8b", {}, (False, None, None, None, False)),
        ("llama-3.1-8b", {"qk_norm": True}, (True, True, 0, 1e-5, False)),
        ("gpt-oss-120b", {}, (False, None, None, None, False)),
        ("deepseek-v3.2", {}, (False, None, None, None, False)),
        ("llama-4", {}, (True, False, 0, 1e-5, False)),
        ("qwen3-32b", {"cache_dtype": torch.bfloat16}, (True, True, 0, 1e-6, False)),
        ("qwen3-vl-8b", {}, (True, True, 0, 1e-6, False)),
        ("qwen3.5-27b", {}, (True, True, 1, 1e-6, False)),
        ("qwen3.5-27b", {"norm_weights": False}, (True, False, 0, 1e-6, False)),
        ("minimax-m3", {}, (True, True, 1, 1e-6, False)),
        ("gemma-3-27b", {}, (True, True, 1, 1e-6, False)),
        ("gemma-4-31b", {}, (True, True, 0, 1e-6, False)),
        ("gemma-4-31b", {"cache_dtype": None}, (True, True, 0, 1e-6, False)),
        ("gemma-4-31b", {"cache_dtype": torch.bfloat16}, (True, True, 0, 1e-6, True)),
    ],
)
def test_norm(name, overrides, expected):
    options = fused_options(sample(name), "full_attention", overrides)
    assert pick(options, "qk_norm", "norm_weights", "weight_offset", "eps", "v_norm") == expected


def test_a_norm_that_the_fused_op_lacks_or_does_not_know_needs_an_override():
    for changes, message in [({"model_type": "olmo2"}, "olmo2.*qk_norm=False"), ({"use_qk_norm": True}, "use_qk_norm")]:
        with pytest.raises(ValueError, match=message):
            fused_options(PLAIN | changes, None, {})
        assert fused_options(PLAIN | changes, None, {"qk_norm": False})["qk_norm"] is False


def test_eps_is_never_assumed():
    with pytest.raises(ValueError, match="no rms_norm_eps"):
        fused_options(sample("qwen3-32b", "rms_norm_eps"), None, {})
    assert fused_options(sample("qwen3-32b", "rms_norm_eps"), None, {"eps": 1e-3})["eps"] == 1e-3


def test_tail_options():
    expected = {"num_heads": 64, "head_dim": 512, "rotary_dim": 64}
    table = {"frequencies": V4_COMPRESS, "max_positions": 2**20}
    v4_1 = {"model_type": "deepseek_v41", "text_config": sample("deepseek-v4", model_type="deepseek_v41_text")}
    for config in (sample("deepseek-v4"), sample("deepseek-v4", "model_type"), v4_1):
        assert tail_options(config, "compress", {}) == expected | table
    assert tail_options(v4_1, None, {"frequencies": None}) == expected | {"frequencies": None}
    assert pick(tail_options(sample("deepseek-v3.2"), None, {}), "head_dim", "rotary_dim") == (192, 64)


def test_deepseek_v4_has_amplitude_one_in_the_nested_spelling_too():
    nested = {"main": {}, "compress": sample("deepseek-v4")["rope_scaling"]}
    config = sample("deepseek-v4", "rope_scaling", rope_parameters=nested)
    assert [read(config, name)["frequencies"] for name in nested] == [Frequencies(1e4), V4_COMPRESS]


@pytest.mark.parametrize(
    "config", [sample("llama-3.1-8b"), sample("llama-4"), sample("deepseek-v3.2", model_type="minicpm3")]
)
def test_the_tail_op_refuses_a_model_that_turns_other_channels(config):
    with pytest.raises(ValueError, match=r"Use RoPEForward\.from_config"):
        tail_options(config, None, {})


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500000},
        {"rope_theta": 500000.0, "rope_scaling": None, "rope_parameters": None, "head_dim": None, "text_config": None},
        {"rope_theta": 500000, "rope_scaling": {}, "num_key_value_heads": None, "partial_rotary_factor": 1},
        {"rotary_emb_base": 500000, "head_dim": 128.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
        {"rope_parameters": {"rope_theta": 500000}, "rope_theta": 10000},
        {"rope_parameters": {"rope_theta": None, "rope_type": None}, "rope_theta": 500000},
        {"rope_scaling": {"type": "default", "rope_theta": 500000}},
        {"rope_parameters": {"full_attention": {"rope_theta": 500000}, "sliding_attention": None}},
    ],
)
def test_no_default_theta_leaks_in_from_the_other_spelling(spelling):
    options = read(without(PLAIN, "rope_theta") | spelling)
    assert options == read(PLAIN)
    assert pair_frequencies(options["frequencies"], options["rotary_dim"], 2)[1].item() == pytest.approx(0.8146172)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 1.2772589),
        ({"mscale": 1, "mscale_all_dim": 1}, 1.0),
        ({"mscale": 0.707, "mscale_all_dim": 0}, 1.2772589),
        ({"mscale": 2, "mscale_all_dim": 1}, 1.5545177 / 1.2772589),
        ({"mscale": 1, "mscale_all_dim": 1, "attention_factor": 0.5}, 0.5),
        ({"attention_factor": None, "beta_fast": None, "truncate": None, "factor": None}, 1.2772589),
    ],
)
def test_yarn_amplitude(keys, expected):
    frequencies = read(PLAIN | {"rope_scaling": YARN | keys})["frequencies"]
    assert table_amplitude(frequencies) == pytest.approx(expected, rel=1e-7)


def test_dynamic_ntk_measures_against_the_configs_context():
    config = PLAIN | {"rope_scaling": {"type": "dynamic", "factor": 2}}
    scaling = read(config, max_positions=65536)["frequencies"].scaling
    assert scaling == DynamicNTK(factor=2, original_max_positions=8192)
    config["rope_scaling"] |= {"alpha": 1000}
    assert read(config)["frequencies"].scaling == DynamicNTK(alpha=1000)


def test_longrope_with_an_amplitude_for_each_length():
    config = sample("phi-3-tiny", model_type="phimoe")
    config["rope_scaling"] |= {"short_mscale": 1.1, "long_mscale": 1.2}
    assert [table_amplitude(read(config, max_positions=n)["frequencies"]) for n in (4096, 4097)] == [1.1, 1.2]


def test_both_spellings_may_stand_together_if_they_agree():
    config = sample("phi-3-tiny")
    config["rope_parameters"] = config["rope_scaling"] | {"type": "su"}
    assert read(config) == read(sample("phi-3-tiny"))


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi_3s_old_names_for_longrope(name):
    config = sample("phi-3-tiny")
    config["rope_scaling"]["type"] = name
    assert read(config) == read(sample("phi-3-tiny"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"model_type": "not_yet_released"}, False),
        ({"model_type": "not_yet_released", "rope_interleave": True}, True),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 64}, True),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 64, "rope_interleave": False}, False),
        ({"model_type": "aya_vision", "text_config": PLAIN | {"model_type": "cohere2"}}, True),
    ],
)
def test_pairing(changes, expected):
    assert read(PLAIN | changes)["interleaved"] is expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"multi_query": True, "num_kv_heads": 8}, 1),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}, 2),
    ],
)
def test_falcons_kv_heads(changes, expected):
    assert read(PLAIN | changes)["num_kv_heads"] == expected


def test_gemma_4_uses_its_global_head_count_only_where_k_is_v():
    assert read(sample("gemma-4-31b", attention_k_eq_v=False), "full_attention")["num_kv_heads"] == 16


def test_a_second_theta_splits_the_layers_of_an_unlisted_model():
    config = PLAIN | {"swa_rope_theta": 100}
    assert [read(config, name)["frequencies"].theta for name in ("sliding_attention", "full_attention")] == [100, 5e5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder(tmp_path, encoding):
    config = sample("llama-3.1-8b", _name_or_path="modèle")
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert [read(source) for source in (path, str(path), tmp_path, str(tmp_path))] == [read(config)] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a valid config.json"),
        (b'{"rope_theta": 1,\n', "is not a valid config.json.*line 2"),
        (b"\x80\x02\xff\xfe", "is not a valid config.json"),
        (b"[]", "must hold a JSON object, got list"),
        (b'{"rope_theta": 1, "rope_theta": 2}', "rope_theta appears twice, as 1 and as 2"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"broken\.json.*{message}"):
        read(tmp_path / "broken.json")


def test_what_is_not_a_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        read(tmp_path)
    with pytest.raises(TypeError, match=r"config must be .* got NoneType"):
        read(None)


def test_reading_changes_neither_argument():
    config, overrides = sample("gemma-4-31b"), {"num_heads": 4}
    before = copy.deepcopy((config, overrides))
    fused_options(config, "full_attention", overrides)
    assert (config, overrides) == before


def test_reading_does_not_import_transformers():
    code = (
        "import sys; from rope_kernels.configs import rope_options;"
        f"rope_options({PLAIN}, None, {{}}); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=SAMPLES.parents[1]).strip() == "False"


def test_overrides_win():
    overrides = {"num_heads": 4, "num_kv_heads": 1, "max_positions": 64, "dtype": torch.float16, "interleaved": True}
    assert read(sample("llama-3.1-8b"), **overrides) == read(sample("llama-3.1-8b")) | overrides


def test_overrides_excuse_the_keys_they_stand_for():
    overrides = {"num_heads": 2, "head_dim": 64, "frequencies": Frequencies(), "max_positions": 8}
    options = read({"rope_scaling": {"type": "unheard_of"}}, **overrides)
    assert options == overrides | {"num_kv_heads": 2, "rotary_dim": 64, "interleaved": False, "mrope_section": None}


def test_without_frequencies_there_is_no_table():
    options = read(without(PLAIN, "rope_theta", "max_position_embeddings"), frequencies=None)
    assert options["frequencies"] is None
    assert "max_positions" not in options


def test_without_mrope_its_order_goes_too():
    assert pick(read(sample("qwen3-vl-8b"), mrope_section=None), "mrope_section", "mrope_interleaved") == (None, None)


@pytest.mark.parametrize(
    ("name", "layer_type", "overrides", "expected"),
    [
        ("deepseek-v4", "main", {}, (64, 448)),
        ("deepseek-v4", "compress", {"head_dim": 128}, (64, 64)),
        ("deepseek-v3.2", None, {"head_dim": 192}, (64, 128)),
        ("qwen3.5-27b", None, {"head_dim": 128}, (64, None)),
        ("llama-3.1-8b", None, {"head_dim": 64}, (64, None)),
    ],
)
def test_the_rotating_window_follows_an_overridden_head(name, layer_type, overrides, expected):
    assert pick(read(sample(name), layer_type, **overrides), "rotary_dim", "rotary_offset") == expected


@pytest.mark.parametrize(
    ("config", "layer_type", "message"),
    [
        (PLAIN | {"rope_scaling": {"type": "xpos"}}, None, "rope_scaling.type must be one of .* got 'xpos'"),
        (PLAIN | {"rope_parameters": {"rope_type": "Yarn"}}, None, "rope_parameters.rope_type must be .* got 'Yarn'"),
        # Missing keys.
        (without(PLAIN, "rope_theta"), None, "no rope_theta.*frequencies="),
        (without(PLAIN, "max_position_embeddings"), None, "no max_position_embeddings.*max_positions="),
        (without(PLAIN, "num_attention_heads"), None, "no num_attention_heads.*num_heads="),
        (without(PLAIN, "hidden_size"), None, "no head_dim .*hidden_size"),
        (PLAIN | {"rope_scaling": {"factor": 2}}, None, "no rope_scaling.rope_type"),
        (PLAIN | {"rope_scaling": {"type": "linear"}}, None, "no rope_scaling.factor"),
        (PLAIN | {"rope_parameters": without(YARN, "factor")}, None, "no rope_parameters.factor"),
        (PLAIN | {"rope_scaling": without(YARN, ORIGINAL)}, None, f"no rope_scaling.{ORIGINAL}"),
        (PLAIN | {"rope_scaling": YARN | {"rope_type": "llama3"}}, None, "no rope_scaling.low_freq_factor"),
        (PLAIN | {"rope_scaling": YARN | {"rope_type": "longrope"}}, None, "no rope_scaling.short_factor"),
        (PLAIN | {"rope_scaling": {"type": "mrope"}}, None, "no rope_scaling.mrope_section"),
        (sample("qwen3-32b", "head_dim"), None, "no head_dim"),
        (sample("qwen3-vl-8b", "num_key_value_heads"), None, "no text_config.num_key_value_heads"),
        (sample("gemma-3-27b", "rope_local_base_freq"), "sliding_attention", "no text_config.rope_local_base_freq"),
        (sample("gemma-4-31b", "global_head_dim"), "full_attention", "no text_config.global_head_dim"),
        (sample("deepseek-v3.2", "qk_rope_head_dim"), None, "no qk_rope_head_dim"),
        (sample("deepseek-v4", "qk_rope_head_dim"), "main", "no qk_rope_head_dim"),
        (sample("deepseek-v4", "compress_rope_theta"), "compress", "no compress_rope_theta"),
        # Conflicts.
        (PLAIN | {"rotary_emb_base": 1e4}, None, "rope_theta gives 500000.0 but rotary_emb_base gives 10000.0"),
        (PLAIN | {"rope_scaling": YARN | {"type": "linear"}}, None, "rope_type gives 'yarn' but .*type gives 'linear'"),
        (
            PLAIN | {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}},
            None,
            "rope_parameters.rope_type gives 'default' but rope_scaling.rope_type gives 'yarn'",
        ),
        (
            PLAIN | {"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 4}},
            None,
            "rope_parameters.factor gives 4 but rope_scaling.factor gives 16",
        ),
        (PLAIN | {"rope_scaling": YARN, ORIGINAL: 256}, None, f"{ORIGINAL} gives 512 but {ORIGINAL} gives 256"),
        (PLAIN | {"rotary_dim": 32, "partial_rotary_factor": 0.5}, None, "rotary_dim gives 32 but partial_rotary_f"),
        (PLAIN | {"rotary_pct": 0.25, "partial_rotary_factor": 0.5}, None, "factor gives 0.5 but rotary_pct gives"),
        (PLAIN | {"rope_parameters": {"main": {}, "factor": 2}}, None, "rope_parameters.main .*rope_parameters.factor"),
        (sample("deepseek-v3.2", rope_interleave=False), None, "rope_interleave gives False but model_type"),
        (sample("qwen3-vl-8b", rope_scaling={"mrope_interleaved": False}), None, "mrope_interleaved gives False but"),
        (
            sample("gemma-4-31b", per_layer_config={"1": {"head_dim": 128}, "3": {"head_dim": 128}}),
            "full_attention",
            "global_head_dim gives 512 but text_config.per_layer_config.1.head_dim gives 128",
        ),
        (
            sample("gemma-4-31b", "global_head_dim", per_layer_config={"1": {"head_dim": 512}}),
            "full_attention",
            "per_layer_config.1.head_dim gives 512 but text_config.head_dim gives 256",
        ),
        # Layers.
        (sample("gemma-3-27b"), None, "layer_type must be one of 'sliding_attention', 'full_attention', since"),
        (sample("deepseek-v4"), None, "layer_type must be one of 'main', 'compress', since"),
        (sample("gemma-4-31b"), "global", "layer_type must be one of .* got 'global'"),
        (sample("gpt-oss-120b"), "local", "layer_type must be one of .* got 'local'"),
        (sample("qwen3.5-27b"), "linear_attention", "layer_type must be a layer that has RoPE"),
        (PLAIN | {"rope_parameters": {"local": {}, "global": None}}, "global", "must be a layer that has RoPE"),
        # Models that the ops do not describe.
        ({"model_type": "kimi_k3", "text_config": PLAIN | {"model_type": "kimi_linear"}}, None, "kimi_k3.*no RoPE"),
        (PLAIN | {"alibi": True}, None, "alibi.*no RoPE"),
        (PLAIN | {"model_type": "ernie4_5_vl_moe"}, None, "neither chunked nor interleaved"),
        (sample("deepseek-v3.2", model_type="mistral_large4"), None, "learns its frequencies"),
        # Values.
        (PLAIN | {"rope_theta": 0}, None, "rope_theta must be positive"),
        (PLAIN | {"rotary_pct": 25}, None, "rotary_pct must be at most 1"),
    ],
)
def test_a_wrong_config_is_an_error_that_names_the_keys(config, layer_type, message):
    with pytest.raises(ValueError, match=message):
        read(config, layer_type)


@pytest.mark.parametrize(
    ("changes", "layer_type", "message"),
    [
        ({"rope_theta": "500000"}, None, "rope_theta must be a number"),
        ({"head_dim": 64.5}, None, "head_dim must be an integer"),
        ({"rope_scaling": "yarn"}, None, "rope_scaling must be a mapping"),
        ({"rope_scaling": YARN | {"truncate": "false"}}, None, "rope_scaling.truncate must be True or False"),
        ({"rope_scaling": {"mrope_section": 16}}, None, "rope_scaling.mrope_section must be a list"),
        ({}, 0, "layer_type must be a string"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(changes, layer_type, message):
    with pytest.raises(TypeError, match=message):
        read(PLAIN | changes, layer_type)
