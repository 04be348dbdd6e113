"""What a projection computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.spec import Index, Spec, Tiling
from rope_kernels.tiling import WARP, ceil_div

MAX_TOKENS = 32
# One MMA takes this many weight rows and tokens. A warp loads the columns of two at once.
MMA_ROWS, MMA_TOKENS, STEP_COLUMNS = 16, 8, 32
# A warp takes this many neighbouring steps of a row, before the next split's.
RUN_STEPS = 2
MULTIPLYING_WARPS = 8
MAX_CLUSTER = 8


@dataclass(frozen=True, kw_only=True)
class ProjectionTiling(Tiling):
    """`vector` is the epilogue's, and `repeat` counts the MMAs' tiles of rows that a warp multiplies.

    Attributes:
        lanes: A block's threads of the epilogue, for each token.
        splits: The warps that share a row's columns. It fixes the order of the sum, so a spec's tilings agree on it.
        depth: The steps whose loads are on their way together.
    """

    lanes: int
    splits: int
    depth: int
    ahead: int = 0
    held: int = 8
    l1: bool = False
    resident_blocks: int = 0
    policy: str = ".L1::no_allocate.L2::256B"


@dataclass(frozen=True)
class ProjectionSpec(Spec):
    """See `ProjectionForward`. A plain one has an activation that changes nothing."""

    in_features: int
    then: FusedSpec | ActivationSpec
    has_bias: bool

    def tiles(self, tiling: Any) -> "ProjectionTiles":
        return ProjectionTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        return tuple(self.tiling(tokens, rows, depth) for tokens, rows, depth in ((8, 16, 4), (16, 16, 2), (32, 32, 2)))

    def tiling(
        self, tokens: int, rows: int, depth: int, splits: int = 4, cell: int = 8, repeat: int = 2, **more: Any
    ) -> Tiling:
        """With at least that many weight rows a block, or as many as let a cluster hold a normalized head."""
        then = self.then
        is_paired = not then.rotation.interleaved if isinstance(then, FusedSpec) else then.gating != "plain"
        outputs = Outputs(then, gcd(then.widest_vector, cell // (1 + is_paired)))
        lanes = max(1 << (ceil_div(rows, outputs.values) - 1).bit_length(), outputs.summed_lanes // MAX_CLUSTER)
        lanes = min(lanes, 8)
        repeat = min(repeat, ceil_div(lanes * outputs.values, MMA_ROWS))
        cluster = ceil_div(outputs.summed_lanes, lanes)
        if outputs.values > 16:
            splits = 2
        tiling = ProjectionTiling(
            outputs.vector, repeat, tokens=tokens, cluster=cluster, lanes=lanes, splits=splits, depth=depth, **more
        )
        return replace(tiling, threads=self.tiles(tiling).threads)

    def unused(self) -> set[str]:
        return self.then.unused() | (set() if self.has_bias else {"bias"})

    def needs_fp8(self) -> bool:
        return self.then.needs_fp8()

    def kernel(self) -> Any:
        from rope_kernels.ops.projection.kernel import ProjectionKernel

        return ProjectionKernel


class Outputs:
    """The threads that the stand-alone op has for a token, and which row of the weight gives each of their inputs.

    Attributes:
        values: The inputs of each.
        summed_lanes: How many neighbouring ones add up a head's squares.
    """

    def __init__(self, then: FusedSpec | ActivationSpec, vector: int) -> None:
        self.then, self.vector = then, vector
        self.tiles: Any = then.tiles(Tiling(vector))
        self.lanes, self.values = self.tiles.threads_per_token, self.tiles.bytes_read // then.dtype.itemsize
        is_normed = isinstance(then, FusedSpec) and (then.norm.of_qk or then.norm.of_v)
        self.summed_lanes = self.tiles.lanes if is_normed else 1

    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        """With whether a lane that exists has that value."""
        then, tiles, vector = self.then, self.tiles, self.vector
        if isinstance(then, ActivationSpec):
            if then.gating == "halves":
                return lane * vector + value % vector + value // vector * then.width, True
            return lane * self.values + value, True
        tensor, ((head, _),), (first, *_) = tiles.locate(lane)
        (channel, exists), *others = tiles.chunks(first + value // tiles.cell_size * tiles.lanes)
        for other_channel, other_exists in others:
            is_other = value // vector % 2
            channel = channel + is_other * (other_channel - channel)
            if other_exists is not True:
                exists = (is_other == 0) & exists | (is_other == 1) & other_exists
        head_dim, is_k, is_v = then.rotation.head_dim, (tensor >= 1) * 1, (tensor == 2) * 1
        width = head_dim - is_v * (head_dim - then.v_head_dim)
        if then.v_head_dim < head_dim:
            exists = (channel < width) & exists
        return (is_k * then.q_heads + is_v * then.k_heads) * head_dim + head * width + channel + value % vector, exists


class ProjectionTiles:
    """A block has the weight rows of `lanes` neighbouring threads of the epilogue, over all the columns and tokens.

    Its first warps multiply, in `row_groups` by `splits`. The others run the epilogue.
    """

    bytes_read = bytes_written = 0  # the schedule has no choice to make

    def __init__(self, spec: ProjectionSpec, tiling: ProjectionTiling) -> None:
        assert tiling.tokens is not None
        self.outputs = Outputs(spec.then, tiling.vector)
        self.used_rows, group = tiling.lanes * self.outputs.values, tiling.repeat * MMA_ROWS
        self.row_groups = ceil_div(self.used_rows, group)
        self.rows = self.row_groups * group
        self.multiplying_threads = self.row_groups * tiling.splits * WARP
        self.threads = self.multiplying_threads + ceil_div(tiling.lanes * tiling.tokens, WARP) * WARP
        halves, eighths = 2 * tiling.repeat, tiling.tokens // MMA_TOKENS
        registers = max(
            64,
            (4 * tiling.depth + 2) * halves
            + (4 * min(tiling.depth, tiling.held) + 2) * eighths
            + 2 * halves * eighths
            + 14,
        )
        self.resident_blocks = tiling.resident_blocks or max(
            1, 4 * (2**9 // (ceil_div(registers, 8) * 8)) // (self.threads // WARP)
        )
        self.threads_per_token = ceil_div(self.outputs.lanes, tiling.lanes) * self.threads
