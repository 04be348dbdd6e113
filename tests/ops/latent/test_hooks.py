"""Each hook for an MLA model gives the values of the engine's kernels that it replaces."""

import pytest
import torch

from benchmark.suites.fused import shuffled_slots
from benchmark.suites.mla import WORKLOADS

TOKENS = 131  # the last page is not full


def test_each_token_has_a_slot_of_its_own_within_the_pages():
    slots, pages = shuffled_slots(TOKENS, 64, "cpu")
    assert (len(slots.unique()), bool(slots.max() < pages * 64)) == (TOKENS, True)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.label)
def test_a_hook_gives_what_the_engines_kernels_do(workload):
    ((engine, theirs),) = workload.peers().items()
    pytest.importorskip(engine.lower())
    results = []
    for provider in (workload.ours, theirs):
        torch.manual_seed(0)
        buffers = workload.buffers(TOKENS, "cuda")
        results.append([values.double() for values in workload.decoded(provider(buffers)(), buffers)])
    # We round to BF16 before a quantizer and the engines mostly do not, which moves one code in 32 by a step.
    # SGLang's packed rows have scales that are no powers of two, so there every code differs.
    bound = 2**-4 if engine == "SGLang" and workload.cache_format else 2**-5
    for ours, wanted in zip(*results, strict=True):
        assert (ours - wanted).norm() <= bound * wanted.norm()
