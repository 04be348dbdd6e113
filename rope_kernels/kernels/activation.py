"""The kernel behind every activation."""

from cutlass import Float32

from rope_kernels.arguments import ActivationArguments
from rope_kernels.kernels.activation_formulas import Formulas
from rope_kernels.kernels.fragments import Fragment, floats, fragment, round_into
from rope_kernels.kernels.launch import Kernel, Thread
from rope_kernels.kernels.memory import load, offset, prefetch, store
from rope_kernels.kernels.select import both
from rope_kernels.spec import ActivationSpec, DType, Index
from rope_kernels.tiling import RowTiles, Tiling


class ActivationKernel(Kernel):
    Arguments = ActivationArguments

    def __init__(self, spec: ActivationSpec, tiling: Tiling, pdl: bool) -> None:
        super().__init__(spec, tiling, pdl)
        self.spec = spec
        self.tiles = RowTiles(spec, tiling)
        self.formula = getattr(Formulas(precise=spec.dtype is DType.FP32 or spec.round_activation), spec.name)

    def work(self, arguments: ActivationArguments, thread: Thread) -> None:
        spec, (x, out) = self.spec, arguments
        chunks = self.tiles.chunks(thread.tile)
        x_row, out_row = (offset(rows.address, (thread.token, rows.row_stride)) for rows in (x, out))
        inputs = [self._inputs(x_row, column) for column, _ in chunks]
        reads = [(*part, exists) for parts, (_, exists) in zip(inputs, chunks, strict=True) for part in parts]
        targets = [offset(out_row, (column, spec.dtype.itemsize)) for column, _ in chunks]
        for address, _, exists in reads:
            prefetch(address, both(thread.prefetches, exists))

        self.handshake.wait(*(address for address, _, _ in reads), *targets)
        for address, registers, exists in reads:
            load(address, registers, spec.access, exists)
        if len(chunks) > 1:
            self.handshake.release()
        for parts, target, (_, exists) in zip(inputs, targets, chunks, strict=True):
            result = fragment(spec.dtype, self.tiling.vector)
            round_into(result, self._activate([floats(registers) for _, registers in parts], result))
            store(target, result, spec.access, exists)

    def _inputs(self, row: Index, column: Index) -> list[tuple[Index, Fragment]]:
        """The addresses that a vector of outputs reads, each with registers to hold it."""
        spec, vector, itemsize = self.spec, self.tiling.vector, self.spec.dtype.itemsize
        if spec.gating == "alternating":
            return [(offset(row, (column, 2 * itemsize)), fragment(spec.dtype, 2 * vector))]
        first = offset(row, (column, itemsize))
        addresses = [first, first + spec.width * itemsize] if spec.gating == "halves" else [first]
        return [(address, fragment(spec.dtype, vector)) for address in addresses]

    def _activate(self, inputs: list[list[Float32]], scratch: Fragment) -> list[Float32]:
        spec = self.spec
        if spec.gating == "alternating":
            inputs = [inputs[0][::2], inputs[0][1::2]]
        results = [self.formula(*operands, **dict(spec.parameters)) for operands in zip(*inputs, strict=True)]
        if spec.gating == "plain":
            return results
        gates = [gate for gate, _ in results]
        if spec.round_activation:
            round_into(scratch, gates)
            gates = floats(scratch)
        return [gate * multiplier for gate, (_, multiplier) in zip(gates, results, strict=True)]
