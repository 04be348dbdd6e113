"""The kernel behind the text, vision and tail RoPE ops."""


from rope_kernels.arguments import RopeArguments
from rope_kernels.kernels.angles import AngleReader
from rope_kernels.kernels.heads import Cell, head_address
from rope_kernels.kernels.launch import Kernel
from rope_kernels.kernels.memory import floats, round_into
from rope_kernels.kernels.rotation import rotate
from rope_kernels.kernels.select import pick, when
from rope_kernels.spec import Index, RopeSpec
from rope_kernels.tiling import HeadTiles, Tiling


class RopeKernel(Kernel):
    Arguments = RopeArguments

    def __init__(self, spec: RopeSpec, tiling: Tiling, pdl: bool) -> None:
        super().__init__(spec, tiling, pdl)
        self.spec = spec
        self.tiles = HeadTiles(spec, tiling)

    def work(self, arguments: RopeArguments, token: Index, tile: Index) -> None:
        spec, tiles = self.spec, self.tiles
        tensor, heads, (index,) = tiles.locate(tile)
        source, target = pick(tensor, [arguments.q, arguments.k]), pick(tensor, [arguments.q_out, arguments.k_out])
        cells = [Cell(tiles, index, spec.dtype, exists) for _, exists in heads]
        sources = [head_address(source, token, head) for head, _ in heads]
        targets = [head_address(target, token, head) for head, _ in heads]
        if self.tiling.prefetch:
            for cell, address in zip(cells, sources, strict=True):
                cell.prefetch(address)
        reader = AngleReader(spec, self.tiling, tiles, arguments, token, [index])

        self.wait_for_inputs(*sources, *targets, *reader.ready)
        for cell, address in zip(cells, sources, strict=True):
            cell.load(address)
        turns, (angles,) = reader.read()
        self.release(1)

        def turn() -> None:
            for cell in cells:
                round_into(cell.values, rotate(spec.rotation, floats(cell.values), angles))

        turns = turns & tiles.rotates(index)
        when(turns, turn)
        for cell, address in zip(cells, targets, strict=True):
            cell.store(address, turns | (source.address != target.address))
