"""The shape of a launch, as a pure function of the work and the device's SM count.

The constants were measured on an H100. docs/kernel-design.md says what each one trades.
"""

from bisect import bisect_left
from typing import NamedTuple

from rope_kernels.spec import Spec, Tiling
from rope_kernels.tiling import MAX_THREADS

MAX_BLOCKS = 2**31 - 1
# One warp for each of an SM's schedulers. Smaller blocks finish no sooner, and take longer to hand out.
MIN_THREADS = 128
# A block with a PDL trigger takes the GPU about 1.2 ns. Past a few an SM, each must move this much to keep memory busy.
FEW_BLOCKS_PER_SM, MIN_BLOCK_BYTES = 4, 8 * 1024
# About what memory can deliver while the previous kernel drains. More only burdens L2 when the input is already there.
PREFETCH_BYTES_PER_SM = 24 * 1024
# A launch this far beyond L2's size finds little of its input there, so all its blocks prefetch.
UNCACHED_BYTES_PER_SM = 704 * 1024


class Schedule(NamedTuple):
    """A launch's shape. Its first `prefetching` blocks prefetch before the PDL wait. `max_blocks` caps its grid."""

    tiling: Tiling
    threads: int
    prefetching: int
    max_blocks: int = MAX_BLOCKS


def schedule(spec: Spec, tokens: int, sm_count: int) -> Schedule:
    for tiling in spec.tilings():
        share = spec.tiles(tiling)
        total = tokens * share.threads_per_token
        limit = tiling.max_threads_per_sm
        if tokens <= (tiling.max_tokens or tokens) and (limit is None or total <= limit * sm_count):
            break
    if tiling.max_tokens and tiling.threads:  # the grid is that of one token
        return Schedule(tiling, tiling.threads, MAX_BLOCKS, share.threads_per_token // tiling.threads)
    threads, moved = MIN_THREADS, share.bytes_read + share.bytes_written
    few_blocks = FEW_BLOCKS_PER_SM * sm_count
    while threads < MAX_THREADS and total > threads * few_blocks and threads * moved < MIN_BLOCK_BYTES:
        threads *= 2
    threads = tiling.threads or threads
    if tiling.persistent_threads_per_sm:
        return Schedule(tiling, threads, 0, max(1, tiling.persistent_threads_per_sm // threads) * sm_count)
    uncached = total * moved > UNCACHED_BYTES_PER_SM * sm_count
    prefetching = MAX_BLOCKS if uncached else PREFETCH_BYTES_PER_SM * sm_count // (threads * share.bytes_read)
    return Schedule(tiling, threads, prefetching)


def steps(spec: Spec, sm_count: int) -> dict[int, Schedule]:
    """Every schedule that a spec can get, by the least token count that gets it. Each serves one run of counts."""
    found, first, last = {}, 1, schedule(spec, 2**62, sm_count)
    while True:
        found[first] = current = schedule(spec, first, sm_count)
        if current == last:
            return found
        bound = first
        while schedule(spec, bound, sm_count) == current:
            bound *= 2
        first = bisect_left(range(bound), True, first, key=lambda tokens: schedule(spec, tokens, sm_count) != current)
