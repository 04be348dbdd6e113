"""Reductions over threads that lie in several blocks of a cluster."""

from collections.abc import Callable
from typing import Any, TypeVar

from cutlass import Float32, Int64, Uint32, cute

from rope_kernels.dsl import shared
from rope_kernels.dsl.select import Condition, all_of, when

Combine = Callable[[Float32, Float32], Float32]
Value = TypeVar("Value", Float32, Uint32)


def warp_all_reduce(value: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a value over an aligned power of two of a warp's lanes, as a balanced tree from left to right."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, type(value)(cute.arch.shuffle_sync_bfly(value, 1 << bit)))
    return value


class ClusterReduction:
    """An all-reduce of `count` separate values, each over `lanes` neighbouring threads in each of `blocks` blocks.

    It is a balanced tree from left to right, so its bits do not depend on how the threads are divided into blocks.
    Every thread of the cluster constructs it. Those with a value call `wait_for_peers`, and later call it once.
    """

    def __init__(self, blocks: int, lanes: int, count: int) -> None:
        self.blocks, self.lanes, self.count = blocks, lanes, count
        if blocks > 1:
            self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, blocks * count, 16), (blocks, count))
            # It counts the bytes that arrive. The cluster's own barrier would need a fence as far as L2.
            self.arrivals = cute.arch.alloc_smem(Int64, 1, 8)
            when(cute.arch.thread_idx()[0] == 0, self._start)
            cute.arch.cluster_arrive_relaxed()

    def wait_for_peers(self, is_first: Condition) -> None:
        """Wait until the other blocks can receive. One thread of each block is the first."""
        if self.blocks > 1:
            cute.arch.cluster_wait()
            when(is_first, lambda: cute.arch.mbarrier_arrive_and_expect_tx(self.arrivals, 4 * self.blocks * self.count))

    def __call__(self, value: Float32, which: Uint32, lane: Uint32, exists: Condition, combine: Combine) -> Float32:
        """The result of number `which`. Unless the thread `exists`, it sends nothing to the other blocks."""
        value = warp_all_reduce(value, self.lanes, combine)
        if self.blocks == 1:
            return value
        place = self.shared.iterator + which * self.blocks + cute.arch.block_idx_in_cluster()
        for first in range(0, self.blocks, self.lanes):
            self._send(place, first + lane, value, all_of(exists, self.blocks >= self.lanes or lane < self.blocks))
        shared.wait_for_cluster(Uint32(self.arrivals.toint()))
        level = [self.shared[block, which] for block in range(self.blocks)]
        while len(level) > 1:
            level = [combine(left, right) for left, right in zip(level[::2], level[1::2], strict=True)]
        return level[0]

    def _start(self) -> None:
        cute.arch.mbarrier_init(self.arrivals, 1)
        cute.arch.mbarrier_init_fence()

    def _send(self, place: Any, block: Uint32, value: Float32, condition: Condition) -> None:
        instructions = (
            "{ .reg .b32 there, arrivals; "
            "mapa.shared::cluster.u32 there, {$r0}, {$r2}; mapa.shared::cluster.u32 arrivals, {$r1}, {$r2}; "
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [there], {$r3}, [arrivals]; }"
        )
        operands = [Uint32(place.toint()), Uint32(self.arrivals.toint()), block, value]
        when(condition, lambda: cute.arch.inline_ptx(instructions, read_only_args=operands))
