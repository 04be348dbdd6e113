"""What every kernel shares: the launcher, and each thread's place in the work."""

from typing import Any, ClassVar, NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Int32, Uint32, Uint64, cute

from rope_kernels.arguments import Grid, assemble
from rope_kernels.kernels.pdl import Handshake
from rope_kernels.kernels.select import Condition
from rope_kernels.schedule import MAX_THREADS, locate
from rope_kernels.spec import Index, Spec
from rope_kernels.tiling import Tiling, tiles


class Thread(NamedTuple):
    token: Index
    tile: Index
    prefetches: Condition


class Kernel:
    """A subclass names its `Arguments` and writes `work`, the body of one thread."""

    Arguments: ClassVar[Any]

    def __init__(self, spec: Spec, tiling: Tiling, pdl: bool) -> None:
        self.threads_per_token = tiles(spec, tiling).threads_per_token
        self.tiling = tiling
        self.handshake = Handshake(pdl, tiling.late_release)
        # Only the last tiling can have 2^32 threads. Offsets are 64-bit in all of them.
        self.index_type = Uint32 if tiling.capacity else Uint64

    @cute.jit
    def __call__(self, addresses: Any, words: Any, stream: CUstream) -> None:
        grid = Grid(*words[: len(Grid._fields)])
        arguments = assemble(self.Arguments, addresses, words[len(grid) :])
        # Each 64 bytes of parameters is one more miss in the constant cache.
        arguments = arguments._replace(**dict.fromkeys(self.unused()))
        self.kernel(self.index_type(grid.tokens), Int32(grid.prefetching), arguments).launch(
            grid=(Int32(grid.blocks), 1, 1),
            block=(Int32(grid.threads), 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            stream=stream,
            use_pdl=self.handshake.enabled,
        )

    @cute.kernel
    def kernel(self, tokens: Index, prefetching: Index, arguments: Any) -> None:
        block, thread, threads = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        place = [self.index_type(Uint32(value)) for value in (block, thread, threads)]
        token, tile = locate(place[0], place[1], place[2], self.threads_per_token)
        if token < tokens:
            # A tiling that guesses is short of time before the wait, and a prefetch costs it more than it saves.
            prefetches = False if self.tiling.guess else block < prefetching
            self.work(arguments, Thread(token, Uint32(tile), prefetches))

    def unused(self) -> list[str]:
        """The arguments that this variant never reads."""
        return []

    def work(self, arguments: Any, thread: Thread) -> None:
        raise NotImplementedError
