"""A group's largest magnitude (amax), as FP32 bits. Unsigned, they order as numbers do, with NaN above infinity."""

from collections.abc import Sequence

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.cluster import warp_all_reduce
from rope_kernels.dsl.codes import as_bits
from rope_kernels.dsl.select import when, where
from rope_kernels.tiling import WARP


def max_bits(first: Uint32, second: Uint32) -> Uint32:
    return where(first > second, first, second)


def thread_amax(values: Sequence[Float32]) -> Uint32:
    level = [cute.math.abs(value) for value in values]
    while len(level) > 1:
        level = [cute.arch.fmax(*pair, nan=True) for pair in zip(level[::2], level[1::2], strict=True)]
    return as_bits(level[0])


def warp_amax(amax: Uint32, lanes: int) -> Uint32:
    """The maximum over an aligned power of two of a warp's lanes. Every lane that has not exited must call it."""
    if lanes == WARP:
        return Uint32(cute.arch.warp_redux_sync(amax, "umax"))
    return warp_all_reduce(amax, lanes, max_bits)


def row_amax(amax: Uint32, thread: Uint32, threads: int, in_loop: bool = False) -> Uint32:
    """The maximum over a few lanes or over a block. `in_loop` adds the barrier that lets a block call it again."""
    if threads <= WARP:
        return warp_amax(amax, threads)
    warps, lane = threads // WARP, thread % WARP
    shared, of_warp = cute.make_tensor(cute.arch.alloc_smem(Uint32, warps), warps), warp_amax(amax, WARP)
    when(lane == 0, lambda: shared.__setitem__(thread // WARP, of_warp))
    cute.arch.sync_threads()
    gathered = shared[where(lane < warps, lane, Uint32(0))]
    if in_loop:
        cute.arch.sync_threads()
    return warp_amax(gathered, WARP)
