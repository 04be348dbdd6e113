"""The residual norm, which is ours only in CUDA graphs."""

import pytest
import torch

from rope_kernels.integrations.sglang import report
from tests.integrations.engines import models
from tests.integrations.engines.models import HIDDEN
from tests.integrations.engines.sglang.layers import load

# isort: split
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.runtime_context import get_flags

pytestmark = pytest.mark.usefixtures("projections")


class Doubled(RMSNorm):
    def forward_cuda(self, x, residual):
        x, residual = super().forward_cuda(x, residual)
        return 2 * x, residual


@pytest.mark.parametrize(
    ("in_graph", "options", "addend", "is_ours"),
    [
        (True, {}, False, True),
        (False, {}, False, False),
        (True, {}, True, False),
        (True, {"fp32_residual": True}, False, False),
    ],
)
def test_the_plain_norm_is_ours_in_a_graph(in_graph, options, addend, is_ours, request, ours, theirs):
    if in_graph:
        request.getfixturevalue("capturing")
    norm, (x, residual, third) = load(models.randomize(RMSNorm(HIDDEN, **options))), torch.randn(3, 7, HIDDEN)
    wanted = norm.forward_native(x.clone(), residual.clone(), third if addend else None)
    for actual, expected in zip(norm(x, residual, third if addend else None), wanted, strict=True):
        models.assert_close(actual, expected)
    assert (ours, theirs) == (({"norm": 1}, {}) if is_ours else ({}, {"fused_add_rmsnorm": 1}))


def test_it_is_ours_in_a_full_prefill_graph(monkeypatch, ours):
    monkeypatch.setattr(get_flags().dp, "capturing_prefill_graph", True)
    load(RMSNorm(HIDDEN))(*torch.randn(2, 7, HIDDEN))
    assert ours == {"norm": 1}


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (Doubled, {}, "it does not run SGLang's CUDA kernel"),
        (RMSNorm, {"force_native": True}, "it does not run SGLang's CUDA kernel"),
        (RMSNorm, {"fp32_residual": True}, "it has other roundings, or normalizes by a part of its row"),
    ],
)
def test_another_norm_is_left_with_its_reason(kind, options, reason, ours):
    load(kind(HIDDEN, **options))(*torch.randn(2, 7, HIDDEN))
    assert (ours, report().fused, report().left) == ({}, {}, {"layer": reason})


@pytest.mark.usefixtures("capturing")
def test_it_is_sglangs_while_that_compiles_and_ours_again_after(ours):
    norm = load(RMSNorm(HIDDEN))
    norm.enter_torch_compile(7)
    norm(*torch.randn(2, 7, HIDDEN))
    assert ours == {}
    norm.leave_torch_compile()
    norm(*torch.randn(2, 7, HIDDEN))
    assert ours == {"norm": 1}


def test_a_trace_made_for_a_prefill_graph_still_holds_after_the_capture(monkeypatch, ours):
    norm, graphs = load(RMSNorm(HIDDEN)), []
    monkeypatch.setattr(RMSNorm, "forward_cuda", RMSNorm.forward_native)  # Dynamo cannot trace the kernel's stand-in
    compiled = torch.compile(norm, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for is_captured in (True, False):
        monkeypatch.setattr(get_flags().dp, "capturing_prefill_graph", is_captured)
        compiled(torch.randn(7, HIDDEN), torch.randn(7, HIDDEN))
    assert (len(graphs), ours) == (1, {})
