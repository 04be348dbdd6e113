"""The plugins' token limits, against the stored times of `benchmark.shapes`."""

import pytest
import torch

from benchmark import results, shapes
from rope_kernels.integrations.engines import token_limits

RUNS = results.engine_runs("shapes-*")
each_gpu = pytest.mark.parametrize("stored", RUNS, ids=lambda stored: stored["run"]["device"])


def ratios(stored):
    """Each shape and token count, with whether the plugins project it, and the peer's time over ours."""
    for case in stored["cases"]:
        shape = case["rows"], case["columns"], case["epilogue"], case["is_fp8"]
        limit = token_limits.timed_limit(stored["run"]["device"], *shape)
        assert not limit or str(limit) in case["times"], shape
        for tokens, (peer, ours, *_) in case["times"].items():
            yield (*shape, tokens), int(tokens) <= limit, peer / ours


def test_each_gpu_with_limits_has_been_timed_on_every_shape():
    assert [stored["run"]["device"] for stored in RUNS] == [token_limits.H100, token_limits.H200]
    assert {len(stored["cases"]) for stored in RUNS} == {len(shapes.linears())}


@each_gpu
def test_no_projection_runs_where_it_lost(stored):
    assert [(name, ratio) for name, projected, ratio in ratios(stored) if projected and ratio < 0.99] == []


@each_gpu
def test_most_clear_gains_are_taken(stored):
    taken = [projected for _, projected, ratio in ratios(stored) if ratio > 1.05]
    assert sum(taken) > 0.8 * len(taken)


def test_an_eager_fp8_layer_needs_twice_the_tokens_to_hide_the_host():
    plain, fp8 = (torch.empty(0, dtype=dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    layers = [], [plain], [plain, fp8]
    assert [token_limits.gpu_bound_tokens(6144 * 4096, weights) for weights in layers] == [1986, 1986, 3973]
