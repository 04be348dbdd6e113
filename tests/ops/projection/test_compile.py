"""Projections compile without a GPU."""

import re

import pytest
import torch

import rope_kernels as rk
from tests.ops.projection.geometries import BRANCHES, FP8_MODELS, LONG, MODELS, SMALL, SMALL_FP8, WIDE_MODELS
from tests.ops.test_compile import stack_bytes
from tests.support.geometries import fused
from tests.support.parameters import over
from tests.support.projection_calls import projection


@over(
    "geometry",
    MODELS
    | FP8_MODELS
    | WIDE_MODELS
    | {name: BRANCHES[name] for name in ("plain-unaligned", "odd", "mrope", "130", "191/2", "1024")},
)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_it_compiles(geometry, arch):
    may_take_the_ring = arch == "sm_90a" and geometry in (FP8_MODELS | WIDE_MODELS).values()
    for artifact in geometry.construct().compile(arch):
        assert "mma.sync" in artifact.ptx or (may_take_the_ring and "wgmma" in artifact.ptx)
        assert ".nc" not in artifact.ptx
        assert arch != "sm_90a" or stack_bytes(artifact.cubin) == 0


@pytest.mark.parametrize(("name", "is_early"), [("constant-qwen3-8b-qkv", True), ("constant-qwen3-8b-output", False)])
def test_a_plain_gemm_lets_the_next_kernel_start_only_after_its_own_wait(name, is_early):
    for artifact in WIDE_MODELS[name].construct().compile("sm_90a"):
        assert (re.search(r"griddepcontrol\.(\w+)", artifact.ptx)[1] == "launch_dependents") == is_early


def test_only_a_wide_norm_needs_sm_90():
    assert SMALL["gated"].construct().compile("sm_80")
    with pytest.raises(
        rk.NotServedError,
        match="a projection with a norm or a group this wide needs sm_90 or later, got sm_89",
    ):
        SMALL["prologue"].construct().compile("sm_89")


def test_fp8_weights_need_sm_89():
    assert SMALL_FP8["channel"].construct().compile("sm_89")
    with pytest.raises(rk.NotServedError, match="FP8 needs sm_89 or later, got sm_80"):
        SMALL_FP8["channel"].construct().compile("sm_80")


@over("geometry", {name: BRANCHES[name] for name in ("prologue", "1024")})
def test_sums_from_other_blocks_are_acquired_from_the_cluster(geometry):
    for artifact in geometry.construct().compile("sm_90a"):
        after_sending = artifact.ptx.rsplit("st.async", 1)[1]
        wait, fence, read = re.findall(r"mbarrier\.try_wait\S*|fence\.acquire[^;]*|ld\.shared", after_sending)[:3]
        assert ".cluster." in wait
        assert (fence, read) == ("fence.acquire.sync_restrict::shared::cluster.cluster", "ld.shared")


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_normed_head_fits_in_a_block(interleaved):
    """The DSL's CUDA 12 build refuses more than 48 KB of shared memory. A cluster's sums take 1 KB of that."""
    for head_dim in range(2, 1025):
        then = fused(16, 2, head_dim, rotary_dim=head_dim // 2 * 2, interleaved=interleaved, cache_dtype=torch.bfloat16)
        spec = projection(4096, then).construct()._spec(16, False)
        for tiling in spec.tilings():
            assert 4 * (spec.tiles(tiling).rows + 4) * spec.tiles(tiling).tokens * spec.split_k < 47 * 1024, head_dim
            assert tiling.threads <= 1024, head_dim


@over("geometry", LONG)
def test_a_long_row_sets_its_sums_aside(geometry):
    """That adds to shared memory, which is otherwise not read until the warps hand over."""
    for in_features, sets_aside in [(geometry.options["in_features"], True), (2**15, False)]:
        op = geometry.but(in_features=in_features).construct()
        on_sm90 = op.compile("sm_90a")
        assert not any(stack_bytes(each.cubin) for each in on_sm90)
        # Where SM90 takes the ring, SM100 still has the direct mainloop.
        for artifact in [each for each in on_sm90 if "wgmma" not in each.ptx] or op.compile("sm_100a"):
            multiplying = re.split(r"\bbar(?:rier)?\.", artifact.ptx.split("mma.sync", 1)[1])[0]
            assert ("ld.shared" in multiplying) == sets_aside
