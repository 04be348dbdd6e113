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
# All but the first are short, and have four projections in each of three layers.
PROJECTED = {"projection": 4 * 3 * COUNT, "fused": 3, "activation": 3}
ALWAYS_GPU_BOUND = "from rope_kernels.integrations.engines import token_limits; token_limits.GPU_BOUND_PRODUCTS = 0"


def serve(plugin, cache, runs, *prelude, **variables):
    ours = {"ROPE_KERNELS_PLUGIN": "strict" if plugin else "0", "ROPE_KERNELS_ENABLE": "projections"}
    with mock.patch.dict(os.environ, ours | variables, VLLM_CACHE_ROOT=str(cache)):
        output = run_python("-m", "tests.integrations.engines.vllm.serve", json.dumps(runs), *prelude)
    return json.loads(output.splitlines()[-1])


def qwen3_runs(model, *modes):
    return {mode: {"model": str(model), "prompt": [3, 1, 4, 1, 5], "count": COUNT, **MODES[mode]} for mode in modes}


@pytest.fixture(scope="module")
def qwen3(tiny_qwen3, tmp_path_factory):
    """Four processes in turn, with one cache of compiled graphs."""
    cache = tmp_path_factory.mktemp("vllm")
    return {
        "cache": cache,
        "off": serve(False, cache, qwen3_runs(tiny_qwen3, "default")),
        "on": serve(True, cache, qwen3_runs(tiny_qwen3, *MODES)),
        "off again": serve(False, cache, qwen3_runs(tiny_qwen3, *MODES)),
        "on again": serve(True, cache, qwen3_runs(tiny_qwen3, "default", "one graph")),
    }


@pytest.mark.parametrize("mode", MODES)
def test_qwen3_has_four_projections_a_layer_and_the_same_tokens(mode, qwen3):
    on, off = qwen3["on"][mode], qwen3["off again"][mode]
    assert (on["ours"], on["not_built"]) == (PROJECTED, [])
    assert not {"reshape_and_cache_flash", "rotary_embedding", "silu_and_mul"} & set(on["theirs"])
    assert on["tokens"] == off["tokens"]
    assert len(set(on["tokens"])) > 2


@pytest.mark.parametrize("is_gpu_bound", [False, True])
def test_a_prompt_that_no_graph_replays_runs_vllms_code_unless_the_gpu_hides_ours(is_gpu_bound, tiny_qwen3, qwen3):
    runs = qwen3_runs(tiny_qwen3, "default")
    runs["default"]["prompt"] *= 14
    on = serve(True, qwen3["cache"] / "long" if is_gpu_bound else qwen3["cache"], runs, ALWAYS_GPU_BOUND * is_gpu_bound)
    on, off = on["default"], serve(False, qwen3["cache"], runs)["default"]
    # Only the pass that measures memory is past the limit, and yet in the short batches' graph.
    assert on["ours"] == {"projection": 4 * 3 * (COUNT - 1), "fused": 3 + 3 * is_gpu_bound, "activation": 3}
    assert on["theirs"].get("reshape_and_cache_flash", 0) == 3 * (not is_gpu_bound)
    assert (on["passed_on"]["linear"], on["passed_on"]["gate_up"]) == (2 * 3, 3)
    assert on["tokens"] == off["tokens"]
    assert len(set(on["tokens"])) > 2


def test_the_plugin_is_off_unless_asked_for(qwen3):
    for run in qwen3["off again"].values():
        assert (run["ours"], run["log"], run["theirs"]["reshape_and_cache_flash"]) == ({}, [], 3 * COUNT)


def test_one_line_says_what_was_swapped(qwen3):
    (line,) = qwen3["on"]["default"]["log"]
    assert "model.layers.*.self_attn (3): norm + RoPE + KV write in one launch, with the QKV projection" in line
    assert line.endswith("Left to the engine: nothing.")


def test_the_graph_is_split_at_attention_alone(qwen3):
    assert not [op for op in qwen3["on"]["default"]["splitting_ops"] if "rope_kernels" in op]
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
    assert run["ours"] == (PROJECTED if process.startswith("on") else {})
    assert run["tokens"] == qwen3["off"]["default"]["tokens"]


def test_a_cached_graph_does_not_load_with_other_parts_on(tiny_qwen3, qwen3):
    runs = qwen3_runs(tiny_qwen3, "default")
    run = serve(True, qwen3["cache"], runs, ALWAYS_GPU_BOUND, ROPE_KERNELS_DISABLE="projections, pdl")["default"]
    assert (run["loaded"], run["ours"]) == (0, {"fused": 3 * PASSES})
    assert run["log"][0].endswith("Left to the engine: projections: it is in ROPE_KERNELS_DISABLE.")
    assert run["tokens"] == qwen3["off"]["default"]["tokens"]


def test_a_folder_of_graphs_that_the_user_names_serves_the_plugin_on_and_off(tiny_qwen3, qwen3, tmp_path):
    runs = qwen3_runs(tiny_qwen3, "default")
    runs["default"]["compilation_config"] = {"cache_dir": str(tmp_path / "named")}
    on, off = (serve(plugin, tmp_path, runs, VLLM_USE_MEGA_AOT_ARTIFACT="0")["default"] for plugin in (True, False))
    assert (on["ours"], off["ours"]) == (PROJECTED, {})
    assert on["tokens"] == off["tokens"] == qwen3["off"]["default"]["tokens"]


def test_hooks_whose_targets_have_moved_get_one_warning_and_the_rest_are_installed(tiny_qwen3, qwen3, tmp_path):
    moves = """
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.rotary_embedding import packed_qk_rope
del packed_qk_rope.packed_qk_rope_
activation.swiglustep_and_mul_triton = activation.get_act_fn
"""
    run = serve(True, tmp_path, qwen3_runs(tiny_qwen3, "eager"), moves, ROPE_KERNELS_PLUGIN="1")["eager"]
    warning, _ = run["log"]
    assert "has no attribute 'packed_qk_rope_'" in warning
    assert "swiglustep_and_mul_triton has changed" in warning
    assert {"activations", "moonvit"} & set(run["installed"]) == {"activations"}
    assert run["ours"] == PROJECTED
    assert run["tokens"] == qwen3["off again"]["eager"]["tokens"]


# Copying needs the positions, and leaves no choice so close that a last bit could decide it.
OPENING, REST = "Pack my box", " with five dozen liquor jugs, then ring twice and wait by the green door"
SMOLLM2_RUNS = {"eager": EAGER, "compiled": {}, "own code, eager": OWN_CODE | EAGER, "own code, compiled": OWN_CODE}


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    tokenizer, cache = AutoTokenizer.from_pretrained(SMOLLM2), tmp_path_factory.mktemp("vllm")
    request = {"model": SMOLLM2, "prompt": tokenizer(f"{OPENING}{REST}. Again: {OPENING}")["input_ids"], "count": COUNT}
    runs = {name: request | arguments for name, arguments in SMOLLM2_RUNS.items()}
    return tokenizer, serve(False, cache, runs), serve(True, cache, runs)


@pytest.mark.network
@pytest.mark.parametrize("name", SMOLLM2_RUNS)
def test_smollm2_gives_the_same_tokens(name, smollm2):
    tokenizer, off, on = smollm2
    assert tokenizer.decode(off[name]["tokens"]) == REST
    assert on[name]["tokens"] == off[name]["tokens"]
    assert on[name]["pieces"] == off[name]["pieces"] == (2 * 30 + 1 if "compiled" in name else 0)
    assert off[name]["ours"] == {}
    # The prompt is too long for a projection.
    assert on[name]["ours"] == {"projection": 4 * 30 * (COUNT - 1), "fused": 2 * 30, "activation": 2 * 30}
