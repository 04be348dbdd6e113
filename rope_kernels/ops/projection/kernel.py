"""A projection: a split-K GEMM, and then its epilogue."""

from pkgutil import resolve_name
from typing import Any

from cutlass import Uint32, cute

from rope_kernels.dsl.cluster import ClusterSum
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.select import where
from rope_kernels.ops.projection.epilogue_kernels import EpilogueKernel, GemmResults
from rope_kernels.ops.projection.mainloop import Mainloop
from rope_kernels.spec import Index, Tiling


class ProjectionKernel(Kernel):
    tiling: Any

    def __init__(self, spec: Any, tiling: Any, *others: Any) -> None:
        super().__init__(spec, tiling, *others)
        kind = resolve_name(spec.epilogue.kernel)
        self.epilogue: EpilogueKernel = kind(spec.then, Tiling(tiling.vector), *others)
        self.name = f"projection_{self.epilogue.name}"

    @cute.jit
    def distribute(self, arguments: Any, tokens: Index, prefetching: Index) -> None:
        tiling, thread, first = self.tiling, Uint32(cute.arch.thread_idx()[0]), self.tiles.first_epilogue_thread
        mainloop = Mainloop(self.spec, tiling, arguments)
        squares = ClusterSum(tiling.cluster, min(tiling.lanes, self.spec.epilogue.norm_lanes), tiling.max_tokens)
        if thread < self.tiles.mma_threads:
            self._mainloop(mainloop, thread, Uint32(tokens))
        if thread >= first:
            self._epilogue(arguments, mainloop, squares, thread - first, Uint32(tokens))

    def _mainloop(self, mainloop: Mainloop, thread: Uint32, tokens: Uint32) -> None:
        """Run the GEMM. Inside `distribute`, the DSL would take a call on `mainloop` for a change to it."""
        mainloop.run(thread, tokens, self.pdl)

    def _epilogue(self, arguments: Any, mainloop: Mainloop, squares: ClusterSum, thread: Index, tokens: Index) -> None:
        """Run the epilogue. A spare thread joins its barriers, loads what the first does, and stores nothing."""
        squares.wait_for_peers(thread == 0)
        token, lane = thread // self.tiling.lanes, thread % self.tiling.lanes
        tile = mainloop.first_lane + lane
        has_token, has_tile = token < tokens, tile < self.spec.epilogue.lanes
        place = where(has_token, token, Uint32(0)), where(has_tile, tile, Uint32(0))
        self.epilogue.gemm = GemmResults(mainloop, squares, token, lane)
        self.epilogue.work(arguments, Thread(*place, False, tokens, has_token & has_tile))
