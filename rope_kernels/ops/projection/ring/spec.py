"""How the ring's blocks and threads share a projection, and where things lie in their shared memory."""

from dataclasses import dataclass, replace
from typing import Any

from rope_kernels.ops.projection.spec import PROMOTION_COLUMNS, SCALE_BLOCK, WIDE_TOKENS, ProjectionSpec
from rope_kernels.spec import BOX_BYTES, TensorMapSpec, Tiling
from rope_kernels.tiling import WARP, ceil_div, whole_warps

WARPGROUP = 4 * WARP
# One `wgmma` takes this many weight rows, and each of its warps a quarter of them.
MMA_ROWS, WARP_ROWS = 64, 16
MAX_ROWS = 256
# The registers for FP8 products that wait to be promoted.
PARTIAL_SUMS = 32
# The epilogue reads its sums four at a time.
SUM_VECTOR = 4
# A block keeps all its scales in shared memory, for up to this many K blocks.
MAX_SCALED_K_BLOCKS = 64
# A block's shared memory, with and without an SM to itself. Two of the second leave room for a small kernel's block.
OWN_SM_BYTES, HALF_SM_BYTES = 200 * 1024, 112 * 1024
# A ring is best with about this many stages. Fewer keep too little in flight, and more read shorter runs of a row.
STAGES, MAX_STAGES = 4, 15
MAX_EPILOGUE_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class RingTiling(Tiling):
    """A block's tile. `vector` is the epilogue's, and `repeat` counts a warpgroup's MMA tiles of weight rows.

    Attributes:
        k_unroll: The K blocks in one stage. A K block is the columns of one TMA box of the weight.
        stages: How many the ring has.
        epilogue_threads: Those that only run the epilogue, and so start its loads while the mainloop runs.
    """

    k_unroll: int
    stages: int
    epilogue_threads: int


@dataclass(frozen=True)
class RingSpec(ProjectionSpec):
    """A projection whose blocks each have `rows` weight rows, in clusters of `split_k` that share the columns.

    The split fixes the order of the sum, so no tiling may change it. With `has_own_sm` the ring takes nearly all of an
    SM's shared memory, and otherwise half, so that a block of the next projection can start beside it.
    """

    rows: int
    split_k: int
    has_own_sm: bool = False

    kernel = "rope_kernels.ops.projection.ring.kernel:RingKernel"

    @property
    def block_columns(self) -> int:
        return BOX_BYTES // self.weight_dtype.itemsize

    @property
    def k_blocks(self) -> int:
        """Those of each split. They are rounded up to fill whole stages, and TMA reads zeros past the last column."""
        count = ceil_div(self.in_features, self.block_columns * self.split_k)
        multiple = 4 if count >= 16 else 2 if count >= 6 else 1
        return ceil_div(count, multiple) * multiple

    @property
    def run_rows(self) -> int:
        """The rows of each of the runs of neighbours that a block has: one, or one of gate and one of up."""
        return self.rows // len(self.epilogue.run_starts)

    @property
    def blocks(self) -> int:
        return ceil_div(self.out_features, self.rows) * self.split_k

    def is_possible(self) -> bool:
        epilogue, columns = self.epilogue, self.k_blocks * self.block_columns
        row_bytes = self.in_features * self.weight_dtype.itemsize
        if self.access < 16 or row_bytes % 16 or epilogue.vector % SUM_VECTOR or not epilogue.unit_rows:
            return False
        if self.rows % epilogue.unit_rows or self.run_rows % 8 or (self.split_k - 1) * columns >= self.in_features:
            return False
        if self.has_block_scales and any(rows % WARP_ROWS for rows in (self.run_rows, *epilogue.run_starts)):
            return False  # a warp's rows share one scale
        if self.weight_format and WIDE_TOKENS in self.token_tiles and self.rows > 2 * MMA_ROWS:
            return False  # a third warpgroup would leave no registers for the partial sums
        if self.has_scale_tables:
            return columns <= MAX_SCALED_K_BLOCKS * SCALE_BLOCK
        return bool(self.weight_format) or columns <= PROMOTION_COLUMNS

    def tiles(self, tiling: Any) -> "RingTiles":
        return RingTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        return tuple(map(self._tiling, self.token_tiles))

    def tensor_maps(self, tiling: Tiling) -> tuple[TensorMapSpec, ...]:
        assert tiling.max_tokens is not None
        return (
            TensorMapSpec("weight", self.in_features * self.weight_dtype.itemsize, self.run_rows),
            TensorMapSpec("x", self.in_features * self.x_dtype.itemsize, tiling.max_tokens),
        )

    def _tiling(self, tokens: int) -> Tiling:
        mma_tiles = ceil_div(self.rows, MMA_ROWS)
        repeat = 2 if mma_tiles == 4 else 1
        common: Any = {"max_tokens": tokens, "cluster": self.split_k, "min_blocks_per_sm": 1}
        tiling = RingTiling(self.epilogue.vector, repeat, k_unroll=1, stages=0, epilogue_threads=0, **common)
        tiles = self.tiles(tiling)
        room = (
            (OWN_SM_BYTES if self.has_own_sm or tokens == WIDE_TOKENS else HALF_SM_BYTES)
            - tiles.scale_bytes
            - tiles.overhang
            - 256
        )
        most = max(1, room // STAGES // tiles.stage_bytes)
        k_unroll = max(count for count in range(1, most + 1) if self.k_blocks % count == 0)
        stages = min(max(2, room // (k_unroll * tiles.stage_bytes)), self.k_blocks // k_unroll, MAX_STAGES)
        items = whole_warps(tiles.lanes * ceil_div(tokens, self.split_k))
        early = (
            min(items, MAX_EPILOGUE_THREADS) if self.epilogue.has_own_loads and repeat * tokens <= WIDE_TOKENS else 0
        )
        tiling = replace(tiling, k_unroll=k_unroll, stages=stages, epilogue_threads=early)
        tiles = self.tiles(tiling)
        return replace(tiling, threads=tiles.threads, shared_bytes=tiles.shared_bytes)


class RingTiles:
    """A block's threads are its MMA warpgroups, then any that only run the epilogue, then the producer's warp.

    Its shared memory is the ring, the tables of scales, and the barriers. A stage has the weight's K blocks and then
    those of `x`. After the mainloop the sums take the ring's place.

    Attributes:
        lanes: The epilogue's lanes, of each token, that the block's rows are for.
        weight_bytes: Of one K block, as `x_bytes` is.
        registers: An estimate of what a thread needs, which the compiler is then held to.
        overhang: The bytes past its rows that the last MMA tile reads. Their sums are dropped.
        sums_stride: The bytes between two tokens' sums. Its padding spreads a warp's stores over the banks.
    """

    bytes_read = bytes_written = 0  # the schedule has no choice to make

    def __init__(self, spec: RingSpec, tiling: RingTiling) -> None:
        tokens, epilogue = tiling.max_tokens, spec.epilogue
        assert tokens is not None
        self.tokens = tokens
        warpgroups = ceil_div(spec.rows, tiling.repeat * MMA_ROWS)
        self.mma_rows, self.mma_threads = warpgroups * tiling.repeat * MMA_ROWS, warpgroups * WARPGROUP
        self.threads = self.mma_threads + tiling.epilogue_threads + WARP
        self.threads_per_token = spec.blocks * self.threads
        self.lanes = spec.rows // epilogue.unit_rows * epilogue.unit_lanes

        self.registers = _registers(spec, tiling.repeat, tokens)

        self.k_tiles = spec.k_blocks // tiling.k_unroll
        self.weight_bytes, self.x_bytes = spec.rows * BOX_BYTES, tokens * spec.block_columns * spec.x_dtype.itemsize
        self.stage_bytes = tiling.k_unroll * (self.weight_bytes + self.x_bytes)
        self.overhang = max(0, (self.mma_rows - spec.rows) * BOX_BYTES - tiling.k_unroll * self.x_bytes)
        self.sums_stride = 4 * (self.mma_rows + 4)

        self.weight_scales = max(tiling.stages * self.stage_bytes + self.overhang, tokens * self.sums_stride)
        self.x_scales = self.weight_scales + 4 * spec.k_blocks * self.mma_rows // WARP_ROWS * spec.has_block_scales
        self.barriers = self.x_scales + 4 * spec.k_blocks * tokens * spec.has_group_scales
        self.scale_bytes = self.barriers - self.weight_scales
        self.shared_bytes = self.barriers + 8 * (2 * tiling.stages + 1)


def _registers(spec: RingSpec, repeat: int, tokens: int) -> int:
    mainloop = 28 + repeat * tokens // 2
    if spec.x_quantizer:
        # With no scales to wait for, the assembler overlaps one batch's promotion with the next one's products.
        mainloop += max(PARTIAL_SUMS, tokens // 2) * (1 if spec.has_scale_tables or tokens == WIDE_TOKENS else 2)
    elif spec.weight_format:
        mainloop += 56 + tokens // 2
    factors = spec.has_bias + (spec.weight_format == "fp8_channel")
    return max(mainloop, 32 + 32 * spec.epilogue.has_own_loads + spec.epilogue.values * (spec.split_k + factors))
