"""A block's part of the GEMM: a few weight rows times its tokens, left in shared memory for the epilogue."""

from itertools import chain, product
from math import gcd, prod
from typing import Any

import cutlass
from cutlass import Float32, Uint32, const_expr, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.fragments import Fragment, floats, zeros
from rope_kernels.dsl.memory import load, load_streaming, prefetch_bulk
from rope_kernels.dsl.mma import multiply_add
from rope_kernels.dsl.pdl import Pdl, scheduling_fence
from rope_kernels.dsl.select import Condition, all_of, when, where
from rope_kernels.ops.projection.direct.operands import VECTOR, Cursors, OperandLoader, Row
from rope_kernels.ops.projection.direct.spec import MMA_ROWS, MMA_TOKENS, RUN_COLUMNS, STEP_COLUMNS, DirectSpec
from rope_kernels.ops.projection.scales import OperandScales, scale_value
from rope_kernels.ops.projection.spec import PROMOTION_COLUMNS
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import WARP, ceil_div

# Of each row, before the PDL wait. More delays the first loads, where the previous kernel leaves no time for it.
PREFETCH_BYTES = 512
RUN_STEPS = RUN_COLUMNS // STEP_COLUMNS
SUMS_READY = 1  # a named barrier

# A thread's first row and first token in shared memory, and its split. No other thread writes its places.
Corner = tuple[Uint32, Uint32, Uint32]


class Mainloop:
    """A block's split-K GEMM. The MMA warps call `run`. The epilogue's threads call `read_sums`."""

    def __init__(self, spec: DirectSpec, tiling: Any, arguments: Any) -> None:
        self.spec, self.tiling, self.tiles, self.scales = (
            spec,
            tiling,
            spec.tiles(tiling),
            OperandScales(spec, arguments),
        )
        self.weight = OperandLoader(arguments.weight, spec.weight_dtype, spec.access, load_streaming)
        self.x = OperandLoader(arguments.x, spec.x_dtype, spec.access, load)
        self.mma_dtype = DType.FP16 if spec.x_quantizer else spec.dtype  # which E4M3 converts to in one instruction
        # Neighbouring clusters have the same rows for different tokens, so that the second finds them in L2.
        block, groups, group = Uint32(cute.arch.block_idx()[0]), self.tiles.token_groups, 0
        if groups > 1:
            cluster, rank = block // tiling.cluster, block % tiling.cluster
            block, group = cluster // groups * tiling.cluster + rank, cluster % groups
        self.first_lane, self.first_token = block * tiling.lanes, group * self.tiles.tokens
        self.tile_k = tiling.k_unroll * spec.split_k * STEP_COLUMNS
        self.promotes = spec.in_features > spec.split_k * PROMOTION_COLUMNS
        # The padding puts the sums that a warp stores together in different banks.
        shape = self.tiles.rows + 4, self.tiles.tokens, spec.split_k
        self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(shape), 16), shape)

    @cute.jit
    def run(self, thread: Uint32, tokens: Uint32, pdl: Pdl) -> None:
        spec, tiling = self.spec, self.tiling

        # Find the work: two rows of each of a few MMA tiles, one token of each eight, and a split of the columns.
        warp, group, quarter = thread // WARP, thread % WARP // 4, thread % 4
        split, first_row = warp % spec.split_k, warp // spec.split_k * (tiling.repeat * MMA_ROWS) + group
        column = split * RUN_COLUMNS + quarter * VECTOR
        weights = [self._block_row(first_row + row).at(column) for row in range(0, tiling.repeat * MMA_ROWS, 8)]
        xs = [
            self.x.row(self._token(group + first, tokens)).at(column)
            for first in range(0, self.tiles.tokens, MMA_TOKENS)
        ]

        # Prefetch the weights while the previous kernel still runs.
        if const_expr(pdl.enabled and spec.access >= 16 and spec.in_features * self.weight.itemsize % 16 == 0):
            self._prefetch(warp + thread % WARP * (self.tiles.mma_threads // WARP))
        pdl.wait(*[row.address for row in weights + xs])

        # Multiply, a K tile at a time. Each split takes as many of its columns.
        sums = [[zeros(DType.FP32, 4) for _ in xs] for _ in range(tiling.repeat)]
        cursors, corner = Cursors(weights + xs), (first_row, 2 * quarter, split)
        if const_expr(self.promotes):
            self._store(sums, corner, adding=False)
        for k_tile in cutlass.range(ceil_div(spec.in_features, self.tile_k), unroll=1):
            self._multiply(sums, cursors, k_tile * self.tile_k + column, corner, tokens)
            self._promote(sums, corner, k_tile)

        # Hand the sums to the epilogue. A warp that runs it too must reach the barrier only once.
        self._store(sums, corner, adding=self.promotes)
        if const_expr(not tiling.reuse_mma_warps):
            cute.arch.barrier_arrive(barrier_id=SUMS_READY, number_of_threads=self.tiles.threads)

    def read_sums(self, token: Uint32, lane: Uint32) -> list[Float32]:
        """Wait for the MMA warps, then return this lane's FP32 sums."""
        cute.arch.barrier(barrier_id=SUMS_READY, number_of_threads=self.tiles.threads)
        terms = [self._read_split(lane, token, split) for split in range(self.spec.split_k)]
        return [sum(others, first) for first, *others in zip(*terms, strict=True)]

    def _weight_row(self, lane: Index, value: Index) -> tuple[Index, Condition]:
        """`Epilogue.weight_row`, for a lane of this block."""
        epilogue = self.spec.epilogue
        row, exists = epilogue.weight_row(self.first_lane + lane, value)
        return row, all_of(exists, epilogue.lanes % self.tiling.lanes == 0 or self.first_lane + lane < epilogue.lanes)

    def _tile_row(self, index: Uint32) -> tuple[Index, Condition]:
        """The weight row that has this index in the block's tile, and whether it exists."""
        tiles, values = self.tiles, self.spec.epilogue.values
        row, exists = self._weight_row(index // values, index % values)
        return row, all_of(exists, tiles.used_rows == tiles.rows or index < tiles.used_rows)

    def _block_row(self, index: Uint32) -> Row:
        return self.weight.row(*self._tile_row(index))

    def _token(self, index: Uint32, tokens: Uint32) -> Uint32:
        """The token that has this index in the block. One past the last is the first, and nothing is stored for it."""
        return where(self.first_token + index < tokens, self.first_token + index, Uint32(0))

    def _prefetch(self, index: Uint32) -> None:
        row, size = self._block_row(index), min(PREFETCH_BYTES, self.weight.itemsize * self.spec.in_features)
        prefetch_bulk(row.address, size, all_of(index < self.tiles.rows, row.exists))

    def _multiply(
        self, sums: list[list[Fragment]], cursors: Cursors, column: Uint32, corner: Corner, tokens: Uint32
    ) -> None:
        """Add the next K tile's products to `sums`, with every load in flight before the first is used."""
        spec, steps, rows = self.spec, [], cursors.advance(self.tile_k)
        weights, xs = rows[: 2 * len(sums)], rows[2 * len(sums) :]
        for step in range(self.tiling.k_unroll):
            runs, within = divmod(step * STEP_COLUMNS, RUN_COLUMNS)
            first = runs * spec.split_k * RUN_COLUMNS + within
            steps.append((first, spec.in_features % self.tile_k == 0 or column + first < spec.in_features))
        by_weight = [[self.weight.load(row.at(*step)) for row in weights] for step in steps]
        by_token = [[self.x.load(row.at(*step)) for row in xs] for step in steps]
        scales = [self._load_scales(corner, tokens, column + first) for first, _ in steps[::RUN_STEPS]]
        scheduling_fence()
        for run, (of_rows, of_tokens) in enumerate(scales):
            products = [[zeros(DType.FP32, 4) for _ in xs] for _ in sums] if of_rows or of_tokens else sums
            for step in range(run * RUN_STEPS, (run + 1) * RUN_STEPS):
                self._multiply_step(products, by_weight[step], by_token[step])
            if products is not sums:
                _add_scaled(sums, products, of_rows, of_tokens)

    def _multiply_step(self, sums: list[list[Fragment]], rows: list[Fragment], tokens: list[Fragment]) -> None:
        rows = [self.weight.widened(row, self.mma_dtype) for row in rows]
        tokens = [self.x.widened(token, self.mma_dtype) for token in tokens]
        for of_tile, upper, lower in zip(sums, rows[::2], rows[1::2], strict=True):
            for each, x in zip(of_tile, tokens, strict=True):
                multiply_add(self.mma_dtype, each, upper, lower, x)

    def _load_scales(self, corner: Corner, tokens: Uint32, column: Uint32) -> tuple[list[Fragment], list[Fragment]]:
        """The scales that change along K, of the rows and the tokens of this thread's sums, in one run of columns."""
        spec, (first_row, first_token, _) = self.spec, corner
        column = column // RUN_COLUMNS * RUN_COLUMNS  # the sums hold the other lanes' columns too
        inside, of_rows, of_tokens = column < spec.in_features, [], []
        for index in range(0, self.tiling.repeat * MMA_ROWS, 8) if spec.has_block_scales else ():
            row, exists = self._tile_row(first_row + index)
            of_rows.append(self.scales.of_weight(row, column, all_of(exists, inside)))
        for first, index in product(range(0, self.tiles.tokens, MMA_TOKENS), range(2 * spec.has_group_scales)):
            of_tokens.append(self.scales.of_x(self._token(first_token + first + index, tokens), column, inside))
        return of_rows, of_tokens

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


def _add_scaled(
    sums: list[list[Fragment]], products: list[list[Fragment]], of_rows: list[Fragment], of_tokens: list[Fragment]
) -> None:
    for row_tile, token_tile, place in product(range(len(sums)), range(len(sums[0])), range(4)):
        row, token, each = 2 * row_tile + place // 2, 2 * token_tile + place % 2, sums[row_tile][token_tile]
        first, *others = map(scale_value, of_rows[row : row + 1] + of_tokens[token : token + 1])
        each[place] = fma(products[row_tile][token_tile][place], prod(others, start=first), each[place])
