"""What the RoPE kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from rope_kernels.spec import Angles, Rotation, Spec, Tiling
from rope_kernels.tiling import HeadTiles

# Up to here a rotation waits on latency, and a guess of the positions saves it a trip. Measured on an H100.
GUESSING_THREADS_PER_SM = 800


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

    @property
    def whole_head(self) -> bool:
        """Whether there are channels that do not rotate, and must be copied."""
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
        plain = Tiling(self.widest_vector, late_release=bool(self.angles.axes))
        if not self.angles.axes:
            return (plain,)
        single = self.tiles(plain)
        # A guess repays its own load only with two chunks a thread, and it doubles the code of the angles' loads.
        if single.chunks_per_cell == 2 and len(self.angles.runs(single.cell_size // 2)) <= 2:
            return replace(plain, capacity=GUESSING_THREADS_PER_SM, guess=True), plain
        # In a narrow head, two heads a thread share one read of the angles.
        if single.chunks_per_cell == 1 and single.lanes <= 8 and self.q_heads > 1:
            return replace(plain, capacity=2048), replace(plain, repeat=2)
        return (plain,)

    def unused(self) -> set[str]:
        needed = {
            "q_out": not self.in_place,
            "k": self.k_heads,
            "k_out": self.k_heads and not self.in_place,
            "positions": self.angles.axes,
            "sin": self.angles.storage in ("split", "channels"),
        }
        return {name for name, is_needed in needed.items() if not is_needed}

    def kernel(self) -> Any:
        from rope_kernels.ops.rope.kernel import RopeKernel

        return RopeKernel
