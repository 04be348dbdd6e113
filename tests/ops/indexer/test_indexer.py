"""The indexer's prologue against the oracles, and read as the kernel that scores the keys reads it."""

import re

import pytest
import torch

from tests.ops.latent.test_latent import LAYOUTS
from tests.ops.test_errors import assert_refused, warm_call
from tests.support import oracle
from tests.support.calls import OWN_TABLE
from tests.support.geometries import INDEXERS, indexer
from tests.support.indexer_calls import read_keys
from tests.support.parameters import over
from tests.support.schedules import forced

Q_ALONE, WHOLE = indexer(2), indexer(2, cache_scales="fp32", topk=8)
BAD_OPTIONS = [
    ({"num_heads": 0}, ValueError, "num_heads must be at least 1, got 0"),
    ({"rotary_dim": 24}, ValueError, "rotary_dim must be a multiple of 16, got 24"),
    ({"rotary_offset": 4}, ValueError, "rotary_offset must be a multiple of 8, got 4"),
    ({"rotary_offset": 72}, ValueError, "at most head_dim=128, got 72 + 64"),
    ({"cache_scales": "fp4"}, ValueError, "cache_scales must be one of None, 'fp32', 'ue8m0', got 'fp4'"),
    ({"weight_scale": torch.inf}, ValueError, "weight_scale must be finite"),
    ({"topk": 2.0}, TypeError, "topk must be an integer"),
]
BAD_ARGUMENTS = {
    "a spare k": (Q_ALONE, lambda a: {"k": a["q"][:, 0]}, ValueError, "k must be None when cache_scales is None"),
    "no bias": (WHOLE, lambda a: {"k_bias": None}, TypeError, "k_bias must be a torch.Tensor, got None"),
    "a narrow weight": (WHOLE, lambda a: {"k_weight": a["k_weight"].bfloat16()}, TypeError, "dtype torch.float32"),
    "too few weights": (WHOLE, lambda a: {"weights": a["weights"][:, :1]}, ValueError, "[8, 2], got [8, 1]"),
    "a short top-k": (WHOLE, lambda a: {"topk_out": a["topk_out"][:7]}, ValueError, "topk_out must have shape"),
    "gaps in a page": (WHOLE, lambda a: {"cache": a["cache"][:, ::2]}, ValueError, "strides (any, 132, 1)"),
}


@over("geometry", INDEXERS)
def test_real_and_odd_geometries(geometry, device):
    op = geometry.construct().prepare(device)
    for layout in LAYOUTS.values():
        for tokens in (0, 1, 37, *[700] * (device == "cuda")):
            geometry.call(tokens, device, layout, op).check()


@pytest.mark.gpu
@over("geometry", INDEXERS)
def test_every_tiling(geometry):
    for tiling in geometry.construct()._widest.tilings():
        with forced(tiling):
            geometry.call(150, "cuda").check()


@pytest.mark.parametrize("cache_scales", ["fp32", "ue8m0"])
def test_the_scores_are_those_of_the_unquantized_indexer(cache_scales, device):
    call = indexer(32, cache_scales=cache_scales, weight_scale=1 / 64, **OWN_TABLE).call(40, device)
    given = call.arguments
    given["q"].normal_().mul_(torch.logspace(-2, 2, 32, device=device)[:, None])
    given["positions"].random_(OWN_TABLE["max_positions"])
    given["slots"].copy_(torch.randperm(40))
    call.execute()

    def scores(q, k, weights):
        return (torch.einsum("thc,kc->thk", q.double(), k.double()).relu() * weights.double()[..., None]).sum(dim=1)

    angles, affine = call.angles(given), (given["k_weight"].double(), given["k_bias"].double())
    k = torch.layer_norm(given["k"].double(), [128], *affine, 1e-6)[:, None]
    exact = scores(oracle.rotate(given["q"].double(), *angles), oracle.rotate(k, *angles)[:, 0], given["weights"] / 64)
    codes, scales = read_keys(given["cache"], given["slots"], cache_scales)
    assert (scores(given["q_out"], codes, given["weights_out"]) * scales.T - exact).norm() < 2**-4 * exact.norm()


@pytest.mark.parametrize(("changes", "error", "message"), BAD_OPTIONS, ids=[case[2] for case in BAD_OPTIONS])
def test_bad_option(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        WHOLE.but(**changes).construct()


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    geometry, spoil, error, message = case
    call = warm_call(geometry, device)
    assert_refused(call, spoil(call.arguments), error, message)
