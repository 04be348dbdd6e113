"""The kernel behind every activation."""

from typing import Any, NamedTuple

from cutlass import Float32

from rope_kernels.dsl.experts import LiveRows
from rope_kernels.dsl.fragments import Fragment, floats, fragment, round_into
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset, prefetch, store
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.select import Condition, all_of
from rope_kernels.ops.activation.device_math import DeviceMath
from rope_kernels.spec import DType, Index


class Vector(NamedTuple):
    """Neighbouring outputs of one row, and the addresses that they read, each with registers to hold it."""

    column: Index
    exists: Condition
    inputs: list[tuple[Index, Fragment]]


class ActivationKernel(Kernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = self.spec.formula.name + (f"_{self.spec.quantizer.kind}" if self.spec.quantizer else "")
        if self.spec.masked:  # the counts come first, so the wait is over by the time that a row's work starts
            self.counts_pdl, self.pdl = self.pdl, Pdl(enabled=False, late_trigger=False)

    def distribute(self, arguments: Any, tokens: Index, prefetching: Index) -> None:
        if self.spec.masked:
            rows = LiveRows(arguments, self.tiles.threads_per_token, self.tiles.team_size)
            rows.visit(self.counts_pdl, self.prefetch, self.work)
        else:
            super().distribute(arguments, tokens, prefetching)

    def work(self, arguments: Any, thread: Thread) -> None:
        spec = self.spec

        # Find the work, a few vectors of one row, and set up while the previous kernel still runs.
        vectors = self.vectors(arguments, thread)
        row = offset(arguments.out.address, (thread.token, arguments.out.row_stride))
        targets = [offset(row, (vector.column, spec.dtype.itemsize)) for vector in vectors]
        self.wait(thread, vectors, *targets)

        # Load.
        self.load(vectors)
        if len(vectors) > 1:
            self.pdl.trigger()

        # Compute, round once, and store.
        for vector, target in zip(vectors, targets, strict=True):
            store(target, self.result(vector), spec.access, vector.exists)

    def vectors(self, arguments: Any, thread: Thread, part: Index = 0) -> list[Vector]:
        chunks = self.tiles.chunks(thread.tile, part)
        rows = [offset(each.address, (thread.token, each.row_stride)) for each in (arguments.x, arguments.up) if each]
        return [Vector(column, all_of(thread.exists, exists), self._inputs(rows, column)) for column, exists in chunks]

    def wait(self, thread: Thread, vectors: list[Vector], *addresses: Index) -> None:
        _prefetch(vectors, thread.prefetches)
        self.pdl.wait(*[address for vector in vectors for address, _ in vector.inputs], *addresses)

    def prefetch(self, arguments: Any, thread: Thread) -> None:
        _prefetch(self.vectors(arguments, thread), True)

    def load(self, vectors: list[Vector]) -> None:
        for vector in vectors:
            for address, registers in vector.inputs:
                load(address, registers, self.spec.access, vector.exists)

    def result(self, vector: Vector) -> Fragment:
        result = fragment(self.spec.dtype, self.tiling.vector)
        round_into(result, self._activate([floats(registers) for _, registers in vector.inputs], result))
        return result

    def _inputs(self, rows: list[Index], column: Index) -> list[tuple[Index, Fragment]]:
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


def _prefetch(vectors: list[Vector], condition: Condition) -> None:
    for vector in vectors:
        for address, _ in vector.inputs:
            prefetch(address, all_of(condition, vector.exists))
