"""The stand-alone ops' own kernels, with their inputs taken from the GEMM."""

from abc import ABC, abstractmethod
from math import prod
from operator import add
from pkgutil import resolve_name
from typing import Any

from cutlass import Float32, Uint32
from cutlass.cute.math import fma

from rope_kernels.dsl.amax import max_bits
from rope_kernels.dsl.cluster import Combine
from rope_kernels.dsl.codes import as_bits
from rope_kernels.dsl.fragments import Fragment, floats, round_into, zeros
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset
from rope_kernels.dsl.select import Condition
from rope_kernels.ops.activation.kernel import ActivationKernel, Vector
from rope_kernels.ops.activation.quantizing import PerGroupKernel
from rope_kernels.ops.fused.kernel import FusedKernel
from rope_kernels.ops.projection.scales import OperandScales, scale_value
from rope_kernels.ops.projection.spec import ProjectionSpec
from rope_kernels.spec import Index, Tiling


class GemmResults(ABC):
    """One epilogue thread's inputs. It has the methods of `HeadInputs`, which loads them from global memory.

    Each mainloop says where the sums are. The scales that hold for a whole row, and the bias, are applied here.
    """

    def __init__(self, spec: ProjectionSpec, arguments: Any, thread: Thread) -> None:
        self.spec, self.arguments, self.thread = spec, arguments, thread
        self.rows = [spec.epilogue.weight_row(thread.tile, value) for value in range(spec.epilogue.values)]

    @abstractmethod
    def read_sums(self) -> list[Float32]:
        """Wait for the mainloop, then return the FP32 sum of each of `rows`, or 0 where that does not exist."""

    @abstractmethod
    def all_reduce(self, value: Float32, combine: Combine) -> Float32:
        """Combine a value over the epilogue's `reduced_lanes`."""

    def start_loads(self) -> None:
        spec, scales = self.spec, OperandScales(self.spec, self.arguments)
        self.biases = [self._load_bias(*row) if spec.has_bias else None for row in self.rows]
        shared = [scales.of_weight(0, 0, True)] if spec.weight_format == "fp8_tensor" else []
        if spec.x_quantizer and not spec.has_group_scales:
            shared.append(scales.of_x(self.thread.token, 0, True))
        by_channel = spec.weight_format == "fp8_channel"
        self.scales = [
            [scales.of_weight(row, 0, exists), *shared] if by_channel else shared for row, exists in self.rows
        ]

    def finish_loads(self, targets: list[Fragment]) -> None:
        """Wait for the sums and round them into `targets`, as a GEMM would have stored them."""
        values = [_scaled(*each) for each in zip(self.read_sums(), self.scales, self.biases, strict=True)]
        size = len(values) // len(targets)
        for place, target in enumerate(targets):
            round_into(target, values[place * size :][:size])

    def is_out_of_place(self, address: Index) -> Condition:
        return True

    def _load_bias(self, row: Index, exists: Condition) -> Fragment:
        dtype = self.spec.dtype
        register = zeros(dtype, 1)
        load(offset(self.arguments.bias.address, (row, dtype.itemsize)), register, dtype.itemsize, exists)
        return register


def _scaled(total: Float32, scales: list[Fragment], bias: Fragment | None) -> Float32:
    if not scales:
        return total if bias is None else total + floats(bias)[0]
    first, *others = map(scale_value, scales)
    factor = prod(others, start=first)
    return total * factor if bias is None else fma(total, factor, floats(bias)[0])


class EpilogueKernel(Kernel):
    """A kernel whose `work` reads `gemm`. Every thread must call `finish_loads`, even one that stores nothing."""

    gemm: GemmResults

    def run(self, gemm: GemmResults) -> None:
        self.gemm = gemm
        self.work(gemm.arguments, gemm.thread)


class ProjectionKernel(Kernel):
    """The base of each mainloop's kernel."""

    tiling: Any

    def __init__(self, spec: Any, tiling: Any, *others: Any) -> None:
        super().__init__(spec, tiling, *others)
        kind = resolve_name(spec.epilogue.kernel)
        self.epilogue: EpilogueKernel = kind(spec.then, Tiling(tiling.vector), *others)
        self.name = f"projection_{self.epilogue.name}"


class FusedEpilogueKernel(FusedKernel, EpilogueKernel):
    def inputs(self, *_: Any) -> Any:
        return self.gemm

    def head_sum(self, value: Float32) -> Float32:
        return self.gemm.all_reduce(value, add)


class ActivationEpilogueKernel(ActivationKernel, EpilogueKernel):
    def wait(self, thread: Thread, vectors: list[Vector], *addresses: Index) -> None:
        self.pdl.wait(*addresses)

    def load(self, vectors: list[Vector]) -> None:
        (vector,) = vectors
        self.gemm.start_loads()
        self.gemm.finish_loads([registers for _, registers in vector.inputs])


class QuantizingEpilogueKernel(PerGroupKernel, ActivationEpilogueKernel):
    def group_amax(self, amax: Uint32) -> Uint32:
        def larger(first: Float32, second: Float32) -> Float32:
            return max_bits(as_bits(first), as_bits(second)).bitcast(Float32)

        return as_bits(self.gemm.all_reduce(amax.bitcast(Float32), larger))
