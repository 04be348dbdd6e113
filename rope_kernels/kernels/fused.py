"""RMSNorm, rotation and the paged cache write in one pass over Q, K and V."""

from functools import partial

from cutlass import Float32, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.arguments import FusedArguments
from rope_kernels.kernels.angles import AngleReader
from rope_kernels.kernels.heads import Cell, head_address
from rope_kernels.kernels.indices import read_index, within
from rope_kernels.kernels.launch import Kernel
from rope_kernels.kernels.memory import Condition, floats, fragment, load, offset, quantize_into, round_into
from rope_kernels.kernels.rotation import rotate
from rope_kernels.kernels.select import pick, when, where
from rope_kernels.spec import DType, FusedSpec, Index
from rope_kernels.tiling import HeadTiles, Tiling

Q, K, V = range(3)


class FusedKernel(Kernel):
    Arguments = FusedArguments

    def __init__(self, spec: FusedSpec, tiling: Tiling, pdl: bool) -> None:
        super().__init__(spec, tiling, pdl)
        self.spec = spec
        self.tiles = HeadTiles(spec, tiling)

    def work(self, arguments: FusedArguments, token: Index, tile: Index) -> None:
        spec, tiles = self.spec, self.tiles
        tensor, heads, indices = tiles.locate(tile)
        is_qk = spec.cache_dtype is None or tensor != V
        source = pick(tensor, [arguments.q, arguments.k, arguments.v])
        target = pick(tensor, [arguments.q_out, arguments.k_out])
        cells = [[Cell(tiles, index, spec.dtype, exists) for index in indices] for _, exists in heads]
        sources = [head_address(source, token, head) for head, _ in heads]
        if self.tiling.prefetch:
            for head_cells, address in zip(cells, sources, strict=True):
                for cell in head_cells:
                    cell.prefetch(address)
        reader = AngleReader(spec, self.tiling, tiles, arguments, token, indices)

        targets = [head_address(target, token, head) for head, _ in heads]
        extra = [
            *arguments.slots,
            *pick(tensor, [arguments.k_cache, arguments.k_cache, arguments.v_cache]),
            arguments.q_weight.address,
        ]
        self.wait_for_inputs(*sources, *targets, *reader.ready, *extra)
        for head_cells, address in zip(cells, sources, strict=True):
            for cell in head_cells:
                cell.load(address)
        weights = self._load_weights(arguments, tensor, indices)
        writer = CacheWriter(spec, tiles, arguments, token, tensor) if spec.cache_dtype else None
        turns, angles = reader.read()
        self.release(1)

        normed = where(is_qk, spec.norm.of_qk, spec.norm.of_v)
        has_target = is_qk & (target.address != 0)
        for (head, exists), head_cells in zip(heads, cells, strict=True):
            values = self._normalize([floats(cell.values) for cell in head_cells], weights, is_qk, normed)
            for index, cell, cell_values, cell_angles in zip(indices, head_cells, values, angles, strict=True):
                cell_turns = is_qk & turns & tiles.rotates(index)
                when(normed & (cell_turns ^ True), partial(round_into, cell.values, cell_values))
                when(cell_turns, partial(self._turn, cell, cell_values, cell_angles))
                changed = normed | cell_turns | (source.address != target.address)
                cell.store(head_address(target, token, head), has_target & changed)
                if writer:
                    writer.write(cell, index, head, exists)

    def _turn(self, cell: Cell, values: list[Float32], angles: list[tuple[Float32, Float32]]) -> None:
        round_into(cell.values, rotate(self.spec.rotation, values, angles))

    def _load_weights(self, arguments: FusedArguments, tensor: Index, indices: list[Index]) -> list[Cell]:
        if not self.spec.norm.weighted:
            return []
        weights = [Cell(self.tiles, index, self.spec.dtype) for index in indices]
        for cell in weights:
            cell.load(pick(tensor, [arguments.q_weight, arguments.k_weight]).address, data=False)
        return weights

    def _normalize(
        self, head: list[list[Float32]], weights: list[Cell], is_qk: Condition, normed: Condition
    ) -> list[list[Float32]]:
        """RMSNorm of this thread's cells of a head. The order of the sum is the same in every tiling."""
        norm = self.spec.norm
        if normed is False:
            return head
        sums = [Float32(0.0), Float32(0.0)]
        for place, value in enumerate(value for cell in head for value in cell):
            sums[place % 2] = fma(value, value, sums[place % 2])
        total = cute.arch.warp_reduction_sum(sums[0] + sums[1], threads_in_group=self.tiles.lanes)
        mean = fma(total, Float32(1 / self.spec.rotation.head_dim), Float32(norm.eps))
        scale = cute.math.rsqrt(mean, approx=True)
        if not norm.of_qk:
            scale = where(normed, scale, Float32(1.0))
        head = [[value * scale for value in cell] for cell in head]
        for cell, weight in zip(head, weights, strict=False):
            for place, factor in enumerate(floats(weight.values)):
                factor = factor + norm.weight_offset if norm.weight_offset else factor
                cell[place] = cell[place] * (where(is_qk, factor, Float32(1.0)) if norm.of_v else factor)
        return head


class CacheWriter:
    """Writes a thread's cells of K or V to its token's slot."""

    def __init__(
        self, spec: FusedSpec, tiles: HeadTiles, arguments: FusedArguments, token: Index, tensor: Index
    ) -> None:
        self.tiles = tiles
        self.cache = pick(tensor, [arguments.k_cache, arguments.k_cache, arguments.v_cache])
        slot = read_index(arguments.slots, token)
        self.writes = (tensor != Q) & within(slot, arguments.k_cache.slots)
        self.slot, self.page_size = Uint32(slot), Uint32(arguments.k_cache.page_size)
        self.scale = None
        if spec.cache_dtype is DType.FP8:
            self.scale = fragment(DType.FP32, 1)
            load(pick(tensor, [arguments.k_scale, arguments.k_scale, arguments.v_scale]).address, self.scale, 4)

    def write(self, cell: Cell, index: Index, head: Index, exists: Condition) -> None:
        when(self.writes & exists, partial(self._store, cell, index, head))

    def _store(self, cell: Cell, index: Index, head: Index) -> None:
        if self.scale is not None:
            values = [value / self.scale[0] for value in floats(cell.values)]
            cell = Cell(self.tiles, index, DType.FP8)
            quantize_into(cell.values, values)
        cache, page = self.cache, self.slot // self.page_size
        row = self.slot - page * self.page_size
        cell.store(offset(cache.address, (page, cache.page_stride), (row, cache.row_stride), (head, cache.head_stride)))
