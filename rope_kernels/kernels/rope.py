"""The kernel behind the text, vision and tail RoPE ops."""

from rope_kernels.arguments import RopeArguments
from rope_kernels.kernels.angles import AngleReader
from rope_kernels.kernels.fragments import floats, round_into
from rope_kernels.kernels.heads import Cell, head_address
from rope_kernels.kernels.launch import Kernel, Thread
from rope_kernels.kernels.rotation import rotate
from rope_kernels.kernels.select import both, pick, when
from rope_kernels.spec import RopeSpec
from rope_kernels.tiling import HeadTiles, Tiling


class RopeKernel(Kernel):
    Arguments = RopeArguments

    def __init__(self, spec: RopeSpec, tiling: Tiling, pdl: bool) -> None:
        super().__init__(spec, tiling, pdl)
        self.spec = spec
        self.tiles = HeadTiles(spec, tiling)

    def unused(self) -> list[str]:
        spec = self.spec
        needed = {
            "q_out": not spec.in_place,
            "k": spec.k_heads,
            "k_out": spec.k_heads and not spec.in_place,
            "positions": spec.angles.axes,
            "sin": spec.angles.storage == "split",
        }
        return [name for name, is_needed in needed.items() if not is_needed]

    def work(self, arguments: RopeArguments, thread: Thread) -> None:
        spec, tiles = self.spec, self.tiles
        tensor, heads, (index,) = tiles.locate(thread.tile)
        source = pick(tensor, [arguments.q, arguments.k])
        target = source if spec.in_place else pick(tensor, [arguments.q_out, arguments.k_out])
        cells = [Cell(tiles, index, spec.dtype, exists) for _, exists in heads]
        sources, targets = ([head_address(side, thread.token, head) for head, _ in heads] for side in (source, target))
        for cell, address in zip(cells, sources, strict=True):
            cell.prefetch(address, thread.prefetches)
        reader = AngleReader(spec, tiles, arguments, thread, [index], self.tiling.guess)

        self.handshake.wait(*sources, *targets, *reader.addresses)
        for cell, address in zip(cells, sources, strict=True):
            cell.load(address)
        turns, (angles,) = reader.read(self.handshake)

        def turn() -> None:
            for cell in cells:
                round_into(cell.values, rotate(spec.rotation, floats(cell.values), angles))

        turns = both(turns, tiles.rotates(index))
        when(turns, turn)
        for cell, address in zip(cells, targets, strict=True):
            cell.store(address, turns if spec.in_place else turns | (source.address != target.address))
