"""A projection on any architecture: a split-K GEMM, and then its epilogue."""

from typing import Any

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.cluster import ClusterReduction, Combine
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.select import where
from rope_kernels.ops.projection.direct.mainloop import Mainloop
from rope_kernels.ops.projection.epilogue_kernels import GemmResults, ProjectionKernel
from rope_kernels.spec import Index


class DirectKernel(ProjectionKernel):
    @cute.jit
    def distribute(self, arguments: Any, tokens: Index, prefetching: Index) -> None:
        tiling, thread, first = self.tiling, Uint32(cute.arch.thread_idx()[0]), self.tiles.first_epilogue_thread
        mainloop, lanes = Mainloop(self.spec, tiling, arguments), min(tiling.lanes, self.spec.epilogue.reduced_lanes)
        reduction = ClusterReduction(tiling.cluster, lanes, self.tiles.tokens)
        if thread < self.tiles.mma_threads:
            self._mainloop(mainloop, thread, Uint32(tokens))
        if thread >= first:
            self._epilogue(arguments, mainloop, reduction, thread - first, Uint32(tokens))

    def _mainloop(self, mainloop: Mainloop, thread: Uint32, tokens: Uint32) -> None:
        """Run the GEMM. Inside `distribute`, the DSL would take a call on `mainloop` for a change to it."""
        mainloop.run(thread, tokens, self.pdl)

    def _epilogue(
        self, arguments: Any, mainloop: Mainloop, reduction: ClusterReduction, index: Index, tokens: Index
    ) -> None:
        """Run the epilogue. A spare thread joins its barriers, loads what the first does, and stores nothing."""
        reduction.wait_for_peers(index == 0)
        token, tile = index // self.tiling.lanes, mainloop.first_lane + index % self.tiling.lanes
        has_token, has_tile = mainloop.first_token + token < tokens, tile < self.spec.epilogue.lanes
        if self.tiles.token_groups > 1:
            has_token &= token < self.tiles.tokens
        place = where(has_token, mainloop.first_token + token, Uint32(0)), where(has_tile, tile, Uint32(0))
        thread = Thread(*place, False, tokens, has_token & has_tile)
        self.epilogue.run(DirectResults(mainloop, reduction, arguments, thread, index))


class DirectResults(GemmResults):
    def __init__(
        self, mainloop: Mainloop, reduction: ClusterReduction, arguments: Any, thread: Thread, index: Uint32
    ) -> None:
        super().__init__(mainloop.spec, arguments, thread)
        tiles, lanes = mainloop.tiles, mainloop.tiling.lanes
        self.mainloop, self.reduction, self.lane, token = mainloop, reduction, index % lanes, index // lanes
        self.has_sums = lanes * tiles.tokens == tiles.threads - tiles.first_epilogue_thread or token < tiles.tokens
        self.token = where(self.has_sums, token, Uint32(0))

    def read_sums(self) -> list[Float32]:
        return self.mainloop.read_sums(self.token, self.lane)

    def all_reduce(self, value: Float32, combine: Combine) -> Float32:
        return self.reduction(value, self.token, self.lane, self.has_sums, combine)
