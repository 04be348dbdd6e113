"""What a projection computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple

from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.spec import Index, Spec, Tiling
from rope_kernels.tiling import MAX_THREADS, WARP, ceil_div

MAX_TOKENS = 32
# One MMA takes this many weight rows and tokens. In a step, a warp loads the columns of two.
MMA_ROWS, MMA_TOKENS, STEP_COLUMNS = 16, 8, 32
# The splits take turns along a row, a cache line each.
RUN_COLUMNS = 64
MULTIPLYING_WARPS, MAX_CLUSTER = 8, 8
# From this many columns, more weights on their way gain more than warps for the epilogue alone.
LONG_ROW = 4096
# The products that a thread of the epilogue takes, where the geometry allows.
EPILOGUE_VALUES = 8
# An H100's. A cluster lies within one part of the GPU, so clusters leave some unused.
SMS, CLUSTERED_SMS = 132, 120
# In each of an SM's four schedulers.
REGISTERS_PER_LANE = 512


class Shape(NamedTuple):
    """A block's weight rows and its depth. See `ProjectionTiling`.

    Attributes:
        alone: It is best only in clusters, and where each block has an SM to itself.
    """

    rows: int
    depth: int
    alone: bool = False
    in_turn: bool = False


# For each limit on the tokens, best first. Measured on an H100.
SHAPES = {
    8: [Shape(16, 4), Shape(32, 2)],
    16: [Shape(16, 4), Shape(16, 2), Shape(32, 2)],
    MAX_TOKENS: [
        Shape(16, 2, alone=True),
        Shape(32, 2, alone=True),
        Shape(16, 2),
        Shape(16, 2, in_turn=True),
        Shape(32, 2, in_turn=True),
    ],
}


@dataclass(frozen=True, kw_only=True)
class ProjectionTiling(Tiling):
    """`vector` is the epilogue's, and `repeat` counts the MMAs' tiles of rows that a warp multiplies.

    Attributes:
        lanes: A block's threads of the epilogue, for each token.
        depth: The steps whose loads are on their way together.
        in_turn: The warps that multiply then run the epilogue. Its loads start later, but more blocks fit on an SM.
    """

    lanes: int
    depth: int
    in_turn: bool


@dataclass(frozen=True)
class ProjectionSpec(Spec):
    """See `ProjectionForward`. A plain one has an activation that changes nothing."""

    in_features: int
    then: FusedSpec | ActivationSpec
    has_bias: bool

    @property
    def outputs(self) -> "Outputs":
        then = self.then
        is_paired = not then.rotation.interleaved if isinstance(then, FusedSpec) else then.gating != "plain"
        return Outputs(then, gcd(then.widest_vector, EPILOGUE_VALUES // (1 + is_paired)))

    @property
    def splits(self) -> int:
        """The warps that share a row's columns. It fixes the order of the sum, so no tiling may change it."""
        outputs = self.outputs
        fewest_rows, tiles = outputs.fewest_lanes * outputs.values, outputs.lanes * outputs.values / MMA_ROWS
        warps = MULTIPLYING_WARPS // ceil_div(fewest_rows, 2 * MMA_ROWS)
        # With all the tokens an SM holds two such blocks, or three of fewer warps. Those can save a second wave.
        if fewest_rows <= MMA_ROWS and 2 * self._sms < tiles <= 3 * self._sms:
            warps = 5 if self.in_features >= LONG_ROW else 4
        return min(warps, ceil_div(self.in_features, RUN_COLUMNS))

    @property
    def _sms(self) -> int:
        outputs = self.outputs
        return CLUSTERED_SMS if outputs.summed_lanes * outputs.values > MMA_ROWS else SMS

    def tiles(self, tiling: Any) -> "ProjectionTiles":
        return ProjectionTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        return tuple(self._first_that_fits(tokens, shapes) for tokens, shapes in SHAPES.items())

    def unused(self) -> set[str]:
        return self.then.unused() | (set() if self.has_bias else {"bias"})

    def needs_fp8(self) -> bool:
        return self.then.needs_fp8()

    def kernel(self) -> Any:
        from rope_kernels.ops.projection.kernel import ProjectionKernel

        return ProjectionKernel

    def _first_that_fits(self, tokens: int, shapes: list[Shape]) -> Tiling:
        """In one wave, since a few late blocks would take as long again as all the others."""
        tilings = [self._tiling(tokens, shape) for shape in shapes]
        for shape, tiling in zip(shapes, tilings, strict=True):
            tiles = self.tiles(tiling)
            blocks_per_sm = int(tiling.cluster > 1) if shape.alone else tiles.resident_blocks
            if tiles.blocks <= self._sms * blocks_per_sm:
                return tiling
        return tilings[-1 if shapes[-1].in_turn or tilings[0].cluster > 1 else 0]

    def _tiling(self, tokens: int, shape: Shape) -> Tiling:
        outputs, rows = self.outputs, shape.rows
        # Rounded down: `splits` counts on these rows, and more would pass the 48 KB of a block's shared memory.
        lanes = min(1 << (max(1, rows // outputs.values).bit_length() - 1), MAX_THREADS // 2 // MAX_TOKENS)
        lanes = max(lanes, outputs.fewest_lanes)
        repeat, cluster = min(2, ceil_div(lanes * outputs.values, MMA_ROWS)), ceil_div(outputs.summed_lanes, lanes)
        depth = shape.depth if repeat == 1 else 2
        tiling = ProjectionTiling(
            outputs.vector, repeat, max_tokens=tokens, cluster=cluster, lanes=lanes, depth=depth, in_turn=shape.in_turn
        )
        tiles = self.tiles(tiling)
        return replace(tiling, threads=tiles.threads, min_blocks_per_sm=tiles.resident_blocks)


class Outputs:
    """The threads that the stand-alone op has for a token, and which row of the weight gives each of their inputs.

    Attributes:
        values: The inputs of each.
        summed_lanes: How many neighbouring ones add up a head's squares.
        fewest_lanes: The fewest that a block can have, if a cluster is to hold them all.
    """

    def __init__(self, then: FusedSpec | ActivationSpec, vector: int) -> None:
        self.then, self.vector = then, vector
        self.tiles: Any = then.tiles(Tiling(vector))
        self.lanes, self.values = self.tiles.threads_per_token, self.tiles.bytes_read // then.dtype.itemsize
        is_normed = isinstance(then, FusedSpec) and (then.norm.of_qk or then.norm.of_v)
        self.summed_lanes = self.tiles.lanes if is_normed else 1
        self.fewest_lanes = ceil_div(self.summed_lanes, MAX_CLUSTER)

    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        """With whether a lane that exists has that value. It is arithmetic alone, to run on the host and the GPU."""
        then, vector = self.then, self.vector
        if isinstance(then, FusedSpec):
            return self._qkv_row(then, lane, value)
        if then.gating == "halves":
            return lane * vector + value % vector + value // vector * then.width, True
        return lane * self.values + value, True

    def _qkv_row(self, then: FusedSpec, lane: Index, value: Index) -> tuple[Index, Index]:
        tensor, ((head, _),), (first_cell, *_) = self.tiles.locate(lane)
        channel, exists = self._channel(first_cell, value)
        head_dim, after_q, after_k = then.rotation.head_dim, (tensor >= 1) * 1, (tensor == 2) * 1
        start = (after_q * then.q_heads + after_k * then.k_heads) * head_dim
        width = head_dim - after_k * (head_dim - then.v_head_dim)
        if then.v_head_dim < head_dim:
            exists = (channel < width) & exists
        return start + head * width + channel + value % self.vector, exists

    def _channel(self, first_cell: Index, value: Index) -> tuple[Index, Index]:
        """The first of the chunk that holds a lane's value, and whether that chunk exists."""
        tiles = self.tiles
        (channel, exists), *second = tiles.chunks(first_cell + value // tiles.cell_size * tiles.lanes)
        for other_channel, other_exists in second:
            is_other = value // self.vector % 2
            channel = channel + is_other * (other_channel - channel)
            if other_exists is not True:
                exists = (is_other == 0) & exists | (is_other == 1) & other_exists
        return channel, exists


class ProjectionTiles:
    """A block has the weight rows of `lanes` neighbouring threads of the epilogue, over all the columns and tokens.

    Its first warps multiply, in groups of rows by splits. Those from thread `first_finisher` run the epilogue.

    Attributes:
        resident_blocks: How many fit in an SM's registers, by an estimate that the compiler is then held to.
    """

    bytes_read = bytes_written = 0  # the schedule has no choice to make

    def __init__(self, spec: ProjectionSpec, tiling: ProjectionTiling) -> None:
        assert tiling.max_tokens is not None
        self.outputs = spec.outputs
        self.used_rows, group = tiling.lanes * self.outputs.values, tiling.repeat * MMA_ROWS
        self.rows = ceil_div(self.used_rows, group) * group
        self.multiplying_threads = self.rows // group * spec.splits * WARP
        self.first_finisher = 0 if tiling.in_turn else self.multiplying_threads
        finishers = ceil_div(tiling.lanes * tiling.max_tokens, WARP) * WARP
        self.threads = max(self.multiplying_threads, self.first_finisher + finishers)

        warps = 4 * (
            REGISTERS_PER_LANE // _registers(tiling.depth, tiling.repeat, tiling.max_tokens, self.outputs.values)
        )
        self.resident_blocks = max(1, warps * WARP // self.threads)
        self.blocks = ceil_div(self.outputs.lanes, tiling.lanes)
        self.threads_per_token = self.blocks * self.threads


def _registers(depth: int, repeat: int, tokens: int, values: int) -> int:
    """With these constants the assembler spills nothing. It allots registers in eights."""
    rows, eights = 2 * repeat, tokens // MMA_TOKENS
    addresses_and_loads, sums = (2 + 4 * depth) * (rows + eights), 2 * rows * eights
    multiplying, epilogue = addresses_and_loads + sums + 2 * rows + 8, 40 + 4 * max(values, EPILOGUE_VALUES)
    return ceil_div(max(multiplying, epilogue), 8) * 8
