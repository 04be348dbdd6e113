"""The ring of stages in shared memory, and the one thread that keeps it full."""

import cutlass
from cutlass import Uint32, const_expr, cute

from rope_kernels.dsl import shared
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.shared import BARRIER_BYTES
from rope_kernels.dsl.tma import Matrix
from rope_kernels.ops.projection.ring.spec import RingSpec, RingTiling
from rope_kernels.spec import BOX_BYTES, Index
from rope_kernels.tiling import WARP


class Ring:
    """A block's part of the GEMM, and its shared memory. K tile t passes through stage t % stages.

    Attributes:
        tile: Which rows the block has. The blocks of a cluster have the same.
        split: Which columns, and its rank in the cluster.
        sums_ready: With no split, the barrier at which every MMA thread arrives. A cluster has its own.
    """

    def __init__(self, spec: RingSpec, tiling: RingTiling) -> None:
        self.spec, self.tiling, self.tiles, self.start = spec, tiling, spec.tiles(tiling), shared.dynamic_start()
        block = Uint32(cute.arch.block_idx()[0])
        self.tile, self.split = block // spec.split_k, block % spec.split_k
        self.first_k_block = self.split * spec.k_blocks
        self.sums_ready = self._barrier(2 * tiling.stages)

    def init_barriers(self) -> None:
        mma_warps = self.tiles.mma_threads // WARP
        for stage in range(self.tiling.stages):
            shared.init_barrier(self.full(stage), 1)
            shared.init_barrier(self.empty(stage), mma_warps)
        shared.init_barrier(self.sums_ready, self.tiles.mma_threads)
        cute.arch.mbarrier_init_fence()

    def full(self, k_tile: Index) -> Index:
        return self._barrier(k_tile % self.tiling.stages)

    def empty(self, k_tile: Index) -> Index:
        return self._barrier(self.tiling.stages + k_tile % self.tiling.stages)

    def parity(self, k_tile: Index) -> Index:
        return k_tile // self.tiling.stages % 2

    def weights(self, k_tile: Index) -> Index:
        return self.start + k_tile % self.tiling.stages * self.tiles.stage_bytes

    def x(self, k_tile: Index) -> Index:
        return self.weights(k_tile) + self.tiling.k_unroll * self.tiles.weight_bytes

    def weight_row(self, index: Index) -> Index:
        """The weight's row that has this index in the block's tile."""
        run_rows, starts = self.spec.run_rows, self.spec.epilogue.run_starts
        return self.tile * run_rows + index + index // run_rows * (starts[-1] - run_rows) * (len(starts) - 1)

    def _barrier(self, index: Index) -> Index:
        return self.start + self.tiles.barriers + index * BARRIER_BYTES


class Producer:
    def __init__(self, ring: Ring, weight: Matrix, x: Matrix) -> None:
        self.ring, self.weight, self.x = ring, weight, x

    def set_up(self) -> None:
        self.weight.prefetch_map()
        self.x.prefetch_map()
        self.ring.init_barriers()

    @cute.jit
    def run(self, pdl: Pdl) -> None:
        ring = self.ring
        loaded, start = (
            (ring.tiling.stages, _load_weights) if const_expr(ring.spec.constant_weights) else (0, _prefetch_weights)
        )

        # Keep memory busy while the previous kernels end. Weights that they may write go no further than L2.
        if const_expr(loaded or pdl.enabled):
            for k_tile in cutlass.range(ring.tiling.stages, unroll=1):
                start(self, Uint32(k_tile))
        pdl.wait()
        for k_tile in cutlass.range(loaded, unroll=1):
            _load_x(self, Uint32(k_tile))

        for k_tile in cutlass.range(loaded, ring.tiles.k_tiles, unroll=1):
            _refill(self, Uint32(k_tile))


# These are functions because, inside a loop, the DSL would take a method's call for a change to its object.


def _refill(producer: Producer, k_tile: Uint32) -> None:
    shared.wait(producer.ring.empty(k_tile), producer.ring.parity(k_tile) ^ 1)
    _load_weights(producer, k_tile)
    _load_x(producer, k_tile)


def _load_weights(producer: Producer, k_tile: Uint32) -> None:
    ring = producer.ring
    shared.arrive_expecting(ring.full(k_tile), ring.tiles.stage_bytes)
    for place, row, byte in _weight_boxes(ring, k_tile):
        producer.weight.load_streaming(ring.weights(k_tile) + place, row, byte, ring.full(k_tile))


def _prefetch_weights(producer: Producer, k_tile: Uint32) -> None:
    for _, row, byte in _weight_boxes(producer.ring, k_tile):
        producer.weight.prefetch(row, byte)


def _load_x(producer: Producer, k_tile: Uint32) -> None:
    ring = producer.ring
    box_bytes = ring.tiles.tokens * BOX_BYTES
    boxes_per_block = ring.tiles.x_bytes // box_bytes
    first = (ring.first_k_block + k_tile * ring.tiling.k_unroll) * boxes_per_block
    for box in range(ring.tiling.k_unroll * boxes_per_block):
        producer.x.load(ring.x(k_tile) + box * box_bytes, 0, (first + box) * BOX_BYTES, ring.full(k_tile))


def _weight_boxes(ring: Ring, k_tile: Uint32) -> list[tuple[int, Index, Index]]:
    """The place in a stage, the first row and the first byte of each."""
    first = ring.first_k_block + k_tile * ring.tiling.k_unroll
    return [
        (block * ring.tiles.weight_bytes + index * BOX_BYTES, ring.weight_row(index), (first + block) * BOX_BYTES)
        for index in range(0, ring.spec.rows, ring.spec.run_rows)
        for block in range(ring.tiling.k_unroll)
    ]
