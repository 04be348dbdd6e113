"""What the RoPE kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd

from rope_kernels.spec import Angles, Rotation, Spec, Tiling
from rope_kernels.tiling import HeadTiles


@dataclass(frozen=True)
class RopeSpec(Spec):
    """A rotation of Q and K.

    Attributes:
        in_place: Whether each output is known to be its input, which saves the arithmetic of its addresses.
    """

    q_heads: int
    k_heads: int
    rotation: Rotation
    angles: Angles
    in_place: bool

    kernel = "rope_kernels.ops.rope.kernel:RopeKernel"

    @property
    def whole_head(self) -> bool:
        """Whether there are NoPE channels, which do not rotate, to copy."""
        return not self.in_place and self.rotation.rotary_dim < self.rotation.head_dim

    @property
    def heads(self) -> list[int]:
        return [self.q_heads, self.k_heads] if self.k_heads else [self.q_heads]

    @property
    def widest_vector(self) -> int:
        return gcd(self.access // self.dtype.itemsize, self.rotation.contiguous_run)

    @property
    def angle_vector(self) -> int:
        """How many neighbouring angles a thread reads at once."""
        return len(self.angles.runs(self.tiles(Tiling(self.widest_vector)).cell_size // 2)[0])

    def tiles(self, tiling: Tiling) -> HeadTiles:
        return HeadTiles(self, tiling, self.rotation, self.heads, whole_head=self.whole_head)

    def tilings(self) -> tuple[Tiling, ...]:
        plain = Tiling(self.widest_vector, late_trigger=bool(self.angles.axes))
        if not self.angles.axes:
            return (plain,)
        single = self.tiles(plain)
        # A small launch waits on latency. Short vectors give it more threads, each with less code to fetch.
        if single.chunks_per_cell == 2 and plain.vector * self.dtype.itemsize >= 16:
            short = replace(plain, vector=8 // self.dtype.itemsize)
            if len(self.angles.runs(single.cell_size // 2)) > 2:  # scattered angles are worth sharing
                return replace(short, max_threads_per_sm=400), replace(plain, repeat=min(4, self.q_heads))
            return replace(short, max_threads_per_sm=2600), plain
        # Two heads a thread share one read of the angles, if they are narrow or fill a warp evenly.
        if single.chunks_per_cell == 1 and (single.lanes <= 8 or single.lanes == 16) and self.q_heads > 1:
            return replace(plain, max_threads_per_sm=2048), replace(plain, repeat=2)
        return (plain,)

    def uses(self) -> dict[str, object]:
        return {
            "q_out": not self.in_place,
            "k": self.k_heads,
            "k_out": self.k_heads and not self.in_place,
            "positions": self.angles.axes,
            "sin": self.angles.storage in ("split", "channels"),
        }
