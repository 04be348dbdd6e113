"""RMSNorm, rotation and the paged cache write in one pass over Q, K and V."""

from functools import partial

from cutlass import Float32

from rope_kernels.arguments import FusedArguments
from rope_kernels.kernels.angles import AngleReader, CellAngles
from rope_kernels.kernels.cache import CacheWriter
from rope_kernels.kernels.fragments import round_into
from rope_kernels.kernels.heads import Cell, head_address
from rope_kernels.kernels.launch import Kernel, Thread
from rope_kernels.kernels.norm import normalize
from rope_kernels.kernels.rotation import rotate
from rope_kernels.kernels.select import both, pick, when, where
from rope_kernels.spec import DType, FusedSpec
from rope_kernels.tiling import HeadTiles, Tiling


class FusedKernel(Kernel):
    Arguments = FusedArguments

    def __init__(self, spec: FusedSpec, tiling: Tiling, pdl: bool) -> None:
        super().__init__(spec, tiling, pdl)
        self.spec = spec
        self.tiles = HeadTiles(spec, tiling)

    def unused(self) -> list[str]:
        return [] if self.spec.cache_dtype is DType.FP8 else ["k_scale", "v_scale"]

    def work(self, arguments: FusedArguments, thread: Thread) -> None:
        spec, tiles = self.spec, self.tiles
        tensor, heads, indices = tiles.locate(thread.tile)
        is_qk = spec.cache_dtype is None or tensor != 2
        source = pick(tensor, [arguments.q, arguments.k, arguments.v])
        target = pick(tensor, [arguments.q_out, arguments.k_out])
        weight = pick(tensor, [arguments.q_weight, arguments.k_weight])
        cells = [[Cell(tiles, index, spec.dtype, exists) for index in indices] for _, exists in heads]
        weights = [Cell(tiles, index, spec.dtype) for index in indices if spec.norm.weighted]
        sources, targets = ([head_address(side, thread.token, head) for head, _ in heads] for side in (source, target))
        inputs = [(cell, address) for head_cells, address in zip(cells, sources, strict=True) for cell in head_cells]
        for cell, address in inputs:
            cell.prefetch(address, thread.prefetches)
        reader = AngleReader(spec, tiles, arguments, thread, indices, self.tiling.guess)
        writer = CacheWriter(spec.cache_dtype, tiles, arguments, tensor) if spec.cache_dtype else None

        self.handshake.wait(*sources, *targets, *weight, *reader.addresses, *(writer.addresses if writer else ()))
        for cell, address in (*inputs, *((cell, weight.address) for cell in weights)):
            cell.load(address)
        if writer:
            writer.read_slot(thread.token)
        turns, angles = reader.read(self.handshake)
        if writer:
            writer.locate()

        normed = where(is_qk, spec.norm.of_qk, spec.norm.of_v)
        has_target = both(is_qk, target.address != 0)
        for (head, exists), head_cells, address in zip(heads, cells, targets, strict=True):
            values = normalize(spec, tiles.lanes, head_cells, weights, is_qk)
            for cell, cell_values, cell_angles in zip(head_cells, values, angles, strict=True):
                cell_turns = both(is_qk, turns, tiles.rotates(cell.index))
                when(both(normed, cell_turns ^ True), partial(round_into, cell.values, cell_values))
                when(cell_turns, partial(self._turn, cell, cell_values, cell_angles))
                cell.store(address, has_target & (normed | cell_turns | (source.address != target.address)))
                if writer:
                    writer.write(cell, head, exists)

    def _turn(self, cell: Cell, values: list[Float32], angles: CellAngles) -> None:
        round_into(cell.values, rotate(self.spec.rotation, values, angles))
