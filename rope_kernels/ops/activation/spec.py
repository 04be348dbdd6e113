"""What the activation kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

from rope_kernels.ops.activation.language import Formula, Gating
from rope_kernels.spec import Index, Quantizer, Spec, Tiling
from rope_kernels.tiling import MAX_THREADS, WARP, ceil_div, whole_warps

# The most vectors of a row that a thread keeps in registers while the row's scale is found. A longer row keeps half
# as many, since its further passes need registers too.
MAX_VECTORS_HELD = 8


@dataclass(frozen=True)
class ActivationSpec(Spec):
    """An elementwise activation of rows that have `width` outputs.

    Attributes:
        gating: Where the inputs are: as the formula has them in one row, or in two separate tensors.
        masked: The rows are those of experts, each with a count of the live ones.
    """

    formula: Formula
    gating: Gating | Literal["separate"]
    width: int
    round_activation: bool
    quantizer: Quantizer | None = None
    masked: bool = False

    @property
    def widest_vector(self) -> int:
        return gcd(self.access // self.dtype.itemsize, self.width)

    @property
    def is_per_token(self) -> bool:
        return bool(self.quantizer and self.quantizer.is_per_token)

    def tiles(self, tiling: Tiling) -> "RowTiles":
        return RowTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        if self.quantizer is None:
            tilings = self._plain()
        else:
            tilings = self._per_token() if self.is_per_token else self._quantized(self.quantizer)
        if self.masked:  # the host does not know how many rows are live, so one tiling serves for all
            return (self._masked(tilings[-1]),)
        return tilings

    def uses(self) -> dict[str, object]:
        return {
            "up": self.gating == "separate",
            "scales_out": self.quantizer and self.quantizer.has_scales,
            "scale": self.quantizer and self.quantizer.takes_scale,
            "counts": self.masked,
        }

    def needs_fp8(self) -> bool:
        return bool(self.quantizer and self.quantizer.needs_fp8)

    @property
    def kernel(self) -> str:
        if self.quantizer:
            name = "PerTokenKernel" if self.is_per_token else "PerGroupKernel"
            return f"rope_kernels.ops.activation.quantizing:{name}"
        return "rope_kernels.ops.activation.kernel:ActivationKernel"

    def _plain(self) -> tuple[Tiling, ...]:
        """Four elements a thread while more threads help, then the widest accesses, and at least 8 bytes of output."""
        vector = self.widest_vector
        large = Tiling(vector, repeat=max(1, 8 // (vector * self.dtype.itemsize)))
        return (large,) if large == Tiling(min(vector, 4)) else (Tiling(min(vector, 4), max_threads_per_sm=3500), large)

    def _quantized(self, quantizer: Quantizer) -> tuple[Tiling, ...]:
        """As `_plain`, but a vector does not shrink with the accesses, since a group must fit in a warp."""
        vector = gcd(8, self.width)
        large = Tiling(vector, repeat=max(1, 4 // vector))
        if vector == 4:
            return (large,)
        # With packed scales, and with FP4's longer arithmetic, more threads stop helping sooner.
        limit = 500 if quantizer.is_fp4 or quantizer.layout == "packed" else 3500
        small = Tiling(min(vector, 4), max_threads_per_sm=limit)
        if quantizer.is_fp4:
            return small, replace(large, max_threads_per_sm=8192), replace(large, repeat=2)
        return small, large

    def _masked(self, dense: Tiling) -> Tiling:
        """The persistent tiling. Its threads take more bytes each, since no new block hides their latency."""
        if self.quantizer and not self.is_per_token and self.width % 16 == 0 and self.dtype.itemsize == 2:
            return Tiling(16, threads=MAX_THREADS, persistent_threads_per_sm=1024)
        return replace(dense, threads=dense.threads or 256, persistent_threads_per_sm=1024)

    def _per_token(self) -> tuple[Tiling, ...]:
        """A block for each row. But many short rows are faster in a warp each, which needs no barrier."""
        vector = gcd(16 // self.dtype.itemsize, self.width)
        vectors = self.width // vector
        if vectors <= 2 * WARP:
            small, large = Tiling(min(vector, 4), max_threads_per_sm=500), Tiling(vector, ceil_div(vectors, WARP))
            return self._sized_to_row(small), self._sized_to_row(large)
        repeat = ceil_div(vectors, MAX_THREADS)
        return (self._sized_to_row(Tiling(vector, repeat if repeat <= MAX_VECTORS_HELD else MAX_VECTORS_HELD // 2)),)

    def _sized_to_row(self, tiling: Tiling) -> Tiling:
        threads = self.tiles(tiling).threads_per_token
        return replace(tiling, threads=threads if threads > WARP else None)


class RowTiles:
    """Tiles of an activation's output row.

    Attributes:
        lanes: The neighbouring threads that hold a group of a quantizer.
        team_size: The threads that must reach a row together: a warp, or a block that finds the row's scale.
        passes: How many times a thread takes `repeat` vectors.
    """

    def __init__(self, spec: ActivationSpec, tiling: Tiling) -> None:
        self.vector, self.repeat, quantizer = tiling.vector, tiling.repeat, spec.quantizer
        self.vectors = spec.width // tiling.vector
        self.lanes = quantizer.group // tiling.vector if quantizer and quantizer.group else 1
        threads, self.team_size = ceil_div(self.vectors, tiling.repeat * self.lanes) * self.lanes, WARP
        if spec.is_per_token and threads > WARP:
            threads = self.team_size = min(MAX_THREADS, whole_warps(threads))
        elif spec.is_per_token:
            threads = 1 << (threads - 1).bit_length()
        self.threads_per_token, self.passes = threads, ceil_div(self.vectors, threads * tiling.repeat)
        values = tiling.repeat * tiling.vector
        self.bytes_written = quantizer.code_bytes(values) if quantizer else values * spec.dtype.itemsize
        self.bytes_read = values * spec.dtype.itemsize * (1 if spec.gating == "plain" else 2)

    def chunks(self, tile: Index, part: Index = 0) -> list[tuple[Index, Index]]:
        """The first column of each of a thread's vectors in one pass, and whether that vector exists."""
        chunks, latest = [], part if isinstance(part, int) else self.passes - 1
        for step in range(self.repeat):
            index = tile + (part * self.repeat + step) * self.threads_per_token
            always = (latest * self.repeat + step + 1) * self.threads_per_token <= self.vectors
            chunks.append((index * self.vector, always or index < self.vectors))
        return chunks
