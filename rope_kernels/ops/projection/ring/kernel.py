"""A projection on SM90: a producer, the MMA warps, and then the epilogue on the cluster's sums."""

from typing import Any

from cutlass import Float32, GridConstant, Int32, Uint32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from rope_kernels.dsl import shared
from rope_kernels.dsl.cluster import Combine, warp_all_reduce
from rope_kernels.dsl.kernel import Thread, keep_alive
from rope_kernels.dsl.memory import offset, prefetch
from rope_kernels.dsl.select import Condition, all_of, when, where
from rope_kernels.dsl.tma import Matrix, placeholder_map
from rope_kernels.ops.projection.epilogue_kernels import GemmResults, ProjectionKernel
from rope_kernels.ops.projection.ring.mainloop import Mainloop
from rope_kernels.ops.projection.ring.pipeline import Producer, Ring
from rope_kernels.ops.projection.ring.spec import SUM_VECTOR
from rope_kernels.ops.projection.scales import OperandScales
from rope_kernels.spec import Index
from rope_kernels.tiling import REGISTERS_PER_LANE, WARP, ceil_div


class RingKernel(ProjectionKernel):
    @cute.jit
    def __call__(self, words: Any) -> None:
        maps = placeholder_map(words[0]), placeholder_map(words[1])
        self.kernel(self.index_type(words[0]), Int32(words[1]), words[2:], *maps).launch(
            grid=(Int32(words[0]), 1, 1), block=(Int32(words[1]), 1, 1), **self.launch_bounds()
        )

    def launch_bounds(self) -> dict[str, Any]:
        """Those of a larger block, which leaves registers for the next kernel's. The DSL has no direct limit."""
        warps = 4 * min(8, REGISTERS_PER_LANE // (ceil_div(self.tiles.registers, 8) * 8))
        return super().launch_bounds() | {"max_number_threads": (max(self.tiles.threads, warps * WARP), 1, 1)}

    @cute.kernel
    def kernel(
        self, tokens: Index, prefetching: Index, words: Any, weight: GridConstant[TensorMap], x: GridConstant[TensorMap]
    ) -> None:
        keep_alive(prefetching, *words)
        self._run(self._arguments(words), Uint32(tokens), Matrix(weight), Matrix(x))

    def _run(self, arguments: Any, tokens: Uint32, weight: Matrix, x: Matrix) -> None:
        tiles, is_split, ring = self.tiles, self.spec.split_k > 1, Ring(self.spec, self.tiling)
        thread = Uint32(cute.arch.thread_idx()[0])
        warp, producer = Uint32(cute.arch.make_warp_uniform(Int32(thread // WARP))), tiles.threads // WARP - 1

        # Set up. With constant weights the next kernel may start at once, and fill its ring as an earlier one ends.
        # But not after a plain GEMM: an all-reduce there may read its residual before it waits.
        if self.spec.constant_weights and not self.spec.epilogue.is_identity:
            self.pdl.trigger()
        when(thread == 0, Producer(ring, weight, x).set_up)
        cute.arch.sync_threads()

        # Run the GEMM.
        when(warp == producer, lambda: _in_one_thread(lambda: Producer(ring, weight, x).run(self.pdl)))
        self._prefetch_row_factors(ring, arguments, thread)
        is_mma_warp = warp < tiles.mma_threads // WARP
        when(is_mma_warp, lambda: Mainloop(ring, arguments, warp, thread % WARP).run(tokens, self.pdl))
        if is_split:
            shared.release_to_cluster()
            cute.arch.cluster_arrive_relaxed()

        # Run the epilogue. The warps that have waited for it come first.
        place = where(is_mma_warp, thread + self.tiling.epilogue_threads, thread - tiles.mma_threads)
        items = (tokens + (self.spec.split_k - 1) - ring.split) // self.spec.split_k * tiles.lanes
        first_item = where(warp == producer, items, place - place % WARP)
        when(first_item < items, lambda: self._epilogue(ring, arguments, place, items, tokens))

        # A block's sums must outlast their readers. Each thread has to wait once before it arrives again.
        if is_split:
            when(first_item >= items, cute.arch.cluster_wait)
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _prefetch_row_factors(self, ring: Ring, arguments: Any, thread: Uint32) -> None:
        """Bring the bias and the row's scales to L2, since the MMA warps load those only after the mainloop."""
        spec, row = self.spec, ring.weight_row(thread * 8)
        exists = all_of(thread * 8 < spec.rows, row < spec.out_features)
        if spec.has_bias:
            prefetch(offset(arguments.bias.address, (row, spec.dtype.itemsize)), exists)
        if spec.weight_format:
            prefetch(OperandScales(spec, arguments).weight_address(row, 0), exists)

    def _epilogue(self, ring: Ring, arguments: Any, place: Uint32, count: Uint32, tokens: Uint32) -> None:
        """The blocks of a cluster take the tokens in turn. Spare threads load as the first does, and store nothing."""
        lanes, blocks = self.tiles.lanes, self.spec.split_k
        first_tile = ring.tile * lanes

        def work(item: Uint32) -> None:
            token, tile = item // lanes * blocks + ring.split, first_tile + item % lanes
            exists = all_of(item < count, self.spec.epilogue.lanes % lanes == 0 or tile < self.spec.epilogue.lanes)
            thread = Thread(where(exists, token, Uint32(0)), where(exists, tile, first_tile), False, tokens, exists)
            self.epilogue.run(RingResults(ring, arguments, thread, is_first=item == place))

        _in_whole_warps(place, count, self.tiles.threads - WARP, work)


class RingResults(GemmResults):
    def __init__(self, ring: Ring, arguments: Any, thread: Thread, is_first: Condition) -> None:
        super().__init__(ring.spec, arguments, thread)
        self.ring, self.is_first = ring, is_first

    def read_sums(self) -> list[Float32]:
        ring, blocks = self.ring, self.ring.spec.split_k
        start = ring.start + self.thread.token * ring.tiles.sums_stride
        starts = [shared.in_block(start, rank) for rank in range(blocks)] if blocks > 1 else [start]
        places = [self._place(value) for value in range(0, len(self.rows), SUM_VECTOR)]
        if blocks > 1:
            when(self.is_first, cute.arch.cluster_wait)
        else:
            shared.wait(ring.sums_ready, 0)
        splits = [
            [value for place in places for value in shared.load_floats(each + place, SUM_VECTOR, remote=blocks > 1)]
            for each in starts
        ]
        totals = [sum(others, first) for first, *others in zip(*splits, strict=True)]
        return [where(exists, total, Float32(0.0)) for total, (_, exists) in zip(totals, self.rows, strict=True)]

    def all_reduce(self, value: Float32, combine: Combine) -> Float32:
        return warp_all_reduce(value, self.spec.epilogue.reduced_lanes, combine)

    def _place(self, value: int) -> Uint32:
        """The offset of one of this thread's values among its token's sums."""
        ring, (row, exists) = self.ring, self.rows[value]
        first = value * len(self.spec.epilogue.run_starts) // len(self.rows) * ring.spec.run_rows
        return where(exists, 4 * Uint32(first + row - ring.weight_row(first)), Uint32(0))


@cute.jit
def _in_one_thread(action: Any) -> None:
    with cute.arch.elect_one():
        action()


@cute.jit
def _in_whole_warps(item: Uint32, count: Uint32, stride: int, work: Any) -> None:
    while item - item % WARP < count:
        work(item)
        item += stride
