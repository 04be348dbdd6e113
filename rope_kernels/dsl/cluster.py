"""Sums over threads that lie in several blocks of a cluster."""

from typing import Any

from cutlass import Float32, Int64, Uint32, cute

from rope_kernels.dsl.select import Condition, all_of, when


class ClusterSum:
    """An all-reduce of `sums` separate sums, each over `lanes` neighbouring threads in each of `blocks` blocks.

    It is a balanced tree from left to right, so its bits do not depend on how the threads are divided into blocks.
    Every thread of the cluster constructs it. Those with a value call `wait_for_peers`, and later call it once.
    """

    def __init__(self, blocks: int, lanes: int, sums: int) -> None:
        self.blocks, self.lanes, self.sums = blocks, lanes, sums
        if blocks > 1:
            self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, blocks * sums, 16), (blocks, sums))
            # It counts the bytes that arrive. The cluster's own barrier would need a fence as far as L2.
            self.arrivals = cute.arch.alloc_smem(Int64, 1, 8)
            when(cute.arch.thread_idx()[0] == 0, self._start)
            cute.arch.cluster_arrive_relaxed()

    def wait_for_peers(self, is_first: Condition) -> None:
        """Wait until the other blocks can receive. One thread of each block is the first."""
        if self.blocks > 1:
            cute.arch.cluster_wait()
            when(is_first, lambda: cute.arch.mbarrier_arrive_and_expect_tx(self.arrivals, 4 * self.blocks * self.sums))

    def __call__(self, value: Float32, which: Uint32, lane: Uint32, exists: Condition) -> Float32:
        """The total of sum number `which`. Unless the thread `exists`, it sends nothing to the other blocks."""
        for bit in range(self.lanes.bit_length() - 1):
            value = value + cute.arch.shuffle_sync_bfly(value, 1 << bit)
        if self.blocks == 1:
            return value
        place = self.shared.iterator + which * self.blocks + cute.arch.block_idx_in_cluster()
        for first in range(0, self.blocks, self.lanes):
            self._send(place, first + lane, value, all_of(exists, self.blocks >= self.lanes or lane < self.blocks))
        self._receive()
        level = [self.shared[block, which] for block in range(self.blocks)]
        while len(level) > 1:
            level = [left + right for left, right in zip(level[::2], level[1::2], strict=True)]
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

    def _receive(self) -> None:
        """Wait for every block's values, with cluster scope. The DSL's own wait acquires from this block alone.

        The fence covers shared memory only. An acquire of all memory would also empty L1.
        """
        instructions = (
            "{ .reg .pred arrived; waiting: "
            "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 arrived, [{$r0}], 0, 10000000; "
            "@!arrived bra waiting; fence.acquire.sync_restrict::shared::cluster.cluster; }"
        )
        cute.arch.inline_ptx(instructions, read_only_args=[Uint32(self.arrivals.toint())])
