"""The kernel behind the text, vision and tail RoPE ops."""

from typing import Any

from cutlass import cute

from rope_kernels.dsl.angles import AngleReader
from rope_kernels.dsl.fragments import floats, round_into
from rope_kernels.dsl.heads import Cell, HeadInputs, head_address
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.rotation import rotate
from rope_kernels.dsl.select import all_of, pick
from rope_kernels.spec import Index


class RopeKernel(Kernel):
    name = "rope"

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        spec, tiles = self.spec, self.tiles

        # Find the work: one cell, in each of a few heads of Q or of K.
        tensor, heads, (index,) = tiles.locate(thread.tile)
        source = pick(tensor, [arguments.q, arguments.k])
        target = source if spec.in_place else pick(tensor, [arguments.q_out, arguments.k_out])
        cells = [Cell(tiles, index, spec.dtype, exists) for _, exists in heads]

        # Set up while the previous kernel still runs.
        inputs = HeadInputs(source, thread, heads, [[cell] for cell in cells])
        targets = [head_address(target, thread.token, head) for head, _ in heads]
        reader = self.angle_reader(arguments, thread, index)
        self.pdl.wait()

        # Load.
        inputs.start_loads()
        has_position, (angles,) = reader.read(self.pdl)

        # Rotate, unless this is padding or a NoPE part of the head.
        rotates = all_of(has_position, tiles.rotates(index))
        if rotates:
            for rotating in cells:
                round_into(rotating.values, rotate(spec.rotation, floats(rotating.values), angles))

        # Store what has changed or moved.
        for cell, address in zip(cells, targets, strict=True):
            cell.store(address, rotates if spec.in_place else rotates | inputs.is_out_of_place(target.address))

    def angle_reader(self, arguments: Any, thread: Thread, cell: Index) -> Any:
        return AngleReader(self.spec.angles, self.tiles, arguments, thread, [cell])
