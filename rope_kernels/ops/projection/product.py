"""A block's part of the GEMM: a few weight rows times every token, left in shared memory for the epilogue."""

from typing import Any

from cutlass import Float32, Int32, Uint32, const_expr, cute

from rope_kernels.dsl.fragments import Fragment, floats, fragment
from rope_kernels.dsl.memory import load, offset, prefetch
from rope_kernels.dsl.mma import multiply_add
from rope_kernels.dsl.pdl import Handshake
from rope_kernels.dsl.select import Condition, both, when, where
from rope_kernels.ops.projection.spec import MMA_ROWS, MMA_TOKENS, RUN_STEPS, STEP_COLUMNS, ProjectionSpec
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import WARP

# A thread's columns in one step.
VECTOR = 8
BARRIER = 1


class Product:
    """The multiplying warps call `multiply`. The epilogue's threads call `load_bias`, and later `take`."""

    def __init__(self, spec: ProjectionSpec, tiling: Any, arguments: Any) -> None:
        self.spec, self.tiling, self.tiles, self.arguments = spec, tiling, spec.tiles(tiling), arguments
        self.first_lane = Uint32(cute.arch.block_idx()[0]) * tiling.lanes
        # The padding puts the sums that a warp stores together in different banks.
        shape = self.tiles.rows + 4, tiling.tokens, tiling.splits
        self.shared = cute.make_tensor(cute.arch.alloc_smem(Float32, cute.size(shape), 16), shape)

    @cute.jit
    def multiply(self, thread: Uint32, tokens: Uint32, handshake: Handshake) -> None:
        spec, tiling, x = self.spec, self.tiling, self.arguments.x

        # Find the work: two rows of each of a few tiles, one token of each eight, and a split of the columns.
        warp, group, quarter = thread // WARP, thread % WARP // 4, thread % 4
        split, first_row = warp % tiling.splits, warp // tiling.splits * (tiling.repeat * MMA_ROWS) + group
        column = split * (RUN_STEPS * STEP_COLUMNS) + quarter * VECTOR
        rows = [self._row(first_row + 8 * half) for half in range(2 * tiling.repeat)]
        mine = [group + first for first in range(0, tiling.tokens, MMA_TOKENS)]
        # A spare token repeats the first, and nothing reads its sums.
        rows += [(offset(x.address, (where(token < tokens, token, Uint32(0)), x.row_stride)), True) for token in mine]
        rows = [(offset(address, (column, 2)), exists) for address, exists in rows]

        # Start the weights on their way while the previous kernel still runs.
        if const_expr(handshake.enabled and spec.access >= 16 and tiling.ahead > 0):
            self._prefetch(thread, 0, min(tiling.ahead, 2 * spec.in_features))
        if const_expr(tiling.ahead < 0):
            self._near(rows)
        handshake.wait(*[address for address, _ in rows])

        # Multiply, in rounds that take as many columns from each split.
        sums = [[_zeros() for _ in mine] for _ in range(tiling.repeat)]
        span = tiling.depth * tiling.splits * STEP_COLUMNS
        for start in range(0, spec.in_features // span * span, span, unroll=1):
            self._round(sums, [(offset(at, (start, 2)), exists) for at, exists in rows], column, span, handshake)
        if const_expr(spec.in_features % span > 0):
            last = [(at + 2 * (spec.in_features // span * span), exists) for at, exists in rows]
            self._round(sums, last, column, spec.in_features % span, handshake)
        handshake.release_now()

        # Hand the sums over.
        self._store(sums, first_row, 2 * quarter, split)
        cute.arch.barrier_arrive(barrier_id=BARRIER, number_of_threads=self.tiles.threads)

    def load_bias(self, lane: Uint32) -> None:
        self.bias = [fragment(self.spec.dtype, 1) for _ in range(self.tiles.outputs.values) if self.spec.has_bias]
        for value, register in enumerate(self.bias):
            row, exists = self._weight_row(lane, value)
            register.fill(0.0)
            load(offset(self.arguments.bias.address, (row, 2)), register, 2, exists)

    def take(self, token: Uint32, lane: Uint32) -> list[Float32]:
        """Wait for the products, and return a lane's, unrounded."""
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=self.tiles.threads)
        count, totals = self.tiles.outputs.values, []
        for split in range(self.tiling.splits):
            part = self._read(lane * count, token, split, count)
            totals = [total + value for total, value in zip(totals, part, strict=True)] if split else part
        return [total + floats(bias)[0] for total, bias in zip(totals, self.bias, strict=False)] or totals

    def _weight_row(self, lane: Index, value: Index) -> tuple[Index, Condition]:
        outputs = self.tiles.outputs
        row, exists = outputs.weight_row(self.first_lane + lane, value)
        return row, both(exists, outputs.lanes % self.tiling.lanes == 0 or self.first_lane + lane < outputs.lanes)

    def _row(self, place: Uint32) -> tuple[Index, Condition]:
        """The address of the block's row of that number."""
        tiles, weight = self.tiles, self.arguments.weight
        row, exists = self._weight_row(place // tiles.outputs.values, place % tiles.outputs.values)
        is_used = tiles.used_rows == tiles.rows or place < tiles.used_rows
        return offset(weight.address, (row, weight.row_stride)), both(exists, is_used)

    def _prefetch(self, thread: Uint32, start: Any, size: int) -> None:
        """To L2 alone, so the previous kernel may still write the weight."""
        warps = self.tiles.multiplying_threads // WARP
        thread = thread % WARP * warps + thread // WARP
        address, exists = self._row(thread)
        address = offset(address, (start, 1))
        instruction = f"cp.async.bulk.prefetch.L2.global [{{$r0}}], {size};"
        when(
            both(thread < self.tiles.rows, exists), lambda: cute.arch.inline_ptx(instruction, read_only_args=[address])
        )

    def _near(self, rows):
        for step in range(-self.tiling.ahead):
            start = step // RUN_STEPS * self.tiling.splits * 64 + step % RUN_STEPS * STEP_COLUMNS
            for address, exists in rows[: 2 * self.tiling.repeat]:
                prefetch(address + 2 * start, exists)

    def _round(
        self, sums: list[list[Fragment]], rows: list[tuple[Index, Condition]], column: Uint32, left: int, fence: Any
    ) -> None:
        """Over the first `left` columns from those addresses' round."""
        tiling, run = self.tiling, RUN_STEPS * STEP_COLUMNS
        weights, steps = 2 * tiling.repeat, []
        for step in range(tiling.depth):
            start = step // RUN_STEPS * tiling.splits * run + step % RUN_STEPS * STEP_COLUMNS
            if start < left:
                inside = start + (tiling.splits - 1) * run + STEP_COLUMNS <= left or column < left - start
                steps.append([(address + 2 * start, both(inside, exists)) for address, exists in rows])
        loaded = [[self._load(*read, is_weight=True) for read in reads[:weights]] for reads in steps]
        for first in range(0, len(steps), tiling.held):
            tokens = [
                [self._load(*read, is_weight=False) for read in reads[weights:]]
                for reads in steps[first:][: tiling.held]
            ]
            if first == 0 and tiling.l1:
                for step, reads in list(enumerate(steps))[tiling.held :]:
                    for address, exists in reads[weights:]:
                        when(
                            exists,
                            lambda: cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[address]),
                        )
            fence.fence()
            for vectors, xs in zip(loaded[first:], tokens):
                for tile, by_tokens in enumerate(sums):
                    for each, x in zip(by_tokens, xs, strict=True):
                        multiply_add(self.spec.dtype, each, vectors[2 * tile], vectors[2 * tile + 1], x)
            if first + tiling.held < len(steps):
                cute.arch.inline_ptx("pmevent 0;", read_only_args=[each[0] for by_tokens in sums for each in by_tokens])

    def _load(self, address: Index, exists: Condition, is_weight: bool) -> Fragment:
        vector = fragment(self.spec.dtype, VECTOR)
        vector.fill(0.0)
        if is_weight and self.spec.access >= 16 and self.tiling.policy:
            when(exists, lambda: _stream(address, vector, self.tiling.policy))
        else:
            load(address, vector, self.spec.access, exists)
        return vector

    def _store(self, sums: list[list[Fragment]], first_row: Uint32, first_token: Uint32, split: Uint32) -> None:
        for tile, by_tokens in enumerate(sums):
            for eight, each in enumerate(by_tokens):
                for place in range(4):
                    row, token = tile * MMA_ROWS + place // 2 * 8, eight * MMA_TOKENS + place % 2
                    self.shared[first_row + row, first_token + token, split] = each[place]

    def _read(self, row: Uint32, token: Uint32, split: int, count: int) -> list[Float32]:
        alignment, values = min(16, 4 * (count & -count)), fragment(DType.FP32, count)
        start = (self.shared.iterator + self.shared.layout((row, token, split))).align(alignment)
        cute.autovec_copy(cute.make_tensor(start, count), values)
        return floats(values)


def _zeros() -> Fragment:
    sums = fragment(DType.FP32, 4)
    sums.fill(0.0)
    return sums


def _stream(address: Index, target: Fragment, policy: str) -> None:
    """A weight is read once, so it should not push the tokens out of L1."""
    words = cute.recast_tensor(target, Int32)
    text = f"ld.global{policy}.v4.b32 {{ {{$w0}}, {{$w1}}, {{$w2}}, {{$w3}} }}, [{{$r0}}];"
    if "cache_hint" in policy:
        text = "{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0; " + text[:-1] + ", p; }"
    loaded = cute.arch.inline_ptx(text, write_only_types=[Int32] * 4, read_only_args=[address])
    for place, word in enumerate(loaded):
        words[place] = word
