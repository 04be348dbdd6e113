"""`python -m rope_kernels build`. The engines' own tests hold it to what their models run."""

import json
from pathlib import Path

import pytest
import torch

import rope_kernels as rk
from benchmark.engines.models import MODELS
from rope_kernels.commands import main
from rope_kernels.commands.model_ops import Serving, model_ops
from rope_kernels.runtime import compiler, entries
from tests.integrations.engines.prebuilding import kernels

QWEN3 = MODELS["Qwen3-0.6B"]
SAMPLES = Path(__file__).parents[1] / "configs" / "samples"


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs the command with a compiler that writes down what it was given, and returns that."""
    monkeypatch.setattr(compiler, "_compile", lambda variant: (repr(variant), b"code"))

    def run(*arguments, config=QWEN3):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        assert main(["build", str(tmp_path), "--arch", "sm_90a", "--out", str(tmp_path / "out"), *arguments]) == 0
        return {entries.read(path)[0] for path in (tmp_path / "out").iterdir()}

    return run


def test_it_has_the_ops_from_the_config_for_each_size_and_cache(build):
    built = build("--tp", "1", "4", "--kv-cache", "auto", "fp8", "--engine")
    for tp_size in (1, 4):
        ops = [rk.RoPEForward.from_config(QWEN3, tp_size=tp_size)]
        for cache in (None, torch.bfloat16, torch.float8_e4m3fn):
            ops.append(rk.FusedRoPEForward.from_config(QWEN3, tp_size=tp_size, cache_dtype=cache))
        assert all(kernels(op) <= built for op in ops)
    assert not kernels(rk.RoPEForward.from_config(QWEN3, tp_size=2)) & built
    assert not any("RingSpec" in each for each in built)


def test_a_second_run_compiles_only_what_is_new_or_damaged(build, tmp_path, capsys):
    first = build()
    next((tmp_path / "out").iterdir()).write_bytes(b"damaged")
    assert build() == first
    assert capsys.readouterr().out.endswith(f"has all {len(first)} kernels, of which 1 are new.\n")
    assert build("--sms", "114") > first


def test_an_architecture_is_built_as_a_gpu_names_it(build):
    assert build("--arch", "sm_90") == build()


def test_the_folder_may_be_under_the_home(build, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert build("--out=~/out")


@pytest.mark.parametrize(
    "stated",
    [{"kv_cache_scheme": {"type": "float", "num_bits": 8}}, {"quantization": {"kv_cache_quant_algo": "FP8"}}],
    ids=["compressed-tensors", "ModelOpt"],
)
def test_a_checkpoint_with_scales_for_its_cache_gets_an_fp8_one_too(stated, build):
    assert build(config=QWEN3 | {"quantization_config": stated}) == build("--kv-cache", "auto", "fp8")


def test_projections_are_built_only_where_the_plugins_will_run_them(build, monkeypatch):
    assert not any("DirectSpec" in each for each in build("--arch", "sm_80", "--kv-cache", "fp8", "--weights", "fp8"))
    monkeypatch.setenv("ROPE_KERNELS_ENABLE", "projections")
    assert any("DirectSpec" in each for each in build("--arch", "sm_100a", "--weights", "plain", "fp8_block"))


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("{", [], "is not a valid config.json"),
        ({"model_type": "llama"}, [], "config has no num_attention_heads"),
        (QWEN3 | {"rms_norm_eps": None}, [], "config has no rms_norm_eps"),
        (QWEN3 | {"hidden_size": None}, [], "config has no hidden_size"),
        (QWEN3 | {"intermediate_size": "wide"}, [], "intermediate_size must be an integer"),
        (QWEN3 | {"quantization_config": "fp8"}, [], "quantization_config must be a mapping"),
        (QWEN3 | {"quantization_config": {"config_groups": [1]}}, [], "config_groups must be a mapping"),
        (QWEN3 | {"vision_config": {"num_heads": "all"}}, [], "vision_config.num_heads must be an integer"),
        (QWEN3 | {"attention_value_scale": "half"}, [], "attention_value_scale must be"),
        (QWEN3, ["--tp", "3"], "tp_size must divide"),
        (QWEN3, ["--arch", "hopper"], "arch must be sm_80 or later"),
        (QWEN3, ["--op", "[1]"], "--op must be as the error"),
        (QWEN3, ["--op", '{"$class": "rope_kernels:NoOp"}'], "--op must be as the error"),
    ],
)
def test_bad_input_is_a_clear_error_and_nothing_is_written(config, arguments, message, build, tmp_path):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        build(*arguments, config=config)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_each_sample_gives_each_plugin_ops_of_its_own(path):
    alone = len(model_ops(path, Serving([], cache="fp8")))
    for engine in ("vllm", "sglang"):
        assert len(model_ops(path, Serving([engine], cache="fp8", projects=False))) > alone


def test_the_dtype_is_the_configs_unless_it_is_given():
    for stated, given, dtype in [
        ("float16", None, "float16"),
        ("float32", None, "bfloat16"),
        ("float32", "float16", "float16"),
    ]:
        ops = model_ops(QWEN3 | {"torch_dtype": stated}, Serving(["vllm"], dtype=given))
        assert {op.options["dtype"] for op in ops} == {getattr(torch, dtype)}
