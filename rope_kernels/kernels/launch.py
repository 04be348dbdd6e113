"""What every kernel shares: the launcher, the thread's place in the work, and the PDL handshake."""

from functools import reduce
from operator import or_
from typing import Any, ClassVar

from cuda.bindings.driver import CUstream
from cutlass import Int32, Uint32, Uint64, cute

from rope_kernels.arguments import assemble
from rope_kernels.kernels.select import when
from rope_kernels.schedule import MAX_THREADS, locate
from rope_kernels.spec import Index, Spec
from rope_kernels.tiling import Tiling, threads_per_token


class Kernel:
    """A subclass names its `Arguments` and writes `work`, the body of one thread."""

    Arguments: ClassVar[type]

    def __init__(self, spec: Spec, tiling: Tiling, pdl: bool) -> None:
        self.threads_per_token = threads_per_token(spec, tiling)
        self.tiling = tiling
        self.pdl = pdl
        from rope_kernels.kernels.memory import EVICT

        EVICT[0] = tiling.evict

    @cute.jit
    def __call__(self, addresses: Any, words: Any, stream: CUstream) -> None:
        blocks, threads, tokens = words[:3]
        self.kernel(tokens, addresses, words[3:]).launch(
            grid=(Int32(blocks), 1, 1),
            block=(Int32(threads), 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            stream=stream,
            use_pdl=self.pdl,
        )

    @cute.kernel
    def kernel(self, tokens: Index, addresses: Any, words: Any) -> None:
        block, thread, threads = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        token, tile = locate(_widen(block), _widen(thread), _widen(threads), self.threads_per_token)
        if token < Uint64(tokens):
            self.work(assemble(self.Arguments, addresses, words), token, Uint32(tile))

    def work(self, arguments: Any, token: Index, tile: Index) -> None:
        raise NotImplementedError

    def wait_for_inputs(self, *ready: Index) -> None:
        """Wait until the previous kernel's writes are visible, then let the next kernel start its own set-up."""
        if self.pdl:
            if self.tiling.release == 3:
                cute.arch.griddepcontrol_launch_dependents()
            if self.tiling.pin:
                when(reduce(or_, ready) + 1 != 0, cute.arch.griddepcontrol_wait)
            else:
                cute.arch.griddepcontrol_wait()
            self.release(0)

    def release(self, at: int) -> None:
        if self.pdl and self.tiling.release == at:
            cute.arch.griddepcontrol_launch_dependents()


def _widen(index: Index) -> Index:
    return Uint64(Uint32(index))
