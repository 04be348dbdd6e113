"""The largest magnitude in a group, as its bits. Unsigned, they order as the numbers do, with NaN above infinity."""

from collections.abc import Sequence

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.codes import as_bits
from rope_kernels.dsl.select import when, where
from rope_kernels.tiling import WARP


def larger(first: Uint32, second: Uint32) -> Uint32:
    return where(first > second, first, second)


def largest_of(values: Sequence[Float32]) -> Uint32:
    level = [cute.math.abs(value) for value in values]
    while len(level) > 1:
        level = [cute.arch.fmax(*pair, nan=True) for pair in zip(level[::2], level[1::2], strict=True)]
    return as_bits(level[0])


def across_lanes(largest: Uint32, lanes: int) -> Uint32:
    """Over an aligned power of two of a warp's lanes. Every lane that has not ended must call it."""
    if lanes == WARP:
        return Uint32(cute.arch.warp_redux_sync(largest, "umax"))
    for bit in range(lanes.bit_length() - 1):
        largest = larger(largest, Uint32(cute.arch.shuffle_sync_bfly(largest, 1 << bit)))
    return largest


def across_block(largest: Uint32, thread: Uint32, threads: int, again: bool) -> Uint32:
    """Over a whole block. `again` says that the block may come back here."""
    warps, lane = threads // WARP, thread % WARP
    shared, of_warp = cute.make_tensor(cute.arch.alloc_smem(Uint32, warps), warps), across_lanes(largest, WARP)
    when(lane == 0, lambda: shared.__setitem__(thread // WARP, of_warp))
    cute.arch.sync_threads()
    gathered = shared[where(lane < warps, lane, Uint32(0))]
    if again:
        cute.arch.sync_threads()
    return across_lanes(gathered, WARP)
