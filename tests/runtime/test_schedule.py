"""The launch schedule covers every element once, and never changes a bit."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.runtime.schedule import MAX_BLOCKS, schedule, steps
from rope_kernels.tiling import MAX_THREADS, ceil_div, locate
from tests.support import quantized_oracle, strategies
from tests.support.geometries import EVERY_OP, FORMATS, ROTARY_MODELS, activation, fused
from tests.support.memory import assert_same_bits, bits, guarded
from tests.support.parameters import every_unmasked_op, half_dtypes, over
from tests.support.schedules import forced

specs = st.builds(
    lambda geometry, in_place: geometry.construct()._spec(geometry.options["alignment"], in_place),
    strategies.geometries(("rope", "vision", "tail", "fused", "activation")),
    st.booleans(),
)
sm_counts = st.integers(1, 400)

SWEPT = {
    **{name: ROTARY_MODELS[name] for name in ("llama-8b", "qwen3.5", "deepseek-v3.2", "kimi-k2.5", "v4-query-tp8")},
    "fused": fused(32, 8, 128, cache_dtype=torch.float8_e4m3fn),
    "fused-72": fused(5, 3, 72),
    **{f"silu-{width}": activation("silu_and_mul", width) for width in (7, 3420, 14336, 28672)},
    "swigluoai": activation("swigluoai_and_mul", 2880),
    "situ": activation("situ_and_mul", 3072, beta=4.0, linear_beta=25.0),
    "gelu": activation("gelu_and_mul", 4096),
    "gelu_new": activation("gelu_new", 4096),
}


def poisoned(tensor):
    return guarded(tensor.shape, tensor.dtype, tensor.device)


def launch_shape(spec, tokens, sm_count):
    tiling, threads, *_ = schedule(spec, tokens, sm_count)
    return tiling, threads, ceil_div(tokens * spec.tiles(tiling).threads_per_token, threads)


def visits(spec, tiling, tokens, token, tile):
    """How often the threads at (token, tile) touch each element, and how often they should."""

    def count(counts, exists, *where):
        *where, exists = np.broadcast_arrays(*where, exists)
        for element in range(tiling.vector):
            np.add.at(counts, (*(axis[exists] for axis in where[:-1]), where[-1][exists] + element), 1)

    if isinstance(spec, ActivationSpec):
        counts = np.zeros((tokens, spec.width), int)
        for column, exists in spec.tiles(tiling).chunks(tile):
            count(counts, exists, token, column)
        return counts, np.ones_like(counts)
    rotation, share = spec.rotation, spec.tiles(tiling)
    is_fused = isinstance(spec, FusedSpec)
    q_heads = spec.q_heads * (2 if is_fused and spec.q_gate else 1)
    counts = np.zeros((tokens, 3, max(q_heads, spec.k_heads), rotation.head_dim), int)
    tensor, heads, cells = share.locate(tile)
    for head, head_exists in heads:
        for channel, exists in (chunk for cell in cells for chunk in share.chunks(cell)):
            count(counts, head_exists & exists, token, tensor, head, channel)
    expected = np.zeros_like(counts)
    window = (
        slice(None) if spec.whole_head else slice(rotation.rotary_offset, rotation.rotary_offset + rotation.rotary_dim)
    )
    v_heads = spec.k_heads if is_fused and (spec.cache_dtype or spec.v_out) else 0
    for place, total in enumerate((q_heads, spec.k_heads, v_heads)):
        expected[:, place, :total, window] = 1
    return counts, expected


@settings(max_examples=400, derandomize=True, deadline=None)
@given(specs, st.integers(1, 300), st.integers(1, 4) | sm_counts)
def test_a_launch_covers_every_element_once(spec, tokens, sm_count):
    tiling, threads, blocks = launch_shape(spec, tokens, sm_count)
    block, thread = np.divmod(np.arange(blocks * threads), threads)
    token, tile = locate(block, thread, threads, spec.tiles(tiling).threads_per_token)
    np.testing.assert_array_equal(*visits(spec, tiling, tokens, token[token < tokens], tile[token < tokens]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(specs, st.integers(1, 2**24), sm_counts)
def test_a_launch_of_any_size_has_one_thread_for_each_tile(spec, tokens, sm_count):
    tiling, threads, blocks = launch_shape(spec, tokens, sm_count)
    per_token = spec.tiles(tiling).threads_per_token
    assert tiling in spec.tilings()
    assert threads % 32 == 0
    assert threads <= MAX_THREADS
    assert locate(blocks - 1, 0, threads, per_token)[0] < tokens
    assert locate(blocks, 0, threads, per_token)[0] >= tokens
    assert locate(*divmod(tokens * per_token - 1, threads), threads, per_token) == (tokens - 1, per_token - 1)
    np.testing.assert_array_equal(*visits(spec, tiling, 1, 0, np.arange(per_token)))


def test_one_token_spreads_over_the_device():
    spec = activation("situ_and_mul", 28672).construct()._spec(16, False)
    assert launch_shape(spec, 1, 132)[2] >= 50


@settings(max_examples=100, derandomize=True, deadline=None)
@given(specs, st.integers(1, 2**24), sm_counts)
def test_the_steps_are_the_schedule(spec, tokens, sm_count):
    found = steps(spec, sm_count)
    for count in {tokens, *found, *(first - 1 for first in found)} - {0}:
        assert found[max(first for first in found if first <= count)] == schedule(spec, count, sm_count)


@every_unmasked_op
def test_the_driver_gets_the_schedule(geometry, launches):
    op = geometry.construct().prepare("cpu")
    for tokens in (1, 2, 300, 5000, 30000):
        geometry.call(tokens, "cpu", op=op).execute()
        launch = launches.pop()
        assert (launch.variant.tiling, launch.threads, launch.blocks) == launch_shape(launch.variant.spec, tokens, 132)
        assert (launch.tokens, launch.prefetching) == (tokens, schedule(launch.variant.spec, tokens, 132).prefetching)


def test_a_masked_launch_has_no_more_threads_than_stay_resident(launches):
    op, counts = activation("gelu_new", 2048, masked=True).construct().prepare("cpu"), torch.zeros(8, dtype=torch.int32)
    for rows in (1, 2048):
        x = torch.empty(8, rows, 2048, dtype=torch.bfloat16)
        op.execute(x, out=x, counts=counts)
    few, many = (launch.blocks * launch.threads for launch in launches)
    assert few < many == 132 * launches[0].variant.tiling.persistent_threads_per_sm


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from(list(FORMATS.values())), st.integers(1, 512), st.sampled_from([1, 128]), st.booleans())
def test_quantizing_threads_cover_a_row_once_and_keep_each_group_in_a_warp(fmt, size, factor, masked):
    group = quantized_oracle.group_of(fmt, None)
    width = size * (group or factor)
    spec = activation("silu_and_mul", width, quantize=fmt, masked=masked).construct()._spec(16, False)
    for tiling in spec.tilings():
        tiles, columns = spec.tiles(tiling), []
        per_row = tiles.threads_per_token
        for column, exists in (
            chunk for part in range(tiles.passes) for chunk in tiles.chunks(np.arange(per_row), part)
        ):
            columns += list(column[np.broadcast_to(exists, per_row)])
            if group:
                by_group = (column // group).reshape(-1, tiles.lanes)
                assert (by_group == by_group[:, :1]).all()
                assert 32 % tiles.lanes == 0 == group - tiles.lanes * tiling.vector
        assert sorted(columns) == list(range(0, width, tiling.vector))
        assert not spec.is_per_token or 32 % per_row == 0 or tiling.threads == per_row <= MAX_THREADS


def test_a_launch_past_the_grid_is_refused(launches):
    launcher = EVERY_OP["activation"].construct().prepare("cpu")._launchers[False]
    with pytest.raises(ValueError, match=f"at most {MAX_BLOCKS}"):
        launcher.launch(None, 2**45, (0,) * 6)
    assert not launches


@pytest.mark.gpu
@over("geometry", SWEPT)
@half_dtypes
def test_a_forced_schedule_gives_the_same_bits(geometry, dtype):
    geometry = geometry.but(dtype=dtype)
    op = geometry.construct().prepare()
    for tokens in (1, 2, 4, 8, 16, 33, 64, 128, 257, 512, 1024, 2048):
        call = geometry.call(tokens, "cuda", op=op)
        call.execute()
        for tiling in op._spec(16, False).tilings():
            outputs = {
                name: poisoned(tensor) for name, tensor in call.arguments.items() if "out" in name or "cache" in name
            }
            with forced(tiling):
                geometry.construct().prepare().execute(**call.arguments | outputs)
            assert all(torch.equal(bits(out), bits(call.arguments[name])) for name, out in outputs.items())


@every_unmasked_op
def test_a_row_has_the_same_bits_alone_and_in_a_batch(geometry, device):
    call = geometry.call(20000 if device == "cuda" else 40, device)
    per_token = {name: tensor.clone() for name, tensor in call.arguments.items() if len(tensor) == call.tokens}
    call.execute()
    for row in (0, 17, call.tokens - 1):
        alone = {name: tensor[row : row + 1].clone() for name, tensor in per_token.items()}
        outputs = {name: tensor.zero_() for name, tensor in alone.items() if "out" in name}
        call.execute(**alone)
        for name, out in outputs.items():
            assert_same_bits(out, call.arguments[name][row])
