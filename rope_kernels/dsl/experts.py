"""Shares the live rows of a mixture of experts among a fixed number of threads, by counts that only the GPU knows."""

from collections.abc import Callable
from typing import Any

from cutlass import Constexpr, Int64, Uint32, cute, range_constexpr

from rope_kernels.arguments import CountedIndices, Dense, Experts, ExpertScale, GroupScales, Rows
from rope_kernels.dsl.indices import counted_words, joined
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import offset
from rope_kernels.dsl.select import where
from rope_kernels.tiling import WARP


@cute.jit
def over_live_rows(
    arguments: Any, handshake: Any, per_row: Constexpr, team: Constexpr, work: Callable[[Any, Thread], None]
) -> None:
    """Call `work` with one expert's tensors, for each of the `per_row` tiles of each live row.

    An item is the next `team` tiles of an expert, and a team is a warp or a whole block. All its threads call `work`
    together, so that they can exchange values, and those past the expert's count are told that they do not exist.
    """
    counts, thread = arguments.counts, Uint32(cute.arch.thread_idx()[0])
    blocks, lane = Uint32(cute.arch.grid_dim()[0]), thread % WARP
    teams = Uint32(cute.arch.block_dim()[0]) // team * blocks
    # Neighbouring items go to different blocks, so that a few rows spread over many SMs.
    item = thread // team * blocks + Uint32(cute.arch.block_idx()[0])
    listed = CountedIndices(counts.address, counts.stride, counts.experts, counts.itemsize)
    handshake.wait(*[word for record in filter(None, arguments) for word in record])

    # Each warp reads the counts for itself, an expert a lane, and one round ahead.
    first = Uint32(0)
    low, high = counted_words(listed, lane)
    while first < Uint32(counts.experts):
        upcoming = counted_words(listed, first + WARP + lane)
        rows = _clamped(joined(low, high, counts.itemsize), Int64(counts.rows))
        items = (rows * per_row + (team - 1)) // team
        total = Uint32(cute.arch.warp_redux_sync(items, "add"))
        if item < total:
            end = items
            for bit in range_constexpr(5):
                end += where(lane >= 1 << bit, Uint32(cute.arch.shuffle_sync_up(end, 1 << bit)), Uint32(0))
            while item < total:
                owner = Uint32(cute.arch.popc(cute.arch.vote_ballot_sync(end <= item)))
                tile = (item - Uint32(cute.arch.shuffle_sync(end - items, owner))) * team + thread % team
                is_live = per_row % team == 0 or tile // per_row < Uint32(cute.arch.shuffle_sync(rows, owner))
                work(
                    _of_expert(arguments, first + owner), Thread(tile // per_row, tile % per_row, False, None, is_live)
                )
                item += teams
        item -= total
        first += WARP
        low, high = upcoming


def _clamped(count: Int64, most: Int64) -> Uint32:
    return Uint32(where(count < 0, Int64(0), where(count < most, count, most)))


def _of_expert(arguments: Any, expert: Uint32) -> Any:
    """The records that a kernel with no experts gets."""
    records: dict[str, Any] = {}
    for role, record in arguments._asdict().items():
        if isinstance(record, Experts | ExpertScale):
            address = offset(record.address, (expert, record.expert_stride))
            if isinstance(record, ExpertScale):
                records[role] = Dense(address)
            elif role == "scales_out":
                records[role] = GroupScales(address, record.stride)
            else:
                records[role] = Rows(address, record.stride, arguments.counts.rows)
    return arguments._replace(**records)
