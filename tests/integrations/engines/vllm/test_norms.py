"""Which of a compiled graph's norms become ours, and the kernel that is swapped where nothing is compiled."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional

from rope_kernels.integrations.vllm import report
from tests.integrations.engines import models
from tests.integrations.engines.models import HIDDEN
from tests.integrations.engines.vllm.layers import load

# isort: split
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from rope_kernels.integrations.vllm.compile_ranges import our_pass
from rope_kernels.integrations.vllm.norm_pass import CHECKED_NORMS

pytestmark = pytest.mark.usefixtures("projections", "fresh_dynamo")


def with_residual(norm, x, residual, weight):
    y, total = norm(x, residual)
    return functional.linear(y, weight), total


def with_its_own_add(norm, x, residual, weight):
    total = x[None] + residual[None]
    return functional.linear(norm(total), weight)[0], total[0]


def alone(norm, x, residual, weight):
    return (norm(x),)


def with_a_scaled_add(norm, x, residual, weight):
    total = torch.add(x, residual, alpha=0.5)
    return norm(total), total


def with_a_broadcast_add(norm, x, residual, weight):
    return (norm(x + residual[0]),)


def after_a_product(norm, x, residual, weight):
    return norm(x * 2, residual)


def before_a_product(norm, x, residual, weight):
    return (norm(x) * residual,)


def of_strided_rows(norm, x, residual, weight):
    return (norm(x[::2]),)


def after_an_all_reduce(norm, x, residual, weight):
    return norm(torch.ops.vllm.all_reduce(x, get_tp_group().unique_name), residual)


@pytest.fixture
def compiled(configure, ours):
    """Runs a function of a norm both ways, and returns our launches."""

    def run(function, kind=RMSNorm, fewest_tokens=1, **attributes):
        config = configure()
        CHECKED_NORMS.clear()
        norm, chooser = load(config, models.randomize(kind(HIDDEN, 1e-3))), our_pass(config)
        vars(chooser).update({"has_graphs": True, **attributes})
        x, residual, weight = torch.randn(8, HIDDEN), torch.randn(8, HIDDEN), torch.randn(24, HIDDEN)

        def backend(module, inputs):
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.maybe_inplace
            ):
                node.target = torch.ops.vllm_ir.fused_add_rms_norm.default  # as vLLM's first pass does
            module.recompile()
            return aot_autograd(fw_compiler=apply_pass, decompositions=select_decomp_table())(module, inputs)

        def apply_pass(module, inputs):
            with pass_context(Range(fewest_tokens, 4096)):
                chooser(module.graph)
            module.graph.lint()
            module.recompile()
            return module

        before = x.clone(), residual.clone()
        actual = torch.compile(function, backend=backend, fullgraph=True)(norm, x, residual, weight)
        assert all(map(torch.equal, (x, residual), before))
        for found, wanted in zip(actual, function(norm, *before, weight), strict=True):
            models.assert_close(found, wanted)
        return ours["norm"]

    return run


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize("function", [with_residual, with_its_own_add, alone, with_a_scaled_add])
def test_a_norm_between_launches_is_ours(function, kind, compiled):
    assert compiled(function, kind) == 1
    assert report().fused[""].startswith("add + norm")


@pytest.mark.parametrize("function", [after_a_product, before_a_product, of_strided_rows, with_a_broadcast_add])
def test_one_that_inductor_would_join_to_another_step_is_left(function, compiled):
    assert compiled(function) == 0


@pytest.mark.parametrize("settings", [{"fewest_tokens": 513}, {"has_graphs": False}], ids=str)
def test_so_is_one_that_no_graph_replays(settings, compiled):
    assert compiled(with_residual, **settings) == 0


def test_and_one_under_batch_invariance(compiled, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")  # or 0.36 would compile nothing
    assert compiled(with_residual) == 0


@pytest.mark.parametrize("is_fused", [False, True])
def test_and_one_that_vllm_joins_to_an_all_reduce(is_fused, compiled, monkeypatch):
    monkeypatch.setattr("vllm.distributed.parallel_state.GroupCoordinator._all_reduce_out_place", lambda _, x: x + 0)
    assert compiled(after_an_all_reduce, fuses_communication=is_fused) == (not is_fused)


@pytest.mark.parametrize("in_graph", [False, True])
def test_an_uncompiled_model_has_our_kernel_in_its_graphs(in_graph, configure, ours, theirs):
    configure(in_graph=in_graph, enforce_eager=True)
    norm, (x, residual) = models.randomize(RMSNorm(HIDDEN)), torch.randn(2, 7, HIDDEN)
    total = x + residual
    y, stored = norm(x, residual)
    assert (ours, theirs) == (({"norm": 1}, {}) if in_graph else ({}, {"fused_add_rms_norm": 1}))
    assert torch.equal(stored, total)
    models.assert_close(y, functional.rms_norm(total.double(), [HIDDEN], norm.weight.double(), 1e-6))
