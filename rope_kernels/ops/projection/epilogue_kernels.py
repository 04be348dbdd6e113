"""The stand-alone ops' own kernels, with their inputs taken from the GEMM."""

from typing import Any

from cutlass import Float32, Uint32

from rope_kernels.dsl.cluster import ClusterSum
from rope_kernels.dsl.fragments import Fragment, fragment, round_into
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import offset, store
from rope_kernels.dsl.select import Condition, where
from rope_kernels.ops.activation.kernel import ActivationKernel, Vector
from rope_kernels.ops.fused.kernel import FusedKernel
from rope_kernels.ops.projection.mainloop import Mainloop
from rope_kernels.spec import Index


class GemmResults:
    """One epilogue thread's inputs. It has the methods of `HeadInputs`, which loads them from global memory."""

    def __init__(self, mainloop: Mainloop, squares: ClusterSum, token: Uint32, lane: Uint32) -> None:
        self.mainloop, self.squares, self.lane = mainloop, squares, lane
        tiles, tokens = mainloop.tiles, mainloop.tiling.max_tokens
        self.has_sums = mainloop.tiling.lanes * tokens == tiles.threads - tiles.first_epilogue_thread or token < tokens
        self.token = where(self.has_sums, token, Uint32(0))

    def start_loads(self) -> None:
        self.biases = self.mainloop.load_bias(self.lane)

    def finish_loads(self, targets: list[Fragment]) -> None:
        """Wait for the sums and round them into `targets`, as a GEMM would have stored them."""
        values = self.mainloop.read_sums(self.token, self.lane, self.biases)
        size = len(values) // len(targets)
        for place, target in enumerate(targets):
            round_into(target, values[place * size :][:size])

    def is_out_of_place(self, address: Index) -> Condition:
        return True


class EpilogueKernel(Kernel):
    """A kernel whose `work` reads `gemm`, which the projection sets first. Every thread must call `finish_loads`."""

    gemm: GemmResults


class FusedEpilogueKernel(FusedKernel, EpilogueKernel):
    def inputs(self, *_: Any) -> Any:
        return self.gemm

    def head_sum(self, value: Float32) -> Float32:
        return self.gemm.squares(value, self.gemm.token, self.gemm.lane, self.gemm.has_sums)


class ActivationEpilogueKernel(ActivationKernel, EpilogueKernel):
    def work(self, arguments: Any, thread: Thread) -> None:
        spec, out, column = self.spec, arguments.out, thread.tile * self.tiling.vector
        target = offset(out.address, (thread.token, out.row_stride), (column, spec.dtype.itemsize))
        self.pdl.wait(target)
        self.gemm.start_loads()

        count = 2 if spec.gating == "halves" else 1
        inputs = [fragment(spec.dtype, self.tiles.bytes_read // spec.dtype.itemsize // count) for _ in range(count)]
        self.gemm.finish_loads(inputs)
        result = self.result(Vector(column, thread.exists, [(None, each) for each in inputs]))
        store(target, result, spec.access, thread.exists)
