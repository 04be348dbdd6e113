"""The MMA warps: they multiply each stage as it arrives, and leave their sums in shared memory."""

from itertools import product
from typing import Any

import cutlass
from cutlass import Float32, Int16, Int32, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl import shared, wgmma
from rope_kernels.dsl.codes import widen_e4m3_pair
from rope_kernels.dsl.fragments import Fragment, floats, zeros
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.select import when
from rope_kernels.dsl.wgmma import STEP_BYTES, Step
from rope_kernels.ops.projection.ring.pipeline import Ring
from rope_kernels.ops.projection.ring.scale_tables import ScaleTables, sync_mma_warps
from rope_kernels.ops.projection.ring.spec import MMA_ROWS, PARTIAL_SUMS, WARP_ROWS, WARPGROUP
from rope_kernels.spec import BOX_BYTES, DType
from rope_kernels.tiling import WARP


class Mainloop:
    """One thread of it. The weight is the MMA's first operand, so that a few tokens waste little of a tile."""

    def __init__(self, ring: Ring, arguments: Any, warp: Uint32, lane: Uint32) -> None:
        self.ring, self.spec, self.tiling, self.tiles = ring, ring.spec, ring.tiling, ring.tiles
        self.lane, self.group, self.quarter = lane, lane // 4, lane % 4
        self.tokens = ring.tiles.tokens
        self.warpgroup_row = warp // (WARPGROUP // WARP) * (ring.tiling.repeat * MMA_ROWS)
        self.warp_row = self.warpgroup_row + warp % (WARPGROUP // WARP) * WARP_ROWS
        self.scales = ScaleTables(ring, arguments, warp * WARP + lane)
        self.sums = [zeros(DType.FP32, self.tokens // 2) for _ in range(ring.tiling.repeat)]

    def run(self, tokens: Uint32, pdl: Pdl) -> None:
        self.scales.fill(tokens, pdl)
        _each_k_tile(self.tiles.k_tiles, self._consume)
        sync_mma_warps(self.ring)  # the sums overwrite the ring
        self._store_sums()
        if self.spec.split_k == 1:
            shared.arrive(self.ring.sums_ready)

    def _consume(self, k_tile: Uint32) -> None:
        ring = self.ring
        shared.wait(ring.full(k_tile), ring.parity(k_tile))
        (self._multiply_fp8 if self.spec.weight_format else self._multiply)(k_tile)
        when(self.lane == 0, lambda: shared.arrive(ring.empty(k_tile)))

    def _multiply(self, k_tile: Uint32) -> None:
        blocks, tiles = range(self.tiling.k_unroll), range(self.tiling.repeat)
        steps = [step for block in blocks for tile in tiles for step in self._steps(tile, block, tile)]
        results = self._products(k_tile, steps, [floats(each) for each in self.sums])
        for sums, values in zip(self.sums, results, strict=True):
            for place, value in enumerate(values):
                sums[place] = value

    def _multiply_fp8(self, k_tile: Uint32) -> None:
        """Each K block has its own scales. And FP8 MMAs keep about 14 bits of a sum, so each block's is promoted."""
        parts = list(product(range(self.tiling.k_unroll), range(self.tiling.repeat)))
        at_once = max(1, PARTIAL_SUMS // (self.tokens // 2)) if self.spec.x_quantizer else 1
        for first in range(0, len(parts), at_once):
            batch = parts[first : first + at_once]
            if self.spec.x_quantizer:
                steps = [step for index, part in enumerate(batch) for step in self._steps(index, *part)]
            else:
                steps = self._widened_steps(k_tile, *batch[0])
            for (block, tile), values in zip(batch, self._products(k_tile, steps), strict=True):
                row = self.warp_row + tile * MMA_ROWS
                factors = self.scales.factors(k_tile * self.tiling.k_unroll + block, row, 2 * self.quarter)
                for place, value in enumerate(values):
                    total, token = self.sums[tile][place], place // 4 * 2 + place % 2
                    self.sums[tile][place] = fma(value, factors[token], total) if factors else total + value

    def _products(self, k_tile: Uint32, steps: list[Step], initial: Any = None) -> list[list[Float32]]:
        starts = self.ring.weights(k_tile) + self.warpgroup_row * BOX_BYTES, self.ring.x(k_tile)
        return wgmma.multiply(self.spec.x_dtype, self.tokens, starts, steps, initial)

    def _steps(self, accumulator: int, block: int, tile: int) -> list[Step]:
        """The instructions for one MMA tile of one K block of a stage."""
        rows, tokens = self._offset(block, tile), block * self.tiles.x_bytes
        return [Step(accumulator, rows + byte, tokens + byte) for byte in range(0, BOX_BYTES, STEP_BYTES)]

    def _widened_steps(self, k_tile: Uint32, block: int, tile: int) -> list[Step]:
        """The same for 16-bit `x`. The codes go through registers, to be converted, and `x` spans two boxes."""
        row = self.ring.weights(k_tile) + (self.warp_row + self.group) * BOX_BYTES + 2 * self.quarter
        steps = []
        for step in range(BOX_BYTES // 16):
            start = row + (self.group ^ step) * 16 + self._offset(block, tile)  # as TMA has swizzled it
            registers = [self._widened(start + column + down * BOX_BYTES) for column in (0, 8) for down in (0, 8)]
            box, byte = divmod(step * STEP_BYTES, BOX_BYTES)
            steps.append(Step(0, registers, block * self.tiles.x_bytes + box * self.tokens * BOX_BYTES + byte))
        return steps

    def _widened(self, address: Uint32) -> Int32:
        return widen_e4m3_pair(shared.ptx("ld.shared.b16 {$w0}, [{$r0}];", address, results=[Int16]), self.spec.dtype)

    def _offset(self, block: int, tile: int) -> int:
        return block * self.tiles.weight_bytes + tile * MMA_ROWS * BOX_BYTES

    def _store_sums(self) -> None:
        stride = self.tiles.sums_stride
        corner = self.ring.start + 2 * self.quarter * stride + 4 * (self.warp_row + self.group)
        for tile, sums in enumerate(self.sums):
            _store_tile(corner + 4 * tile * MMA_ROWS, stride, sums)


def _store_tile(corner: Uint32, token_stride: int, sums: Fragment) -> None:
    for place, value in enumerate(floats(sums)):
        row, token = place // 2 % 2 * 8, place // 4 * 8 + place % 2
        shared.store_float(corner + token * token_stride + 4 * row, value)


@cute.jit
def _each_k_tile(count: int, consume: Any) -> None:
    for k_tile in cutlass.range(count, unroll=1):
        consume(Uint32(k_tile))
