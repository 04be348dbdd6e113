"""How the direct mainloop's threads share a projection."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rope_kernels.ops.projection.epilogues import VALUES_PER_THREAD
from rope_kernels.ops.projection.spec import MAX_CLUSTER, ProjectionSpec, usable_sms
from rope_kernels.spec import Tiling
from rope_kernels.tiling import MAX_THREADS, REGISTERS_PER_LANE, WARP, ceil_div, whole_warps

# More would not fit in the registers, so further tokens get blocks of their own.
BLOCK_TOKENS = 32
# One MMA takes this many weight rows and tokens. In a K step, a warp loads the columns of two MMAs.
MMA_ROWS, MMA_TOKENS, STEP_COLUMNS = 16, 8, 32
# The split-K warps interleave along a row, in runs of one cache line.
RUN_COLUMNS = 64
MMA_WARPS = 8
# From this many columns, a further split-K warp gains more than a warp that only runs the epilogue.
LONG_ROW = 4096


class TileConfig(NamedTuple):
    """A candidate for a `DirectTiling`, with `rows` weight rows in a block.

    Attributes:
        needs_own_sm: It is best only in clusters, and only if each block has an SM to itself.
    """

    rows: int
    k_unroll: int
    needs_own_sm: bool = False
    reuse_mma_warps: bool = False


# For each limit on the tokens, best first. Measured on an H100.
TILE_CONFIGS = {
    8: [TileConfig(16, 4), TileConfig(32, 2)],
    16: [TileConfig(16, 4), TileConfig(16, 2), TileConfig(32, 2)],
    BLOCK_TOKENS: [
        TileConfig(16, 2, needs_own_sm=True),
        TileConfig(32, 2, needs_own_sm=True),
        TileConfig(16, 2),
        TileConfig(16, 2, reuse_mma_warps=True),
        TileConfig(32, 2, reuse_mma_warps=True),
    ],
}


@dataclass(frozen=True, kw_only=True)
class DirectTiling(Tiling):
    """A block's tile. `vector` is the epilogue's, and `repeat` counts a warp's MMA tiles of weight rows.

    Attributes:
        lanes: A block's epilogue threads for each token.
        k_unroll: The K steps in an iteration of the mainloop, whose loads are all in flight at once.
        reuse_mma_warps: The MMA warps also run the epilogue. Its loads start later, but more blocks fit on an SM.
    """

    lanes: int
    k_unroll: int
    reuse_mma_warps: bool


@dataclass(frozen=True)
class DirectSpec(ProjectionSpec):
    """A projection whose blocks each have a few weight rows, over all the columns. It can serve any."""

    sm_count: int = 132

    kernel = "rope_kernels.ops.projection.direct.kernel:DirectKernel"

    @property
    def split_k(self) -> int:
        """The warps that share a row's columns. It fixes the order of the sum, so no tiling may change it."""
        epilogue = self.epilogue
        min_rows, mma_tiles = self._min_lanes * epilogue.values, epilogue.lanes * epilogue.values / MMA_ROWS
        warps = MMA_WARPS // ceil_div(min_rows, 2 * MMA_ROWS)
        # With all the tokens an SM holds two such blocks, or three of fewer warps. Those can save a second wave.
        if min_rows <= MMA_ROWS and 2 * self._sms < mma_tiles <= 3 * self._sms:
            warps = 5 if self.in_features >= LONG_ROW else 4
        return min(warps, ceil_div(self.in_features, RUN_COLUMNS))

    @property
    def _min_lanes(self) -> int:
        """The fewest epilogue lanes that a block can have, if one cluster is to hold a normalized head or a group."""
        return ceil_div(self.epilogue.reduced_lanes, MAX_CLUSTER)

    @property
    def _sms(self) -> int:
        is_clustered = self.epilogue.reduced_lanes * self.epilogue.values > MMA_ROWS
        return usable_sms(self.sm_count, MAX_CLUSTER if is_clustered else 1)

    def tiles(self, tiling: Any) -> "DirectTiles":
        return DirectTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        tilings = [self._first_that_fits(tokens, configs) for tokens, configs in TILE_CONFIGS.items()]
        return *tilings, *(replace(tilings[-1], max_tokens=tokens) for tokens in self.token_tiles[len(tilings) :])

    def _first_that_fits(self, tokens: int, configs: list[TileConfig]) -> Tiling:
        """The best tiling whose blocks all run in one wave. A few late blocks would take as long again as the rest."""
        tilings = [self._tiling(tokens, config) for config in configs]
        for config, tiling in zip(configs, tilings, strict=True):
            if config.needs_own_sm and tiling.cluster == 1:
                continue
            tiles = self.tiles(tiling)
            if tiles.blocks <= self._sms * (1 if config.needs_own_sm else tiles.blocks_per_sm):
                return tiling
        return tilings[-1 if configs[-1].reuse_mma_warps or tilings[0].cluster > 1 else 0]

    def _tiling(self, tokens: int, config: TileConfig) -> Tiling:
        epilogue = self.epilogue
        # Rounded down: `split_k` counts on these rows, and more would pass the 48 KB of a block's shared memory.
        lanes = min(1 << (max(1, config.rows // epilogue.values).bit_length() - 1), MAX_THREADS // 2 // BLOCK_TOKENS)
        lanes = max(lanes, self._min_lanes)
        repeat, cluster = min(2, ceil_div(lanes * epilogue.values, MMA_ROWS)), ceil_div(epilogue.reduced_lanes, lanes)
        mainloop: Any = {"k_unroll": config.k_unroll if repeat == 1 else 2, "reuse_mma_warps": config.reuse_mma_warps}
        tiling = DirectTiling(epilogue.vector, repeat, max_tokens=tokens, cluster=cluster, lanes=lanes, **mainloop)
        tiles = self.tiles(tiling)
        return replace(tiling, threads=tiles.threads, min_blocks_per_sm=tiles.blocks_per_sm)


class DirectTiles:
    """A block has the weight rows of `lanes` neighbouring epilogue lanes, for `tokens` tokens.

    Its first `mma_threads` run the mainloop, and those from `first_epilogue_thread` run the epilogue.

    Attributes:
        blocks_per_sm: How many fit in an SM's registers, by an estimate that the compiler is then held to.
    """

    bytes_read = bytes_written = 0  # the schedule has no choice to make

    def __init__(self, spec: DirectSpec, tiling: DirectTiling) -> None:
        assert tiling.max_tokens is not None
        self.tokens = min(tiling.max_tokens, BLOCK_TOKENS)
        self.token_groups = tiling.max_tokens // self.tokens
        self.used_rows, warp_rows = tiling.lanes * spec.epilogue.values, tiling.repeat * MMA_ROWS
        self.rows = ceil_div(self.used_rows, warp_rows) * warp_rows
        self.mma_threads = self.rows // warp_rows * spec.split_k * WARP
        self.first_epilogue_thread = 0 if tiling.reuse_mma_warps else self.mma_threads
        epilogue_threads = whole_warps(tiling.lanes * self.tokens)
        self.threads = max(self.mma_threads, self.first_epilogue_thread + epilogue_threads)

        registers = _registers(tiling.k_unroll, tiling.repeat, self.tokens, spec.epilogue.values)
        if spec.weight_format:
            registers = min(
                registers + self.tokens + 24, REGISTERS_PER_LANE // ceil_div(self.threads, 4 * WARP) // 8 * 8
            )
        self.blocks_per_sm = max(1, 4 * (REGISTERS_PER_LANE // registers) * WARP // self.threads)
        self.blocks = ceil_div(spec.epilogue.lanes, tiling.lanes) * self.token_groups
        self.threads_per_token = self.blocks * self.threads


def _registers(k_unroll: int, repeat: int, tokens: int, values: int) -> int:
    """An estimate of a thread's registers, with which the assembler spills nothing. It allots them in eights."""
    weight_rows, x_rows = 2 * repeat, tokens // MMA_TOKENS
    addresses_and_loads, sums = (2 + 4 * k_unroll) * (weight_rows + x_rows), 2 * weight_rows * x_rows
    mainloop, epilogue = addresses_and_loads + sums + 2 * weight_rows + 8, 40 + 4 * max(values, VALUES_PER_THREAD)
    return ceil_div(max(mainloop, epilogue), 8) * 8
