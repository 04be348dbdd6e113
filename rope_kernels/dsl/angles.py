"""Finds and loads the cosines and sines of one thread's pairs."""

from typing import Any

from cutlass import Float32, Int64, Uint32

from rope_kernels.dsl.fragments import Fragment, floats, fragment
from rope_kernels.dsl.indices import in_bounds, index_address, read_index
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import load, offset, prefetch
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.rotation import CosSin
from rope_kernels.dsl.select import Condition, all_of, pick
from rope_kernels.spec import Angles, Index
from rope_kernels.tiling import HeadTiles

CellAngles = list[CosSin]
# The address and registers of a run's cosines and of its sines, or of its complex numbers, and whether it exists.
Source = tuple[list[tuple[Index, Fragment]], Condition]


class AngleReader:
    """Loads a thread's angles. Construct it before the PDL wait, and call `read` after the thread's other loads.

    Attributes:
        is_nope: These channels do not rotate, or the kernel has no table, so there is nothing to load.
        addresses: The ones that can be computed before the wait.
    """

    def __init__(self, angles: Angles, tiles: HeadTiles, arguments: Any, thread: Thread, cells: list[Index]) -> None:
        self.angles, self.tiles, self.arguments, self.token, self.cells = angles, tiles, arguments, thread.token, cells
        self.pairs = tiles.cell_size // 2
        self.is_nope = not tiles.rotating_cells or arguments.table is None
        if self.is_nope:
            self.addresses: list[Index] = []
            return
        self.runs = angles.runs(self.pairs)
        parts, self.width = (1, 2) if angles.storage == "complex" else (2, 1)
        self.fragments = [
            [[fragment(angles.dtype, self.width * len(run)) for _ in range(parts)] for run in self.runs] for _ in cells
        ]
        if angles.axes:
            positions = arguments.positions
            self.addresses = [index_address(positions, self.token), positions.itemsize, *arguments.table]
            return
        known = [(address, exists) for parts, exists in self._sources([]) for address, _ in parts]
        self.addresses = [address for address, _ in known]
        for address, exists in known:
            prefetch(address, all_of(thread.prefetches, exists))

    def read(self, pdl: Pdl) -> tuple[Condition, list[CellAngles]]:
        """Whether the token has a position (padding has none), and the angle of each pair of each cell."""
        if self.is_nope:
            pdl.trigger()
            return False, [[] for _ in self.cells]
        positions = [read_index(self.arguments.positions, self.token, axis) for axis in range(self.angles.axes)]
        if positions:
            pdl.trigger()
        self._load(positions)
        pdl.trigger()
        return all_of(*(position >= 0 for position in positions)), [self._unpack(runs) for runs in self.fragments]

    def _load(self, positions: list[Int64]) -> None:
        access = max(self.tiles.access, self.angles.dtype.itemsize)
        for parts, exists in self._sources(positions):
            if positions:
                parts[0][1].fill(float("nan"))  # past the table, NaN cosines make both results of a pair NaN
            for address, registers in parts:
                load(address, registers, access, exists)

    def _sources(self, positions: list[Int64]) -> list[Source]:
        angles, table, itemsize = self.angles, self.arguments.table, self.angles.dtype.itemsize
        inside = [in_bounds(position, table.rows) for position in positions]
        sources = []
        for cell, runs in zip(self.cells, self.fragments, strict=True):
            for run, registers in zip(self.runs, runs, strict=True):
                axis, column = angles.route(cell * self.pairs + run.start)
                row, exists = self.token, self.tiles.rotates(cell)
                if positions:
                    row = Uint32(pick(axis, positions))
                    exists = all_of(exists, pick(axis, inside))
                tables = [table, self.arguments.sin] if angles.storage == "split" else [table]
                addresses = [
                    offset(each.address, (row, each.row_stride), (column, self.width * itemsize)) for each in tables
                ]
                if angles.storage == "halves":
                    addresses.append(addresses[0] + angles.columns(self.tiles.rotation.pairs) * itemsize)
                sources.append((list(zip(addresses, registers, strict=True)), exists))
        return sources

    def _unpack(self, runs: list[list[Fragment]]) -> CellAngles:
        by_pair: dict[int, tuple[Float32, Float32]] = {}
        for run, parts in zip(self.runs, runs, strict=True):
            values = [floats(part) for part in parts]
            cos, sin = (values[0][::2], values[0][1::2]) if self.angles.storage == "complex" else values
            by_pair.update(zip(run, zip(cos, sin, strict=True), strict=True))
        return [CosSin(*by_pair[pair], *by_pair[pair]) for pair in range(self.pairs)]
