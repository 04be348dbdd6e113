"""A block's part of the GEMM: a few weight rows times every token, left in shared memory for the epilogue."""

from itertools import chain
from math import gcd
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Uint32, Uint64, const_expr, cute

from rope_kernels.dsl.fragments import Fragment, floats, fragment
from rope_kernels.dsl.memory import load, load_streaming, offset, prefetch_bulk
from rope_kernels.dsl.mma import multiply_add
from rope_kernels.dsl.pdl import Pdl, scheduling_fence
from rope_kernels.dsl.select import Condition, all_of, when, where
from rope_kernels.ops.projection.spec import MMA_ROWS, MMA_TOKENS, RUN_COLUMNS, STEP_COLUMNS, ProjectionSpec
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import WARP, ceil_div

# A thread's columns in one step, and the bytes of each.
VECTOR, ITEMSIZE = 8, 2
# Of each row, before the PDL wait. More delays the first loads, where the previous kernel leaves no time for it.
PREFETCH_BYTES = 512
HAND_OVER = 1  # a named barrier
# The tensor cores round toward zero, so terms of one sign lose about 1e-7 of their sum for each MMA. After this many
# columns that is a fifth of FP16's least step, and the sum is set aside in shared memory, by an FP32 addition.
CHAIN_COLUMNS = 2**14

# A thread's first row and first token in shared memory, and its split. No other thread writes its places.
Corner = tuple[Uint32, Uint32, Uint32]


class Row(NamedTuple):
    address: Index
    exists: Condition = True

    def at(self, column: Index, inside: Condition = True) -> "Row":
        return Row(offset(self.address, (column, ITEMSIZE)), all_of(self.exists, inside))


class Cursors:
    """Rows that a loop moves along. The compiler would keep each one's start and its place, in twice the registers."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.addresses = rows, cute.make_rmem_tensor(len(rows), Uint64)
        for place, row in enumerate(rows):
            self.addresses[place] = row.address

    def advance(self, columns: int) -> list[Row]:
        """Returns where they were."""
        rows = [Row(self.addresses[place], row.exists) for place, row in enumerate(self.rows)]
        add = f"add.u64 {{$w0}}, {{$r0}}, {columns * ITEMSIZE};"
        for place, row in enumerate(rows):
            self.addresses[place] = cute.arch.inline_ptx(add, write_only_types=[Uint64], read_only_args=[row.address])
        return rows


class Product:
    """The multiplying warps call `multiply`. The epilogue's threads call `load_bias`, and later `take`."""

    def __init__(self, spec: ProjectionSpec, tiling: Any, arguments: Any) -> None:
        self.spec, self.tiling, self.tiles, self.arguments = spec, tiling, spec.tiles(tiling), arguments
        self.first_lane = Uint32(cute.arch.block_idx()[0]) * tiling.lanes
        self.span = tiling.depth * spec.splits * STEP_COLUMNS
        self.is_long = spec.in_features > spec.splits * CHAIN_COLUMNS
        # The padding puts the sums that a warp stores together in different banks.
        shape = self.tiles.rows + 4, tiling.max_tokens, spec.splits
        self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(shape), 16), shape)

    @cute.jit
    def multiply(self, thread: Uint32, tokens: Uint32, pdl: Pdl) -> None:
        spec, tiling = self.spec, self.tiling

        # Find the work: two rows of each of a few tiles, one token of each eight, and a split of the columns.
        warp, group, quarter = thread // WARP, thread % WARP // 4, thread % 4
        split, first_row = warp % spec.splits, warp // spec.splits * (tiling.repeat * MMA_ROWS) + group
        column = split * RUN_COLUMNS + quarter * VECTOR
        weights = [self._weight(first_row + row).at(column) for row in range(0, tiling.repeat * MMA_ROWS, 8)]
        xs = [self._x(group + first, tokens).at(column) for first in range(0, tiling.max_tokens, MMA_TOKENS)]

        # Start the weights on their way while the previous kernel still runs.
        if const_expr(pdl.enabled and spec.access >= 16):
            self._prefetch(warp + thread % WARP * (self.tiles.multiplying_threads // WARP))
        pdl.wait(*[row.address for row in weights + xs])

        # Multiply, in rounds that take as many columns from each split.
        sums = [[_zeros(DType.FP32, 4) for _ in xs] for _ in range(tiling.repeat)]
        cursors, corner = Cursors(weights + xs), (first_row, 2 * quarter, split)
        if const_expr(self.is_long):
            self._store(sums, corner, adding=False)
        for turn in cutlass.range(ceil_div(spec.in_features, self.span), unroll=1):
            self._round(sums, cursors, turn * self.span + column)
            self._set_aside(sums, corner, turn)

        # Hand the sums over. A warp that takes them itself must reach the barrier only once.
        self._store(sums, corner, adding=self.is_long)
        if const_expr(not tiling.in_turn):
            cute.arch.barrier_arrive(barrier_id=HAND_OVER, number_of_threads=self.tiles.threads)

    def load_bias(self, lane: Uint32) -> list[Fragment]:
        biases = [_zeros(self.spec.dtype, 1) for _ in range(self.tiles.outputs.values) if self.spec.has_bias]
        for value, register in enumerate(biases):
            row, exists = self._weight_row(lane, value)
            load(offset(self.arguments.bias.address, (row, ITEMSIZE)), register, ITEMSIZE, exists)
        return biases

    def take(self, token: Uint32, lane: Uint32, biases: list[Fragment]) -> list[Float32]:
        """Wait for the products, and return a lane's, unrounded."""
        cute.arch.barrier(barrier_id=HAND_OVER, number_of_threads=self.tiles.threads)
        terms = [self._read(lane, token, split) for split in range(self.spec.splits)]
        terms += [[floats(bias)[0] for bias in biases]] if biases else []
        return [sum(others, first) for first, *others in zip(*terms, strict=True)]

    def _weight_row(self, lane: Index, value: Index) -> tuple[Index, Condition]:
        outputs = self.tiles.outputs
        row, exists = outputs.weight_row(self.first_lane + lane, value)
        return row, all_of(exists, outputs.lanes % self.tiling.lanes == 0 or self.first_lane + lane < outputs.lanes)

    def _weight(self, place: Uint32) -> Row:
        """The block's row of that number."""
        tiles, weight = self.tiles, self.arguments.weight
        row, exists = self._weight_row(place // tiles.outputs.values, place % tiles.outputs.values)
        is_used = tiles.used_rows == tiles.rows or place < tiles.used_rows
        return Row(offset(weight.address, (row, weight.row_stride)), all_of(exists, is_used))

    def _x(self, token: Uint32, tokens: Uint32) -> Row:
        """A spare token repeats the first, and nothing is stored from its sums."""
        x = self.arguments.x
        return Row(offset(x.address, (where(token < tokens, token, Uint32(0)), x.row_stride)))

    def _prefetch(self, place: Uint32) -> None:
        row, size = self._weight(place), min(PREFETCH_BYTES, ITEMSIZE * self.spec.in_features)
        prefetch_bulk(row.address, size, all_of(place < self.tiles.rows, row.exists))

    def _round(self, sums: list[list[Fragment]], cursors: Cursors, column: Uint32) -> None:
        """Over the next `span` columns, with every load on its way before the first is used."""
        spec, steps, rows = self.spec, [], cursors.advance(self.span)
        weights, xs = rows[: 2 * len(sums)], rows[2 * len(sums) :]
        for step in range(self.tiling.depth):
            runs, within = divmod(step * STEP_COLUMNS, RUN_COLUMNS)
            first = runs * spec.splits * RUN_COLUMNS + within
            steps.append((first, spec.in_features % self.span == 0 or column + first < spec.in_features))
        by_weight = [[self._load(load_streaming, row.at(*step)) for row in weights] for step in steps]
        by_token = [[self._load(load, row.at(*step)) for row in xs] for step in steps]
        scheduling_fence()
        for rows, tokens in zip(by_weight, by_token, strict=True):
            for of_tile, upper, lower in zip(sums, rows[::2], rows[1::2], strict=True):
                for each, x in zip(of_tile, tokens, strict=True):
                    multiply_add(spec.dtype, each, upper, lower, x)

    def _load(self, loader: Any, row: Row) -> Fragment:
        vector = _zeros(self.spec.dtype, VECTOR)
        loader(row.address, vector, self.spec.access, row.exists)
        return vector

    def _set_aside(self, sums: list[list[Fragment]], corner: Corner, turn: Uint32) -> None:
        """At the end of a chain, which is at the same column in every tiling."""

        def restart() -> None:
            self._store(sums, corner, adding=True)
            for each in chain(*sums):
                each.fill(0.0)

        if self.is_long:
            when((turn + 1) % (CHAIN_COLUMNS // (self.tiling.depth * STEP_COLUMNS)) == 0, restart)

    def _store(self, sums: list[list[Fragment]], corner: Corner, *, adding: bool) -> None:
        first_row, first_token, split = corner
        for tile, of_tile in enumerate(sums):
            for eight, each in enumerate(of_tile):
                for place in range(4):
                    row, token = tile * MMA_ROWS + place // 2 * 8, eight * MMA_TOKENS + place % 2
                    at = first_row + row, first_token + token, split
                    self.shared[at] = self.shared[at] + each[place] if adding else each[place]

    def _read(self, lane: Uint32, token: Uint32, split: int) -> list[Float32]:
        count = self.tiles.outputs.values
        start, values = (
            self.shared.iterator + self.shared.layout((lane * count, token, split)),
            _zeros(DType.FP32, count),
        )
        cute.autovec_copy(cute.make_tensor(start.align(4 * gcd(count, 4)), count), values)
        return floats(values)


def _zeros(dtype: DType, count: int) -> Fragment:
    values = fragment(dtype, count)
    values.fill(0.0)
    return values
