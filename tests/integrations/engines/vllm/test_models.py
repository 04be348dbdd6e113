"""Whole models, in processes of their own, where vLLM finds the plugin by its entry point and compiles as it would."""

import json
import os
from unittest import mock

import pytest
from transformers import AutoTokenizer

from tests.support.processes import run_python

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER = {"enforce_eager": True}
# vLLM gives a Llama to transformers' code. Its own code for that architecture goes by Mistral's name.
OWN_CODE = {"hf_overrides": {"architectures": ["MistralForCausalLM"]}}
MODES = {
    "default": {},
    "one graph": {"compilation_config": {"splitting_ops": []}},
    "custom ops": {"compilation_config": {"custom_ops": ["none", "+silu_and_mul"]}, "kv_cache_dtype": "fp8"},
    "eager": EAGER,
}
COUNT = 16
# One pass measures memory, and then there is one for each token.
PASSES = 1 + COUNT
LATER_SEAMS = "vision, activations, quantizers, mla_cache, kimi_mla, deepseek_v4"


def serve(plugin, cache, runs, *prelude):
    with mock.patch.dict(os.environ, ROPE_KERNELS_PLUGIN=str(int(plugin)), VLLM_CACHE_ROOT=str(cache)):
        output = run_python("-m", "tests.integrations.engines.vllm.serve", json.dumps(runs), *prelude)
    return json.loads(output.splitlines()[-1])


def qwen3_runs(model, *modes):
    return {mode: {"model": str(model), "prompt": [3, 1, 4, 1, 5], "count": COUNT, **MODES[mode]} for mode in modes}


@pytest.fixture(scope="module")
def qwen3(tiny_qwen3, tmp_path_factory):
    """Four processes in turn, with one cache of compiled graphs."""
    cache = tmp_path_factory.mktemp("vllm")
    return {
        "off": serve(False, cache, qwen3_runs(tiny_qwen3, "default")),
        "on": serve(True, cache, qwen3_runs(tiny_qwen3, *MODES)),
        "off again": serve(False, cache, qwen3_runs(tiny_qwen3, *MODES)),
        "on again": serve(True, cache, qwen3_runs(tiny_qwen3, "default", "one graph")),
    }


@pytest.mark.parametrize("mode", MODES)
def test_qwen3_has_one_launch_a_layer_and_the_same_tokens(mode, qwen3):
    on, off = qwen3["on"][mode], qwen3["off again"][mode]
    gates = {"activation": 3 * PASSES} if mode in ("custom ops", "eager") else {}
    assert on["ours"] == {"fused": 3 * PASSES, **gates}
    assert not {"reshape_and_cache_flash", "rotary_embedding", "silu_and_mul"} & set(on["theirs"])
    assert on["tokens"] == off["tokens"]
    assert len(set(on["tokens"])) > 2


def test_the_plugin_is_off_unless_asked_for(qwen3):
    for run in qwen3["off again"].values():
        assert (run["ours"], run["log"], run["theirs"]["reshape_and_cache_flash"]) == ({}, [], 3 * COUNT)


def test_one_line_says_what_was_swapped(qwen3):
    (line,) = qwen3["on"]["default"]["log"]
    assert f"swapped: prologue, rope, mrope, mla_rope, norm_rope, moonvit, {LATER_SEAMS}." in line
    assert "3 Qwen3Attention fused" in line


def test_the_graph_is_split_into_no_more_pieces(qwen3):
    assert qwen3["on"]["default"]["pieces"] == qwen3["off"]["default"]["pieces"] == 7


@pytest.mark.parametrize(
    ("process", "mode", "loads"),
    [
        ("on", "default", False),
        ("off again", "default", True),
        ("off again", "one graph", False),
        ("on again", "default", True),
        ("on again", "one graph", True),
    ],
)
def test_a_cached_graph_loads_only_with_the_plugin_as_it_was(process, mode, loads, qwen3):
    run = qwen3[process][mode]
    assert (run["loaded"], run["compiled"]) == (int(loads), int(not loads))
    assert run["ours"] == ({"fused": 3 * PASSES} if process.startswith("on") else {})
    assert run["tokens"] == qwen3["off"]["default"]["tokens"]


def test_a_seam_that_has_moved_gets_a_warning_and_vllms_code(tiny_qwen3, qwen3, tmp_path):
    moves = """
from vllm.model_executor.layers.rotary_embedding import packed_qk_rope
from vllm.model_executor.layers.attention import attention
del packed_qk_rope.packed_qk_rope_
attention.unified_kv_cache_update = attention.unified_kv_cache_update_fake
"""
    run = serve(True, tmp_path, qwen3_runs(tiny_qwen3, "eager"), moves)["eager"]
    prologue, moonvit, summary = run["log"]
    assert "unified_kv_cache_update has changed" in prologue
    assert "'moonvit'" in moonvit
    assert f"swapped: rope, mrope, mla_rope, norm_rope, {LATER_SEAMS}." in summary
    assert run["ours"] == {"rope": 3 * PASSES, "activation": 3 * PASSES}
    assert run["tokens"] == qwen3["off again"]["eager"]["tokens"]


# Copying needs the positions, and leaves no choice so close that a last bit could decide it.
OPENING, REST = "Pack my box", " with five dozen liquor jugs, then ring twice and wait by the green door"
SMOLLM2_RUNS = {
    "eager": (EAGER, {"activation"}),
    "compiled": ({}, set()),
    "own code, eager": (OWN_CODE | EAGER, {"activation", "fused"}),
    "own code, compiled": (OWN_CODE, {"fused"}),
}


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    tokenizer, cache = AutoTokenizer.from_pretrained(SMOLLM2), tmp_path_factory.mktemp("vllm")
    request = {"model": SMOLLM2, "prompt": tokenizer(f"{OPENING}{REST}. Again: {OPENING}")["input_ids"], "count": COUNT}
    runs = {name: request | arguments for name, (arguments, _) in SMOLLM2_RUNS.items()}
    return tokenizer, serve(False, cache, runs), serve(True, cache, runs)


@pytest.mark.network
@pytest.mark.parametrize("name", SMOLLM2_RUNS)
def test_smollm2_gives_the_same_tokens(name, smollm2):
    tokenizer, off, on = smollm2
    assert tokenizer.decode(off[name]["tokens"]) == REST
    assert on[name]["tokens"] == off[name]["tokens"]
    assert on[name]["pieces"] == off[name]["pieces"] == (2 * 30 + 1 if "compiled" in name else 0)
    assert off[name]["ours"] == {}
    assert on[name]["ours"] == dict.fromkeys(SMOLLM2_RUNS[name][1], 30 * PASSES)
