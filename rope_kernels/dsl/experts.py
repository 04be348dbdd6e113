"""Shares the live rows of a mixture of experts among a fixed number of threads, by counts that only the GPU knows."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, Uint32, const_expr, cute

from rope_kernels import arguments as kinds
from rope_kernels.dsl.indices import guess_index, join_words, load_index_words
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import offset
from rope_kernels.dsl.select import when, where
from rope_kernels.tiling import WARP

SCHEDULERS = 4

Work = Callable[[Any, Thread], None]


class LiveRows:
    """The tile scheduler of a persistent grid: it hands out the `per_row` tiles of each expert's live rows.

    A work item is an expert's next `team_size` tiles, for a team of one warp or one block. All the team's threads take
    it together, so that they can exchange values. For those past the expert's count, `Thread.exists` is false.
    Each warp reads the counts for itself, 32 experts a round.
    """

    def __init__(self, arguments: Any, per_row: int, team_size: int) -> None:
        self.arguments, self.counts, self.per_row, self.team_size = arguments, arguments.counts, per_row, team_size
        address, stride, itemsize, experts, _ = self.counts
        self.listed = kinds.CountedIndicesArg(address, stride, experts, itemsize)
        self.thread = Uint32(cute.arch.thread_idx()[0])
        self.lane = self.thread % WARP

    @cute.jit
    def visit(self, pdl: Any, prefetch: Work, work: Work) -> None:
        blocks, experts = Uint32(cute.arch.grid_dim()[0]), Uint32(self.counts.experts)
        teams = Uint32(cute.arch.block_dim()[0]) // self.team_size * blocks
        # An SM takes a warp's item for each of its schedulers, so that a few rows spread over many SMs.
        team, per_sm = self.thread // self.team_size, SCHEDULERS if self.team_size == WARP else 1
        item = (team // per_sm * blocks + Uint32(cute.arch.block_idx()[0])) * per_sm + team % per_sm

        # The counts are usually older than the previous kernel, so find the first item by a guess of them.
        scanned, ends = Uint32(0), Uint32(0)
        if const_expr(pdl.enabled):
            scanned = self._guess_counts()
            ends = self._ends(scanned)
            if item < Uint32(cute.arch.shuffle_sync(ends, WARP - 1)):
                prefetch(*self._find(item, Uint32(0), scanned, ends))
        pdl.wait(ends, *[word for record in filter(None, self.arguments) for word in record])

        first = Uint32(0)
        low, high = load_index_words(self.listed, self.lane)
        while first < experts:
            upcoming = load_index_words(self.listed, first + WARP + self.lane)
            rows = self._clamped(join_words(low, high, self.counts.itemsize))
            total = Uint32(cute.arch.warp_redux_sync(self._items(rows), "add"))
            if item < total:
                if cute.arch.vote_any_sync(rows != scanned):
                    scanned, ends = rows, self._ends(rows)
                while item < total:
                    work(*self._find(item, first, rows, ends))
                    item += teams
            item -= total
            first += WARP
            low, high = upcoming

    def _guess_counts(self) -> Uint32:
        """The first round's counts, read speculatively before the PDL wait. One warp reads, as all reads go to L2."""
        shared = cute.make_tensor(cute.arch.alloc_smem(Uint32, WARP), WARP)

        def read() -> None:
            exists = self.lane < Uint32(self.counts.experts)
            listed = kinds.IndicesArg(self.counts.address, self.counts.stride, 0, self.counts.itemsize)
            count = guess_index(listed, where(exists, self.lane, Uint32(0)))
            shared[self.lane] = where(exists, self._clamped(Int64(Int32(count))), Uint32(0))

        when(self.thread < WARP, read)
        cute.arch.sync_threads()
        return Uint32(shared[self.lane])

    def _clamped(self, count: Int64) -> Uint32:
        most = Int64(self.counts.rows)
        return Uint32(where(count < 0, Int64(0), where(count < most, count, most)))

    def _items(self, rows: Uint32) -> Uint32:
        return (rows * self.per_row + (self.team_size - 1)) // self.team_size

    def _ends(self, rows: Uint32) -> Uint32:
        """The inclusive prefix sum of the work items of the round's experts."""
        ends = self._items(rows)
        for bit in range(5):
            ends += where(self.lane >= 1 << bit, Uint32(cute.arch.shuffle_sync_up(ends, 1 << bit)), Uint32(0))
        return ends

    def _find(self, item: Uint32, first: Uint32, rows: Uint32, ends: Uint32) -> tuple[Any, Thread]:
        """The tensors of the expert that owns a work item, and this thread's place in that expert's rows."""
        per_row, team = self.per_row, self.team_size
        owner = Uint32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= item)))
        tile = (item - Uint32(cute.arch.shuffle_sync(ends - self._items(rows), owner))) * team + self.thread % team
        is_live = per_row % team == 0 or tile // per_row < Uint32(cute.arch.shuffle_sync(rows, owner))
        return _of_expert(self.arguments, first + owner), Thread(tile // per_row, tile % per_row, False, None, is_live)


def _of_expert(arguments: Any, expert: Uint32) -> Any:
    """One expert's slice of the arguments, as a kernel with no experts takes them."""
    records: dict[str, Any] = {}
    for role, record in arguments._asdict().items():
        if isinstance(record, kinds.ExpertsArg | kinds.ExpertScaleArg):
            address = offset(record.address, (expert, record.expert_stride))
            if isinstance(record, kinds.ExpertScaleArg):
                records[role] = kinds.DenseArg(address)
            elif role == "scales_out":
                records[role] = kinds.GroupScalesArg(address, record.stride)
            else:
                records[role] = kinds.RowsArg(address, record.stride, arguments.counts.rows)
    return arguments._replace(**records)
