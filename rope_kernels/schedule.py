"""The shape of a launch, as a pure function of the work and the device's SM count.

The constants were measured on an H100. docs/contributing.md says what each one trades.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from rope_kernels.arguments import Grid
from rope_kernels.spec import ActivationSpec, FusedSpec, Index, RopeSpec, Spec
from rope_kernels.tiling import HeadTiles, Tiling, ceil_div, tiles

MAX_BLOCKS = 2**31 - 1
# One warp for each of an SM's schedulers. Smaller blocks finish no sooner, and take longer to hand out.
MIN_THREADS, MAX_THREADS = 128, 512
# A block is handed out every 1.2 ns or so. Past a few an SM, each must move this much to keep the memory busy.
FEW_BLOCKS_PER_SM, MIN_BLOCK_BYTES = 5, 8 * 1024
# About what memory can deliver while the previous kernel drains. More only burdens L2 when the input is already there.
PREFETCH_BYTES_PER_SM = 24 * 1024
# A launch this far beyond L2's size finds little of its input there, so all its blocks prefetch.
UNCACHED_BYTES_PER_SM = 1024 * 1024
# Up to here a rotation waits on latency, and a guess of the positions saves it a trip.
GUESSING_THREADS_PER_SM = 800


class Schedule(NamedTuple):
    tiling: Tiling
    grid: Grid


def schedule(spec: Spec, tokens: int, sm_count: int) -> Schedule:
    for tiling in tilings(spec):
        share = tiles(spec, tiling)
        total = tokens * share.threads_per_token
        if tiling.capacity is None or total <= tiling.capacity * sm_count:
            break
    threads, moved = MIN_THREADS, share.bytes_read + share.bytes_written
    while (
        threads < MAX_THREADS and total > threads * FEW_BLOCKS_PER_SM * sm_count and threads * moved < MIN_BLOCK_BYTES
    ):
        threads *= 2
    blocks = ceil_div(total, threads)
    if blocks > MAX_BLOCKS:
        raise ValueError(f"{tokens} tokens need {blocks} blocks, and one launch has at most {MAX_BLOCKS}: split them")
    uncached = total * moved > UNCACHED_BYTES_PER_SM * sm_count
    prefetching = blocks if uncached else PREFETCH_BYTES_PER_SM * sm_count // (threads * share.bytes_read)
    return Schedule(tiling, Grid(threads, blocks, prefetching, tokens))


def locate(block: Index, thread: Index, threads: Index, threads_per_token: int) -> tuple[Index, Index]:
    """A thread's token, and its tile within that token."""
    index = block * threads + thread
    token = index // threads_per_token
    return token, index - token * threads_per_token


@cache
def tilings(spec: Spec) -> tuple[Tiling, ...]:
    """The tilings that `prepare` compiles, from the one for the smallest launches to the one for the largest."""
    if isinstance(spec, ActivationSpec):
        return _activation_tilings(spec)
    return _fused_tilings(spec) if isinstance(spec, FusedSpec) else _rope_tilings(spec)


def _activation_tilings(spec: ActivationSpec) -> tuple[Tiling, ...]:
    """Four elements a thread while more threads help, then the widest accesses, and at least 8 bytes of output."""
    vector = spec.widest_vector
    large = Tiling(vector, repeat=max(1, 8 // (vector * spec.dtype.itemsize)))
    return (large,) if large == Tiling(min(vector, 4)) else (Tiling(min(vector, 4), capacity=3500), large)


def _rope_tilings(spec: RopeSpec) -> tuple[Tiling, ...]:
    plain = Tiling(spec.widest_vector, late_release=bool(spec.angles.axes))
    if not spec.angles.axes:
        return (plain,)
    single = HeadTiles(spec, plain)
    # A guess repays its own load only with two chunks a thread, and it doubles the code of the angles' loads.
    if single.chunks_per_cell == 2 and len(spec.angles.runs(single.cell_size // 2)) <= 2:
        return replace(plain, capacity=GUESSING_THREADS_PER_SM, guess=True), plain
    # In a narrow head, two heads a thread share one read of the angles.
    if single.chunks_per_cell == 1 and single.lanes <= 8 and spec.q_heads > 1:
        return replace(plain, capacity=2048), replace(plain, repeat=2)
    return (plain,)


def _fused_tilings(spec: FusedSpec) -> tuple[Tiling, ...]:
    """The weights, angles and addresses cost as many registers as a head, so large launches share them among heads.

    The vector never changes, since it fixes the order of the norm's sum.
    """
    vector = spec.widest_vector
    registers = HeadTiles(spec, Tiling(vector)).bytes_read // min(4, vector * spec.dtype.itemsize)
    most = max(1, min(4, spec.q_heads, 32 // registers))
    middle = [Tiling(vector, repeat=2, capacity=2048)] if most > 2 else []
    return Tiling(vector, capacity=600, late_release=True), *middle, Tiling(vector, repeat=most)
