"""A block's scales that change along K. They are copied to shared memory once, in whatever layout they come."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl import shared
from rope_kernels.dsl.fragments import Fragment
from rope_kernels.dsl.pdl import Pdl, scheduling_fence
from rope_kernels.dsl.select import Condition, all_of, when
from rope_kernels.ops.projection.ring.pipeline import Ring
from rope_kernels.ops.projection.ring.spec import WARP_ROWS
from rope_kernels.ops.projection.scales import OperandScales, scale_value
from rope_kernels.ops.projection.spec import SCALE_BLOCK

MMA_WARPS_BARRIER = 1

# A loaded scale, with its address in a table and whether the table has that entry.
Entry = tuple[Fragment, Uint32, Condition]


def sync_mma_warps(ring: Ring) -> None:
    cute.arch.barrier(barrier_id=MMA_WARPS_BARRIER, number_of_threads=ring.tiles.mma_threads)


class ScaleTables:
    """For each K block, the weight's scale for each warp's rows, and the scale of each token of `x`."""

    def __init__(self, ring: Ring, arguments: Any, thread: Uint32) -> None:
        self.ring, self.spec, self.thread, self.source = ring, ring.spec, thread, OperandScales(ring.spec, arguments)
        self.row_groups, self.tokens = ring.tiles.mma_rows // WARP_ROWS, ring.tiles.tokens
        self.of_weight, self.of_x = ring.start + ring.tiles.weight_scales, ring.start + ring.tiles.x_scales

    def fill(self, tokens: Uint32, pdl: Pdl) -> None:
        """Every MMA thread calls it."""
        spec, entries = self.spec, []
        if not spec.has_scale_tables:
            return
        if not spec.constant_weights:
            pdl.wait()
        if spec.has_block_scales:
            entries += self._load(self.of_weight, self.row_groups, self._weight_scale)
        if spec.has_group_scales:
            pdl.wait()
            entries += self._load(self.of_x, self.tokens, partial(self._x_scale, tokens))
        scheduling_fence()
        for register, address, exists in entries:
            when(exists, partial(shared.store_float, address, scale_value(register)))
        sync_mma_warps(self.ring)

    def factors(self, k_block: Uint32, row: Uint32, first_token: Uint32) -> list[Float32]:
        """What multiplies a warp's products, for two neighbouring tokens of each eight. It is empty with no scales."""
        factors = []
        if self.spec.has_group_scales:
            start = self.of_x + 4 * (k_block * self.tokens + first_token)
            factors = [
                scale for token in range(0, self.tokens, 8) for scale in shared.load_floats(start + 4 * token, 2)
            ]
        if self.spec.has_block_scales:
            (scale,) = shared.load_floats(self.of_weight + 4 * (k_block * self.row_groups + row // WARP_ROWS), 1)
            factors = [scale * factor for factor in factors] or [scale] * (self.tokens // 4)
        return factors

    def _load(self, table: Uint32, width: int, load: Callable[[Uint32, Uint32, Condition], Fragment]) -> list[Entry]:
        """This thread's entries of a table that has `width` for each K block."""
        entries, size, threads = [], self.spec.k_blocks * width, self.ring.tiles.mma_threads
        for first in range(0, size, threads):
            index = first + self.thread
            column = (self.ring.first_k_block + index // width) * SCALE_BLOCK
            exists = first + threads <= size or index < size
            register = load(index % width, column, all_of(exists, column < self.spec.in_features))
            entries.append((register, table + 4 * index, exists))
        return entries

    def _weight_scale(self, row_group: Uint32, column: Uint32, exists: Condition) -> Fragment:
        row = self.ring.weight_row(row_group * WARP_ROWS)
        return self.source.of_weight(row, column, all_of(exists, row < self.spec.out_features))

    def _x_scale(self, tokens: Uint32, token: Uint32, column: Uint32, exists: Condition) -> Fragment:
        return self.source.of_x(token, column, all_of(exists, token < tokens))
