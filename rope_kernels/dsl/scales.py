"""Writes a row's scales in the quantizer's layout."""

from typing import Any

from cutlass import Int32, Uint8, Uint32, cute

from rope_kernels.arguments import GroupScalesArg
from rope_kernels.dsl.memory import offset, store_one
from rope_kernels.dsl.select import Condition, all_of
from rope_kernels.spec import TILE_ROWS, Index, Quantizer
from rope_kernels.tiling import ceil_div

# A tile has one word of four scales for each of its rows.
TILE_BYTES = 4 * TILE_ROWS


class ScaleRow:
    """The scales of one row of `width` values. Its methods take the column of a thread's first value."""

    def __init__(self, quantizer: Quantizer, scales: GroupScalesArg, row: Index, width: int) -> None:
        self.quantizer, self.scales, self.row = quantizer, scales, row
        self.group, self.groups = quantizer.group or width, quantizer.groups(width)
        self.words = ceil_div(self.groups, 4)

    def address(self, column: Index) -> Index:
        layout, (start, stride), row = self.quantizer.layout, self.scales, self.row
        group = column // self.group if self.quantizer.group else 0
        itemsize = 1 if self.quantizer.has_byte_scales else 4
        if layout == "rows":
            return offset(start, (row, stride), (group, itemsize))
        if layout == "columns":
            return offset(start, (row, itemsize), (group, stride))
        if layout == "packed":
            return offset(start, (row, 4), (group // 4, stride), (group % 4, 1))
        within = Uint32(row) % 32 * 16 + Uint32(row) // 32 % 4 * 4 + group % 4
        return offset(start, (row // TILE_ROWS, self.words * TILE_BYTES), (group // 4, TILE_BYTES), (within, 1))

    def store(self, address: Index, column: Index, stored: Any, exists: Condition) -> None:
        """Store a group's scale, from the thread with its first value. The last group also zeroes its word's rest."""
        leads = all_of(exists, column % self.group == 0)
        store_one(address, stored, leads)
        for spare in range(-self.groups % 4 if self.quantizer.layout in ("packed", "tiled") else 0):
            store_one(address + 1 + spare, Uint8(0), all_of(leads, column // self.group == self.groups - 1))

    @cute.jit
    def zero_padding(self, rows: Index, tile: Uint32, threads_per_token: Any) -> None:
        """Zero the rows that pad the last tiles, since a GEMM reads those too. The first row's threads do it."""
        used = Uint32(rows) % TILE_ROWS
        if (self.row == 0) & (used != 0):
            start = offset(self.scales.address, (rows // TILE_ROWS, self.words * TILE_BYTES))
            word = tile
            while word < self.words * TILE_ROWS:
                store_one(offset(start, (word, 4)), Int32(0), word % 4 * 32 + word // 4 % 32 >= used)
                word += threads_per_token
