"""What every kernel shares: its parameters, and each thread's place in the work."""

from collections import namedtuple
from itertools import islice
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Uint32, Uint64, const_expr, cute
from packaging.version import Version

from rope_kernels.arguments import Parameters
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.select import Condition
from rope_kernels.spec import Index, Tiling
from rope_kernels.tiling import MAX_THREADS, locate


class Thread(NamedTuple):
    """A thread's place in the work. Unless it `exists`, it only takes part in shuffles and barriers."""

    token: Index
    tile: Index
    prefetches: Condition
    tokens: Index
    exists: Condition = True


class Kernel:
    """The base of every kernel. A subclass has a `name` for profilers, and writes `work`, the body of one thread.

    `work` gets a record for each tensor that its op declares, under that tensor's role. One that is unused is None.
    """

    name: Any

    def __init__(self, spec: Any, tiling: Tiling, parameters: Parameters, pdl: bool, has_fp4: bool) -> None:
        self.spec, self.tiling, self.parameters, self.has_fp4 = spec, tiling, parameters, has_fp4
        self.tiles = spec.tiles(tiling)
        self.pdl = Pdl(pdl, tiling.late_trigger)
        # Only the last tiling can have 2^32 threads. Offsets are 64-bit in all of them.
        self.index_type = Uint32 if tiling.max_threads_per_sm else Uint64

    @cute.jit
    def __call__(self, words: Any) -> None:
        """The host function that the DSL needs to compile a kernel. It never runs: the driver launches the code."""
        self.kernel(self.index_type(words[0]), Int32(words[1]), words[2:]).launch(
            grid=(Int32(words[0]), 1, 1), block=(Int32(words[1]), 1, 1), **self.launch_bounds()
        )

    def launch_bounds(self) -> dict[str, Any]:
        """The launch bounds, which limit a thread's registers."""
        threads, blocks = self.tiling.threads, self.tiling.min_blocks_per_sm
        if not blocks:
            return {"max_number_threads": (MAX_THREADS, 1, 1)}
        # The carveout has no effect on the code. Without one, the DSL would ask a driver for it.
        return {"max_number_threads": (threads, 1, 1), "min_blocks_per_mp": blocks, "preferred_smem_carveout": 50}

    @cute.kernel
    def kernel(self, tokens: Index, prefetching: Index, words: Any) -> None:
        keep_alive(prefetching, *words, *([tokens] if const_expr(self.tiling.persistent_threads_per_sm) else []))
        self.distribute(self._arguments(words), tokens, prefetching)

    @cute.jit
    def distribute(self, arguments: Any, tokens: Index, prefetching: Index) -> None:
        """Give each thread one tile of one token."""
        block, thread, threads = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        place = [self.index_type(Uint32(value)) for value in (block, thread, threads)]
        token, tile = locate(place[0], place[1], place[2], self.tiles.threads_per_token)
        if token < tokens:
            self.work(arguments, Thread(token, Uint32(tile), block < prefetching, tokens))

    def work(self, arguments: Any, thread: Thread) -> None:
        raise NotImplementedError

    def _arguments(self, words: Any) -> Any:
        remaining = iter(words)
        records = {role: record(*islice(remaining, len(record._fields))) for role, record in self.parameters}
        records |= dict.fromkeys(sorted(self.spec.unused()))
        return namedtuple("Arguments", records)(**records)


def keep_alive(*parameters: Index) -> None:
    """Mark parameters as read, with no instruction. From 4.9 the DSL drops unread ones, which moves the others."""
    for parameter in parameters if Version(cutlass.__version__).release >= (4, 9) else ():
        cute.arch.inline_ptx("// {$r0}", read_only_args=[parameter])
