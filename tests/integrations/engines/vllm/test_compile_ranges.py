"""The graphs for the batches that no CUDA graph replays. Whole models are compiled in `test_models.py`."""

import pytest
import torch

from rope_kernels.integrations.engines import token_limits
from tests.integrations.engines import models
from tests.integrations.engines.models import HEAD_DIM, HEADS, HIDDEN, KV_HEADS
from tests.integrations.engines.vllm.layers import AXES, POSITIONS, build, run
from tests.integrations.engines.vllm.test_prologue import NORMED, UNNORMED, with_fp8_scales

# isort: split
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.config import CUDAGraphMode

from rope_kernels.integrations.vllm import compile_ranges

pytestmark = pytest.mark.usefixtures("projections", "fresh_dynamo")

MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [8, 12, 12]}


def only_vllms_way(module, example_inputs):
    """A backend that drops our launch."""
    for node in list(module.graph.nodes):
        if node.target is torch.ops.vllm.rope_kernels_either:
            node.replace_all_uses_with(node.args[1])
        elif node.target in (torch.ops.vllm.rope_kernels_qkv, torch.ops.vllm.rope_kernels_norm_rope_cache):
            module.graph.erase_node(node)
    module.recompile()
    return module


def both_ways(config, layer, **arguments):
    layer.compile(backend=only_vllms_way, fullgraph=True)
    return [run(config, layer, swapped, **arguments) for swapped in (True, False)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*NORMED, *UNNORMED, ("qwen3.Qwen3Attention", {"rope_parameters": MROPE})],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_traced_layer_has_vllms_own_way_too(kind, settings, configure, ours):
    config, positions = configure(), AXES if settings.get("rope_parameters") is MROPE else POSITIONS
    for traced, stock in zip(*both_ways(config, build(config, kind, **settings), positions=positions), strict=True):
        models.assert_close(traced, stock)
    assert set(ours) <= {"projection"}  # of its output


@pytest.mark.parametrize("disabled", ["", "projections"])
def test_and_with_an_fp8_cache(disabled, configure, monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_ENABLE", "" if disabled else "projections")
    config = configure(kv_cache_dtype="fp8")
    (output, cache), (stock_output, stock_cache) = both_ways(config, with_fp8_scales(build(config), 2))
    models.assert_close(output, stock_output)
    assert cache.any()
    assert torch.equal(cache, stock_cache)


@pytest.mark.parametrize(
    ("compilation", "graphs", "most_tokens", "ends"),
    [
        ({}, "FULL_AND_PIECEWISE", 2048, [64, 512, 999, 2048]),
        ({}, "FULL_AND_PIECEWISE", 800, [64, 512, 800]),
        ({}, "FULL_AND_PIECEWISE", 512, [64, 512]),
        ({}, "FULL_DECODE_ONLY", 2048, [64, 999, 2048]),
        ({"mode": "DYNAMO_TRACE_ONCE"}, "NONE", 2048, [2048]),
        ({"backend": "eager"}, "NONE", 2048, [2048]),
        ({"inductor_compile_config": {compile_ranges.PASS_KEY: CallableInductorPass(print, "")}}, "NONE", 2048, [2048]),
    ],
)
def test_where_the_ranges_end(compilation, graphs, most_tokens, ends, configure, monkeypatch):
    monkeypatch.setattr(token_limits, "GPU_BOUND_PRODUCTS", 1000 * HIDDEN * (HEADS + 2 * KV_HEADS) * HEAD_DIM)
    config = configure(compilation_config=compilation, max_num_batched_tokens=most_tokens, max_num_seqs=8)
    config.compilation_config.cudagraph_mode = CUDAGraphMode[graphs]
    config.compilation_config.max_cudagraph_capture_size = 512
    layer = build(config)
    assert config.compilation_config.compile_ranges_endpoints == ends
    assert layer.attn.rope_kernels_prologue.traces_both == (not compilation)
