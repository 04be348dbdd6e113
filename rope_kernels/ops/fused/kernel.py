"""RMSNorm, rotation and the paged cache write in one pass over Q, K and V."""

from typing import Any

from cutlass import Float32, Uint32, const_expr, cute

from rope_kernels.dsl.angles import AngleReader
from rope_kernels.dsl.fragments import floats, round_into
from rope_kernels.dsl.heads import Cell, HeadInputs, to_storage_type
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import offset
from rope_kernels.dsl.norm import normalize
from rope_kernels.dsl.rotation import rotate
from rope_kernels.dsl.select import Condition, all_of, pick, where
from rope_kernels.ops.fused.outputs import CacheRow, HeadScales, HeadTargets
from rope_kernels.spec import Index


class FusedKernel(Kernel):
    name = "fused"

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        spec, tiles = self.spec, self.tiles

        # Find the work: a few cells, in each of a few heads of Q, K or V.
        tensor, heads, indices = tiles.locate(thread.tile)
        heads = [(head, all_of(exists, thread.exists)) for head, exists in heads]
        is_qk = tensor != 2 if spec.reads_v else True
        targets = HeadTargets(spec, arguments, tensor, heads)
        weight = pick(tensor, [arguments.q_weight, arguments.k_weight])
        width, inverse_width = self._width(is_qk)
        cells = [[Cell(tiles, index, spec.dtype, exists, width) for index in indices] for _, exists in heads]
        weights = [Cell(tiles, index, spec.weight_dtype) for index in indices if spec.norm.weighted]

        # Set up while the previous kernel still runs.
        inputs = self.inputs(arguments, thread, tensor, heads, cells)
        addresses = targets.addresses(thread.token)
        reader = AngleReader(spec.angles, tiles, arguments, thread, indices)
        row, scales = CacheRow(spec, arguments, tensor), HeadScales(spec, arguments, tensor, targets.heads)
        self.pdl.wait()

        # Load, with every request on its way before the first is used.
        inputs.start_loads()
        for cell in weights:
            cell.load(weight.address)
        row.read_slot(thread.token)
        scales.load()
        has_position, angles = reader.read(self.pdl)
        is_cached, row_start, head_stride = row.locate()
        inputs.finish_loads([cell.values for head_cells in cells for cell in head_cells])

        has_norm, has_target = where(is_qk, spec.norm.of_qk, spec.norm.of_v), targets.is_plain(is_qk)
        by_head = zip(heads, targets.are_not_gates, cells, addresses, scales.values(), strict=True)
        for (head, exists), is_no_gate, head_cells, address, scale in by_head:
            normed = all_of(has_norm, is_no_gate)
            values = normalize(spec.norm, self.head_sum, inverse_width, head_cells, weights, is_qk)
            for cell, cell_values, cell_angles in zip(head_cells, values, angles, strict=True):
                # Rotate, and round once.
                rotates = all_of(is_qk, is_no_gate, has_position, tiles.rotates(cell.index))
                if all_of(normed, rotates ^ True):
                    round_into(cell.values, cell_values)
                if rotates:
                    round_into(cell.values, rotate(spec.rotation, cell_values, cell_angles))
                has_changed = normed | rotates
                if const_expr(spec.v_multiplier != 1):
                    has_changed = has_changed | (tensor == 2)
                    if tensor == 2:
                        round_into(cell.values, [value * Float32(spec.v_multiplier) for value in floats(cell.values)])

                # Store what has changed or moved, and then the cache's copy.
                is_stored = has_target & (has_changed | inputs.is_out_of_place(targets.own.address))
                cell.store(address, is_stored | (is_no_gate ^ True) if spec.q_gate else is_stored)
                if const_expr(spec.quantizes_q):
                    if all_of(tensor == 0, is_no_gate, exists):
                        to_storage_type(cell, spec.q_dtype, scale).store(address)
                if const_expr(spec.cache_dtype is not None):
                    if all_of(is_cached, exists):
                        to_storage_type(cell, spec.cache_dtype, scale).store(offset(row_start, (head, head_stride)))

    def inputs(self, arguments: Any, thread: Thread, tensor: Index, heads: list[Any], cells: list[list[Cell]]) -> Any:
        return HeadInputs(pick(tensor, [arguments.q, arguments.k, arguments.v]), thread, heads, cells)

    def head_sum(self, value: Float32) -> Float32:
        return cute.arch.warp_reduction_sum(value, threads_in_group=self.tiles.lanes)

    def _width(self, is_qk: Condition) -> tuple[Index | None, Float32]:
        """The width of this thread's heads if they may be narrower than Q's, and one over it."""
        qk, v = self.spec.rotation.head_dim, self.spec.v_head_dim
        if qk == v:
            return None, Float32(1 / qk)
        return where(is_qk, Uint32(qk), Uint32(v)), where(is_qk, Float32(1 / qk), Float32(1 / v))
