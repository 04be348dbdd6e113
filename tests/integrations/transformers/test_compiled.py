"""Patched models under torch.compile."""

import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.autograd import DeviceType

from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import (
    LAYERS,
    assert_close,
    assert_same_caches,
    decode,
    new_cache,
    tiny,
    tokens,
    twins,
)

STEPS = (4, 1, 1, 1, 1)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def our_ops(graph):
    return sum("rope_kernels" in str(node.target) for node in graph.graph.nodes if node.op == "call_function")


def assert_decodes_as_stock(model, stock, step, kind="static", **options):
    cache, stock_cache = new_cache(model, kind), new_cache(stock, kind)
    assert_close(decode(model, cache, step, **options), decode(stock, stock_cache, **options))
    assert_same_caches(cache, stock_cache)


def test_decode_is_one_graph_with_two_ops_a_layer(device):
    model, stock = twins("qwen3", device)
    patch(model)
    step = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    _, (code,) = run_and_get_code(assert_decodes_as_stock, model, stock, step, chunks=STEPS)
    assert len(re.findall(r"^ +(?:\w+ = )?torch\.ops\.rope_kernels\.", code, re.MULTILINE)) == 2 * LAYERS
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("model_type", "kind", "options"),
    [
        ("llama", "static", {"chunks": (2, 3, 4, 5)}),
        ("phi3", "static", {"chunks": STEPS, "batch": 1, "padded": False}),
        ("gemma", "dynamic", {"chunks": STEPS}),
    ],
)
def test_other_models_caches_and_token_counts(model_type, kind, options, device):
    model, stock = twins(model_type, device)
    patch(model)
    backend = CompileCounterWithBackend("aot_eager")
    assert_decodes_as_stock(model, stock, torch.compile(model, fullgraph=True, backend=backend), kind, **options)
    assert [our_ops(graph) for graph in backend.graphs] in ([2 * LAYERS], [2 * LAYERS] * 2)


def test_layers_of_different_lengths_keep_their_own(device):
    model, stock = twins("qwen3", device)
    patch(model)
    caches = []
    for each, step in ((model, torch.compile(model, fullgraph=True, backend="aot_eager")), (stock, stock)):
        caches.append(new_cache(each, "static"))
        decode(each, caches[-1], padded=False)
        caches[-1].layers[1].cumulative_length.sub_(3)
        with torch.no_grad():
            step(tokens(device, length=1), past_key_values=caches[-1])
    assert_same_caches(*caches)


def test_layers_compiled_one_by_one(device):
    model, stock = twins("qwen3", device)
    patch(model)
    backend = CompileCounterWithBackend("aot_eager")
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_decodes_as_stock(model, stock, model, chunks=(1, 1, 1), padded=False)
    assert {our_ops(graph) for graph in backend.graphs} == {2}


def test_a_graph_break_inside_a_layer(device):
    model, stock = twins("qwen3", device)
    patch(model)
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_decodes_as_stock(model, stock, torch.compile(model, backend="eager"), chunks=(4, 1, 1))
    assert counters["graph_break"]


@torch.no_grad()
def test_undo_reaches_a_compiled_model(device):
    model, backend = tiny("llama", device), CompileCounterWithBackend("eager")
    report, compiled = patch(model), torch.compile(model, fullgraph=True, backend=backend)
    patched = compiled(tokens(device), use_cache=False).logits
    report.undo()
    assert_close(compiled(tokens(device), use_cache=False).logits, patched)
    assert [our_ops(graph) for graph in backend.graphs] == [2 * LAYERS, 0]


@torch.no_grad()
def test_a_strict_export_holds_the_kernels(device):
    (model, stock), ids = twins("qwen3", device), tokens(device)
    patch(model)
    program = torch.export.export(model, (ids,), {"use_cache": False}, strict=True)
    assert our_ops(program) == 2 * LAYERS
    assert_close(program.module()(ids, use_cache=False).logits, stock(ids).logits)


@pytest.mark.gpu
@torch.no_grad()
def test_a_patched_layer_launches_fewer_kernels():
    def launches(layers, patched):
        torch.compiler.reset()
        model = tiny("qwen3", "cuda", torch.bfloat16, num_hidden_layers=layers)
        patch(model, rope=patched, gate=patched)
        step, cache = torch.compile(model, fullgraph=True), new_cache(model, "static")
        token = tokens("cuda", batch=1, length=1)
        for run in (model, step):
            run(token, past_key_values=cache)
        with torch.profiler.profile() as profiler:
            step(token, past_key_values=cache)
            torch.cuda.synchronize()
        return sum(event.device_type == DeviceType.CUDA for event in profiler.events())

    # The table, the positions, the slots and the lengths cost four launches a step, and a layer saves three.
    assert 0 < launches(6, patched=True) <= launches(6, patched=False) + 4 - 2 * 6
