"""Finds and loads the cosines and sines of one thread's pairs."""

from typing import Any

from cutlass import Float32, Int64, Uint32

from rope_kernels.kernels.indices import read_index, within
from rope_kernels.kernels.memory import Condition, Fragment, floats, fragment, load, offset, prefetch
from rope_kernels.kernels.select import pick, when
from rope_kernels.spec import Index, RopeSpec
from rope_kernels.tiling import HeadTiles, Tiling


class AngleReader:
    """Construct it before the PDL wait and call `read` after.

    Reading a position and then its table row is two trips to L2, which is most of a decode launch. With a guess of
    the position from before the wait, both trips start together, and only a wrong guess makes a second one.
    """

    def __init__(
        self, spec: RopeSpec, tiling: Tiling, tiles: HeadTiles, arguments: Any, token: Index, cells: list[Index]
    ) -> None:
        self.spec, self.tiles, self.arguments, self.token, self.cells = spec, tiles, arguments, token, cells
        self.angles = angles = spec.angles
        self.pairs = tiles.cell_size // 2
        self.runs = angles.runs(self.pairs)
        self.tiling = tiling
        parts, width = (1, 2) if angles.storage == "complex" else (2, 1)
        self.fragments = [
            [[fragment(angles.dtype, width * len(run)) for _ in range(parts)] for run in self.runs] for _ in cells
        ]
        self.guess = None
        if tiling.guess_positions and angles.axes:
            self.guess = self._positions(from_l2=True)
            if tiling.guess_positions == 1:
                self._load(self.guess)
            if tiling.guess_positions == 3:
                self._prefetch(self.guess)
        if tiling.prefetch and not angles.axes:
            self._prefetch([])
        if self.guess or not angles.axes:
            self.ready = [address for _, address, _ in self._sources(self.guess or [])]
        else:
            p = arguments.positions
            self.ready = [offset(p.address, (token, p.token_stride)), p.itemsize, *arguments.table]

    def read(self) -> tuple[Condition, list[list[tuple[Float32, Float32]]]]:
        """Whether the token turns at all, and the (cos, sin) of each pair of each cell."""
        positions = self._positions(from_l2=self.guess is not None)
        if self.guess is None:
            self._load(positions)
        else:
            if self.tiling.guess_positions > 1:
                self._load(self.guess)
            changed: Condition = False
            for guess, position in zip(self.guess, positions, strict=True):
                changed = changed | (guess != position)
            when(changed, lambda: self._load(positions))
        turns: Condition = True
        for position in positions:
            turns = turns & (position >= 0)
        return turns, [self._unpack(runs) for runs in self.fragments]

    def _positions(self, *, from_l2: bool) -> list[Int64]:
        indices = self.arguments.positions
        return [read_index(indices, self.token, axis, from_l2=from_l2) for axis in range(self.angles.axes)]

    def _load(self, positions: list[Int64]) -> None:
        access = max(self.spec.access, self.angles.dtype.itemsize)
        for target, address, exists in self._sources(positions):
            target.fill(float("nan"))
            load(address, target, access, exists)

    def _prefetch(self, positions: list[Int64]) -> None:
        for _, address, exists in self._sources(positions):
            prefetch(address, exists)

    def _sources(self, positions: list[Int64]) -> list[tuple[Fragment, Index, Condition]]:
        angles, table = self.angles, self.arguments.table
        itemsize = angles.dtype.itemsize
        sources = []
        for cell, runs in zip(self.cells, self.fragments, strict=True):
            for run, parts in zip(self.runs, runs, strict=True):
                axis, column = angles.route(cell * self.pairs + run.start)
                row, exists = self.token, self.tiles.rotates(cell)
                if positions:
                    row = Uint32(pick(axis, positions))
                    exists = exists & pick(axis, [within(position, table.rows) for position in positions])
                stride = 2 * itemsize if angles.storage == "complex" else itemsize
                addresses = [offset(table.address, (row, table.row_stride), (column, stride))]
                if angles.storage == "halves":
                    addresses.append(addresses[0] + angles.columns(self.spec.rotation.pairs) * itemsize)
                elif angles.storage == "split":
                    sin = self.arguments.sin
                    addresses.append(offset(sin.address, (row, sin.row_stride), (column, stride)))
                sources += [(part, address, exists) for part, address in zip(parts, addresses, strict=True)]
        return sources

    def _unpack(self, runs: list[list[Fragment]]) -> list[tuple[Float32, Float32]]:
        by_pair = {}
        for run, parts in zip(self.runs, runs, strict=True):
            values = [floats(part) for part in parts]
            cos, sin = (values[0][::2], values[0][1::2]) if self.angles.storage == "complex" else values
            by_pair.update(zip(run, zip(cos, sin, strict=True), strict=True))
        return [by_pair[pair] for pair in range(self.pairs)]
