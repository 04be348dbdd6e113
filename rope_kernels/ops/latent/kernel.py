"""The MLA prologue. A warp works on a token's cache row, on a part of Q, or for the indexer."""

from functools import partial
from typing import Any

from cutlass import Float32, Int64, const_expr, cute

from rope_kernels.dsl.angles import AngleReader
from rope_kernels.dsl.fill import fill
from rope_kernels.dsl.fragments import floats, round_into
from rope_kernels.dsl.heads import Cell, HeadInputs, head_address, rotate_cell
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.norm import normalize
from rope_kernels.dsl.quantizers import read_scale
from rope_kernels.dsl.select import Condition, when
from rope_kernels.ops.indexer.kernel import IndexerWork
from rope_kernels.ops.latent.outputs import RowWriter, stored_as
from rope_kernels.ops.latent.spec import LatentSpec
from rope_kernels.spec import Index
from rope_kernels.tiling import HeadTiles


class LatentKernel(Kernel):
    name = "latent"

    def launch_bounds(self) -> dict[str, Any]:
        """Ask for one block an SM on the targets with FP4, whose assembler would spill registers to fit a third."""
        return super().launch_bounds() | ({"min_blocks_per_mp": 1} if self.has_fp4 else {})

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        if thread.tile < self.tiles.row_threads:
            self.write_row(arguments, thread)
        else:
            for tiles, first in self.tiles.q_parts:
                if thread.tile - first < tiles.threads_per_token:  # unsigned, so huge before the part's first thread
                    write = self.write_normed_q if const_expr(self.spec.q_norm) else self.write_q
                    write(arguments, thread, tiles, thread.tile - first)
            self.write_extras(arguments, thread)

    def write_extras(self, arguments: Any, thread: Thread) -> None:
        spec, tiles = self.spec, self.tiles
        if spec.zero_heads:
            tile = thread.tile - tiles.first_zero
            when(tile < spec.zero_heads * tiles.zeros.threads, partial(self.write_zeros, arguments, thread, tile))
        if spec.indexer:
            in_indexer = thread._replace(tile=thread.tile - tiles.first_of_indexer)
            IndexerWork(spec.indexer, tiles.indexer, self.pdl, arguments, in_indexer).run()

    def write_zeros(self, arguments: Any, thread: Thread, tile: Index) -> None:
        spec, zeros = self.spec, self.tiles.zeros
        head = head_address(arguments.q_out, thread.token, spec.q_heads + tile // zeros.threads)
        self.pdl.wait(head)
        self.pdl.trigger()
        fill(head, zeros.vectors(tile % zeros.threads), zeros.vector, 0, zeros.vector)

    @cute.jit
    def write_q(self, arguments: Any, thread: Thread, tiles: HeadTiles, tile: Index) -> None:
        spec, is_pe = self.spec, tiles is self.tiles.q_pe

        # Find the work: one cell, in each of a few heads.
        _, heads, (index,) = tiles.locate(tile)
        cells = [Cell(tiles, index, spec.dtype, exists) for _, exists in heads]
        source, start = arguments.q_pe if const_expr(is_pe) else arguments.q_nope, is_pe * spec.nope_dim

        # Set up while the previous kernel still runs.
        inputs = HeadInputs(source, thread, heads, [[cell] for cell in cells])
        targets = [head_address(arguments.q_out, thread.token, h) + start * spec.q_dtype.itemsize for h, _ in heads]
        reader = AngleReader(spec.angles, tiles, arguments, thread, [index])
        self.pdl.wait(*inputs.addresses, *targets, *reader.addresses)

        # Load.
        inputs.start_loads()
        scale = read_scale(arguments.q_scale)
        rotates, (angles,) = reader.read(self.pdl)

        # Rotate q_pe, unless this is padding, and store.
        if const_expr(is_pe):
            if rotates:
                for rotating in cells:
                    rotate_cell(spec.rotation, rotating, floats(rotating.values), angles)
        for cell, address, (_, exists) in zip(cells, targets, heads, strict=True):
            stored_as(spec.q_dtype, cell, scale, spec.reciprocal_q_scale).store(address, exists)

    def write_normed_q(self, arguments: Any, thread: Thread, tiles: HeadTiles, tile: Index) -> None:
        spec = self.spec

        # Find the work: a few vectors of the channels that stay, and a few pairs, in each of a few heads.
        _, heads, indices = tiles.locate(tile)
        still = [(self.tiles.q_nope, index, 0) for index in self.tiles.q_nope.locate(tile)[2] if spec.nope_dim]
        places = still + [(tiles, index, spec.nope_dim) for index in indices if spec.rotation.rotary_dim]
        cells = [[Cell(part, index, spec.dtype, exists) for part, index, _ in places] for _, exists in heads]

        # Set up while the previous kernel still runs.
        sources = [head_address(arguments.q_pe, thread.token, head) for head, _ in heads]
        targets = [head_address(arguments.q_out, thread.token, head) for head, _ in heads]
        inputs = [
            (cell, source + start * cell.itemsize)
            for of_head, source in zip(cells, sources, strict=True)
            for cell, (_, _, start) in zip(of_head, places, strict=True)
        ]
        for cell, address in inputs:
            cell.prefetch(address, thread.prefetches)
        reader = AngleReader(spec.angles, tiles, arguments, thread, indices)
        self.pdl.wait(*sources, *targets, *reader.addresses)

        # Load.
        for cell, address in inputs:
            cell.load(address)
        scale = read_scale(arguments.q_scale)
        has_position, angles = reader.read(self.pdl)

        # Normalize and rotate, with one rounding, and store.
        inverse_width = Float32(1 / spec.q_head_dim)
        normed = [normalize(spec.q_rms_norm, cute.arch.warp_reduction_sum, inverse_width, x, [], True) for x in cells]
        for of_head, values, target, (_, exists) in zip(cells, normed, targets, heads, strict=True):
            for place, (cell, cell_values) in enumerate(zip(of_head, values, strict=True)):
                round_into(cell.values, cell_values)
                if place >= len(still):
                    turn = partial(rotate_cell, spec.rotation, cell, cell_values, angles[place - len(still)])
                    when(has_position, turn)
                address = target + places[place][2] * spec.q_dtype.itemsize
                stored_as(spec.q_dtype, cell, scale, spec.reciprocal_q_scale).store(address, exists)

    @cute.jit
    def write_row(self, arguments: Any, thread: Thread) -> None:
        spec, token = self.spec, thread.token

        # Find the work: a few vectors of the latent, and a few pairs of k_pe.
        latent, k_pe = (self._cells(tiles, thread) for tiles in (self.tiles.latent, self.tiles.k_pe))
        normed = latent + (k_pe if spec.norm == "row" else [])
        weights = [Cell(cell.tiles, cell.index, spec.dtype) for cell in normed if spec.norm]

        # Set up while the previous kernel still runs.
        sources = [head_address(rows, token, 0) for rows in (arguments.latent, arguments.k_pe) if rows is not None]
        inputs = [(cell, address) for cells, address in zip((latent, k_pe), sources, strict=False) for cell in cells]
        inputs += [(cell, arguments.weight.address + self._start(cell) * cell.itemsize) for cell in weights]
        for cell, address in inputs[: len(latent + k_pe)]:
            cell.prefetch(address, thread.prefetches)
        indices = [cell.index for cell in k_pe]
        reader = RowAngles(spec, self.tiles.k_pe, arguments, thread, indices)
        writer = RowWriter(spec, arguments, token, self.has_fp4)
        self.pdl.wait(*[address for _, address in inputs], *reader.addresses, *writer.addresses)

        # Load, with every request on its way before the first is used.
        for cell, address in inputs:
            cell.load(address)
        writer.load()
        has_position, angles = reader.read(self.pdl)

        # Normalize and rotate, with one rounding.
        inverse_width = Float32(1 / spec.normed_width)
        values = normalize(spec.rms_norm, cute.arch.warp_reduction_sum, inverse_width, normed, weights, True)
        values += [floats(cell.values) for cell in (latent + k_pe)[len(normed) :]]
        for cell, cell_values in zip(normed[: len(weights)], values, strict=False):
            round_into(cell.values, cell_values)
        for rotating, cell_values, cell_angles in zip(k_pe, values[len(latent) :], angles, strict=True):
            if has_position:
                rotate_cell(spec.rotation, rotating, cell_values, cell_angles)

        # Store the cache's row, and then the outputs that the call has.
        writer.store(latent, k_pe, reader.ends_row)
        for cells, out in zip((latent, k_pe), (arguments.latent_out, arguments.k_pe_out), strict=True):
            for cell in cells if spec.has_row_outputs else ():
                cell.store(head_address(out, token, 0), out.address != 0)

    def _start(self, cell: Cell) -> int:
        """Where in the row this cell's tensor begins."""
        return self.spec.latent_dim if cell.tiles is self.tiles.k_pe else 0

    def _cells(self, tiles: HeadTiles, thread: Thread) -> list[Cell]:
        if tiles is self.tiles.k_pe and not self.spec.rotation.rotary_dim:
            return []
        return [Cell(tiles, index, self.spec.dtype) for index in tiles.locate(thread.tile)[2]]


class RowAngles(AngleReader):
    """The angles of a row, which with compression are those of the first token that it stands for.

    Attributes:
        ends_row: After `read`, whether this token is the last of those.
    """

    def __init__(self, spec: LatentSpec, *arguments: Any) -> None:
        super().__init__(spec.angles, *arguments)
        self.ratio = spec.compress_ratio
        self.ends_row: Condition = True

    def _load(self, positions: list[Int64]) -> None:
        if self.ratio > 1:
            self.ends_row = (positions[0] & (self.ratio - 1)) == self.ratio - 1
            positions = [positions[0] & -self.ratio]
        super()._load(positions)
