"""The MLA prologue. A warp works on a token's cache row, on `q_pe`, or on `q_nope`."""

from typing import Any

from cutlass import Float32, const_expr, cute

from rope_kernels.dsl.angles import AngleReader
from rope_kernels.dsl.fragments import floats, round_into
from rope_kernels.dsl.heads import Cell, HeadInputs, head_address, to_storage_type
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.norm import normalize
from rope_kernels.dsl.quantizers import read_scale
from rope_kernels.dsl.rotation import rotate
from rope_kernels.ops.latent.outputs import RowWriter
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
                    self.write_q(arguments, thread, tiles, thread.tile - first)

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
                    round_into(rotating.values, rotate(spec.rotation, floats(rotating.values), angles))
        for cell, address, (_, exists) in zip(cells, targets, heads, strict=True):
            to_storage_type(cell, spec.q_dtype, scale).store(address, exists)

    @cute.jit
    def write_row(self, arguments: Any, thread: Thread) -> None:
        spec, token = self.spec, thread.token

        # Find the work: a few vectors of the latent, and a few pairs of k_pe.
        latent, k_pe = (self._cells(tiles, thread) for tiles in (self.tiles.latent, self.tiles.k_pe))
        normed = latent + (k_pe if spec.norm == "row" else [])
        weights = [Cell(cell.tiles, cell.index, spec.dtype) for cell in normed if spec.norm]

        # Set up while the previous kernel still runs.
        sources = [head_address(rows, token, 0) for rows in (arguments.latent, arguments.k_pe)]
        inputs = [(cell, address) for cells, address in zip((latent, k_pe), sources, strict=True) for cell in cells]
        inputs += [(cell, arguments.weight.address + self._start(cell) * cell.itemsize) for cell in weights]
        for cell, address in inputs[: len(latent + k_pe)]:
            cell.prefetch(address, thread.prefetches)
        indices = [cell.index for cell in k_pe]
        reader = AngleReader(spec.angles, self.tiles.k_pe, arguments, thread, indices)
        writer = RowWriter(spec, arguments, token)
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
                round_into(rotating.values, rotate(spec.rotation, cell_values, cell_angles))

        # Store the cache's row, and then the outputs that the call has.
        writer.store(latent, k_pe)
        for cells, out in zip((latent, k_pe), (arguments.latent_out, arguments.k_pe_out), strict=True):
            for cell in cells if spec.has_row_outputs else ():
                cell.store(head_address(out, token, 0), out.address != 0)

    def _start(self, cell: Cell) -> int:
        """Where in the row this cell's tensor begins."""
        return self.spec.latent_dim if cell.tiles is self.tiles.k_pe else 0

    def _cells(self, tiles: HeadTiles, thread: Thread) -> list[Cell]:
        return [Cell(tiles, index, self.spec.dtype) for index in tiles.locate(thread.tile)[2]]
