"""What the norm's kernel computes, and how its threads share that."""

from dataclasses import dataclass
from math import gcd

from rope_kernels.spec import Index, Norm, Quantizer, Spec, Tiling
from rope_kernels.tiling import MAX_THREADS, WARP, ceil_div, whole_warps

# A row stays in the registers of one block.
MAX_WIDTH = 2**15
# A row of up to this many vectors has a thread for each. A longer one has a thread for every two, or more.
SHORT_ROW = 128


@dataclass(frozen=True)
class NormSpec(Spec):
    """See `NormForward`."""

    width: int
    norm: Norm
    has_residual: bool
    has_residual_out: bool
    quantizer: Quantizer | None

    kernel = "rope_kernels.ops.norm.kernel:NormKernel"

    @property
    def vector(self) -> int:
        """It does not shrink with the accesses, since it fixes the order of the sum, and a group must fit in a warp."""
        return gcd(8, self.width)

    def tiles(self, tiling: Tiling) -> "NormTiles":
        return NormTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        """One for any number of tokens, since a row's threads fix the order of its sum."""
        vectors = self.width // self.vector
        repeat = 1 if vectors <= SHORT_ROW else max(2, ceil_div(vectors, MAX_THREADS))
        threads = self.tiles(Tiling(self.vector, repeat)).threads_per_token
        return (Tiling(self.vector, repeat, threads=threads if threads > WARP else None),)

    def uses(self) -> dict[str, object]:
        return {
            "residual": self.has_residual,
            "residual_out": self.has_residual_out,
            "scales_out": self.quantizer and self.quantizer.has_scales,
            "scale": self.quantizer and self.quantizer.takes_scale,
        }

    def needs_fp8(self) -> bool:
        return bool(self.quantizer and self.quantizer.needs_fp8)


class NormTiles:
    """A row has a block to itself, or a power of two of one warp's lanes."""

    def __init__(self, spec: NormSpec, tiling: Tiling) -> None:
        self.vector, self.repeat, self.vectors = tiling.vector, tiling.repeat, spec.width // tiling.vector
        threads = ceil_div(self.vectors, tiling.repeat)
        self.threads_per_token = whole_warps(threads) if threads > WARP else 1 << (threads - 1).bit_length()
        self.bytes_read = tiling.repeat * tiling.vector * spec.dtype.itemsize * (1 + spec.has_residual)
        self.bytes_written = self.bytes_read

    def chunks(self, tile: Index) -> list[tuple[Index, Index]]:
        """The first column of each of a thread's vectors, and whether that vector exists."""
        threads = self.threads_per_token
        indices = [(tile + step * threads, (step + 1) * threads <= self.vectors) for step in range(self.repeat)]
        return [(index * self.vector, always or index < self.vectors) for index, always in indices]
