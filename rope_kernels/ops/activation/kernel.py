"""The kernel behind every activation."""

from typing import Any

from cutlass import Float32, const_expr, cute

from rope_kernels.dsl.fragments import Fragment, floats, fragment, round_into
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset, prefetch, store
from rope_kernels.dsl.select import both
from rope_kernels.ops.activation.device_math import DeviceMath
from rope_kernels.spec import DType, Index


class ActivationKernel(Kernel):
    @property
    def name(self) -> str:
        return str(self.spec.formula.name)

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        spec = self.spec

        # Find the work: a few vectors of one row of the output.
        chunks = self.tiles.chunks(thread.tile)
        given = [rows for rows in (arguments.x, arguments.up, arguments.out) if rows]
        starts = [offset(rows.address, (thread.token, rows.row_stride)) for rows in given]

        # Set up while the previous kernel still runs.
        inputs = [self._inputs(starts[:-1], column) for column, _ in chunks]
        reads = [(*part, exists) for parts, (_, exists) in zip(inputs, chunks, strict=True) for part in parts]
        targets = [offset(starts[-1], (column, spec.dtype.itemsize)) for column, _ in chunks]
        for address, _, exists in reads:
            prefetch(address, both(thread.prefetches, exists))
        self.handshake.wait(*[address for address, _, _ in reads], *targets)

        # Load.
        for address, registers, exists in reads:
            load(address, registers, spec.access, exists)
        if const_expr(len(chunks) > 1):
            self.handshake.release()

        # Compute, round once, and store.
        for parts, target, (_, exists) in zip(inputs, targets, chunks, strict=True):
            result = fragment(spec.dtype, self.tiling.vector)
            round_into(result, self._activate([floats(registers) for _, registers in parts], result))
            store(target, result, spec.access, exists)

    def _inputs(self, rows: list[Index], column: Index) -> list[tuple[Index, Fragment]]:
        """The addresses that a vector of outputs reads, each with registers to hold it."""
        spec, vector, itemsize = self.spec, self.tiling.vector, self.spec.dtype.itemsize
        if spec.gating == "alternating":
            return [(offset(rows[0], (column, 2 * itemsize)), fragment(spec.dtype, 2 * vector))]
        addresses = [offset(row, (column, itemsize)) for row in rows]
        if spec.gating == "halves":
            addresses.append(addresses[0] + spec.width * itemsize)
        return [(address, fragment(spec.dtype, vector)) for address in addresses]

    def _activate(self, inputs: list[list[Float32]], scratch: Fragment) -> list[Float32]:
        spec = self.spec
        if spec.gating == "alternating":
            inputs = [inputs[0][::2], inputs[0][1::2]]
        math = DeviceMath(precise=spec.dtype is DType.FP32 or spec.round_activation)
        results = [spec.formula.evaluate(math, *operands) for operands in zip(*inputs, strict=True)]
        gates = [result[0] for result in results]
        if len(spec.formula.results) == 1:
            return gates
        if spec.round_activation:
            round_into(scratch, gates)
            gates = floats(scratch)
        return [gate * multiplier for gate, (_, multiplier) in zip(gates, results, strict=True)]
