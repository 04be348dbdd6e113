"""A block's part of the GEMM: a few weight rows times every token, left in shared memory for the epilogue."""

from itertools import chain
from math import gcd
from typing import Any

import cutlass
from cutlass import Float32, Uint32, const_expr, cute

from rope_kernels.dsl.fragments import Fragment, floats, zeros
from rope_kernels.dsl.memory import load, load_streaming, offset, prefetch_bulk
from rope_kernels.dsl.mma import multiply_add
from rope_kernels.dsl.pdl import Pdl, scheduling_fence
from rope_kernels.dsl.select import Condition, all_of, when, where
from rope_kernels.ops.projection.operands import VECTOR, Cursors, OperandLoader, Row
from rope_kernels.ops.projection.spec import MMA_ROWS, MMA_TOKENS, RUN_COLUMNS, STEP_COLUMNS, ProjectionSpec
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import WARP, ceil_div

# Of each row, before the PDL wait. More delays the first loads, where the previous kernel leaves no time for it.
PREFETCH_BYTES = 512
SUMS_READY = 1  # a named barrier
# The tensor cores round toward zero, so terms of one sign lose about 1e-7 of their sum for each MMA. After this many
# columns that is a fifth of FP16's least step, and the sum is promoted: added to shared memory in plain FP32.
PROMOTION_COLUMNS = 2**14

# A thread's first row and first token in shared memory, and its split. No other thread writes its places.
Corner = tuple[Uint32, Uint32, Uint32]


class Mainloop:
    """A block's split-K GEMM. The MMA warps call `run`. The epilogue's threads call `load_bias`, then `read_sums`."""

    def __init__(self, spec: ProjectionSpec, tiling: Any, arguments: Any) -> None:
        self.spec, self.tiling, self.tiles, self.bias = spec, tiling, spec.tiles(tiling), arguments.bias
        self.weight = OperandLoader(arguments.weight, spec.dtype, spec.access, load_streaming)
        self.x = OperandLoader(arguments.x, spec.dtype, spec.access, load)
        self.first_lane = Uint32(cute.arch.block_idx()[0]) * tiling.lanes
        self.tile_k = tiling.k_unroll * spec.split_k * STEP_COLUMNS
        self.promotes = spec.in_features > spec.split_k * PROMOTION_COLUMNS
        # The padding puts the sums that a warp stores together in different banks.
        shape = self.tiles.rows + 4, tiling.max_tokens, spec.split_k
        self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(shape), 16), shape)

    @cute.jit
    def run(self, thread: Uint32, tokens: Uint32, pdl: Pdl) -> None:
        spec, tiling = self.spec, self.tiling

        # Find the work: two rows of each of a few MMA tiles, one token of each eight, and a split of the columns.
        warp, group, quarter = thread // WARP, thread % WARP // 4, thread % 4
        split, first_row = warp % spec.split_k, warp // spec.split_k * (tiling.repeat * MMA_ROWS) + group
        column = split * RUN_COLUMNS + quarter * VECTOR
        weights = [self._block_row(first_row + row).at(column) for row in range(0, tiling.repeat * MMA_ROWS, 8)]
        xs = [self._x_row(group + first, tokens).at(column) for first in range(0, tiling.max_tokens, MMA_TOKENS)]

        # Prefetch the weights while the previous kernel still runs.
        if const_expr(pdl.enabled and spec.access >= 16):
            self._prefetch(warp + thread % WARP * (self.tiles.mma_threads // WARP))
        pdl.wait(*[row.address for row in weights + xs])

        # Multiply, a K tile at a time. Each split takes as many of its columns.
        sums = [[zeros(DType.FP32, 4) for _ in xs] for _ in range(tiling.repeat)]
        cursors, corner = Cursors(weights + xs), (first_row, 2 * quarter, split)
        if const_expr(self.promotes):
            self._store(sums, corner, adding=False)
        for k_tile in cutlass.range(ceil_div(spec.in_features, self.tile_k), unroll=1):
            self._multiply(sums, cursors, k_tile * self.tile_k + column)
            self._promote(sums, corner, k_tile)

        # Hand the sums to the epilogue. A warp that runs it too must reach the barrier only once.
        self._store(sums, corner, adding=self.promotes)
        if const_expr(not tiling.reuse_mma_warps):
            cute.arch.barrier_arrive(barrier_id=SUMS_READY, number_of_threads=self.tiles.threads)

    def load_bias(self, lane: Uint32) -> list[Fragment]:
        dtype = self.spec.dtype
        biases = [zeros(dtype, 1) for _ in range(self.spec.epilogue.values) if self.spec.has_bias]
        for value, register in enumerate(biases):
            row, exists = self._weight_row(lane, value)
            load(offset(self.bias.address, (row, dtype.itemsize)), register, dtype.itemsize, exists)
        return biases

    def read_sums(self, token: Uint32, lane: Uint32, biases: list[Fragment]) -> list[Float32]:
        """Wait for the MMA warps, then return this lane's FP32 sums with the bias added."""
        cute.arch.barrier(barrier_id=SUMS_READY, number_of_threads=self.tiles.threads)
        terms = [self._read_split(lane, token, split) for split in range(self.spec.split_k)]
        terms += [[floats(bias)[0] for bias in biases]] if biases else []
        return [sum(others, first) for first, *others in zip(*terms, strict=True)]

    def _weight_row(self, lane: Index, value: Index) -> tuple[Index, Condition]:
        """`Epilogue.weight_row`, for a lane of this block."""
        epilogue = self.spec.epilogue
        row, exists = epilogue.weight_row(self.first_lane + lane, value)
        return row, all_of(exists, epilogue.lanes % self.tiling.lanes == 0 or self.first_lane + lane < epilogue.lanes)

    def _block_row(self, index: Uint32) -> Row:
        """The weight row that has this index in the block's tile."""
        tiles, values = self.tiles, self.spec.epilogue.values
        row, exists = self._weight_row(index // values, index % values)
        return self.weight.row(row, all_of(exists, tiles.used_rows == tiles.rows or index < tiles.used_rows))

    def _x_row(self, token: Uint32, tokens: Uint32) -> Row:
        """A token's row of `x`. One past the last gets the first's, and nothing is stored from its sums."""
        return self.x.row(where(token < tokens, token, Uint32(0)))

    def _prefetch(self, index: Uint32) -> None:
        row, size = self._block_row(index), min(PREFETCH_BYTES, self.weight.itemsize * self.spec.in_features)
        prefetch_bulk(row.address, size, all_of(index < self.tiles.rows, row.exists))

    def _multiply(self, sums: list[list[Fragment]], cursors: Cursors, column: Uint32) -> None:
        """Add the next K tile's products to `sums`, with every load in flight before the first is used."""
        spec, steps, rows = self.spec, [], cursors.advance(self.tile_k)
        weights, xs = rows[: 2 * len(sums)], rows[2 * len(sums) :]
        for step in range(self.tiling.k_unroll):
            runs, within = divmod(step * STEP_COLUMNS, RUN_COLUMNS)
            first = runs * spec.split_k * RUN_COLUMNS + within
            steps.append((first, spec.in_features % self.tile_k == 0 or column + first < spec.in_features))
        by_weight = [[self.weight.load(row.at(*step)) for row in weights] for step in steps]
        by_token = [[self.x.load(row.at(*step)) for row in xs] for step in steps]
        scheduling_fence()
        for rows, tokens in zip(by_weight, by_token, strict=True):
            for of_tile, upper, lower in zip(sums, rows[::2], rows[1::2], strict=True):
                for each, x in zip(of_tile, tokens, strict=True):
                    multiply_add(spec.dtype, each, upper, lower, x)

    def _promote(self, sums: list[list[Fragment]], corner: Corner, k_tile: Uint32) -> None:
        """Move the sums to shared memory after every `PROMOTION_COLUMNS`, so at the same columns in every tiling."""

        def restart() -> None:
            self._store(sums, corner, adding=True)
            for each in chain(*sums):
                each.fill(0.0)

        if self.promotes:
            when((k_tile + 1) % (PROMOTION_COLUMNS // (self.tiling.k_unroll * STEP_COLUMNS)) == 0, restart)

    def _store(self, sums: list[list[Fragment]], corner: Corner, *, adding: bool) -> None:
        first_row, first_token, split = corner
        for row_tile, of_tile in enumerate(sums):
            for token_tile, each in enumerate(of_tile):
                for place in range(4):
                    row, token = row_tile * MMA_ROWS + place // 2 * 8, token_tile * MMA_TOKENS + place % 2
                    at = first_row + row, first_token + token, split
                    self.shared[at] = self.shared[at] + each[place] if adding else each[place]

    def _read_split(self, lane: Uint32, token: Uint32, split: int) -> list[Float32]:
        count = self.spec.epilogue.values
        start = self.shared.iterator + self.shared.layout((lane * count, token, split))
        values = zeros(DType.FP32, count)
        cute.autovec_copy(cute.make_tensor(start.align(4 * gcd(count, 4)), count), values)
        return floats(values)
