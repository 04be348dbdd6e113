"""What the activation kernel computes, and how its threads share that."""

from dataclasses import dataclass
from math import gcd
from typing import Any, Literal

from rope_kernels.ops.activation.language import Formula, Gating
from rope_kernels.spec import Index, Spec, Tiling
from rope_kernels.tiling import ceil_div


@dataclass(frozen=True)
class ActivationSpec(Spec):
    """An elementwise activation of rows that have `width` outputs.

    Attributes:
        gating: Where the inputs are: as the formula has them in one row, or in two separate tensors.
    """

    formula: Formula
    gating: Gating | Literal["separate"]
    width: int
    round_activation: bool

    @property
    def widest_vector(self) -> int:
        return gcd(self.access // self.dtype.itemsize, self.width)

    def tiles(self, tiling: Tiling) -> "RowTiles":
        return RowTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        """Four elements a thread while more threads help, then the widest accesses, and at least 8 bytes of output."""
        vector = self.widest_vector
        large = Tiling(vector, repeat=max(1, 8 // (vector * self.dtype.itemsize)))
        return (large,) if large == Tiling(min(vector, 4)) else (Tiling(min(vector, 4), capacity=3500), large)

    def unused(self) -> set[str]:
        return set() if self.gating == "separate" else {"up"}

    def kernel(self) -> Any:
        from rope_kernels.ops.activation.kernel import ActivationKernel

        return ActivationKernel


class RowTiles:
    """Tiles of an activation's output row."""

    def __init__(self, spec: ActivationSpec, tiling: Tiling) -> None:
        self.vector, self.repeat = tiling.vector, tiling.repeat
        self.vectors = spec.width // tiling.vector
        self.threads_per_token = ceil_div(self.vectors, tiling.repeat)
        self.bytes_written = tiling.repeat * tiling.vector * spec.dtype.itemsize
        self.bytes_read = self.bytes_written * (1 if spec.gating == "plain" else 2)

    def chunks(self, tile: Index) -> list[tuple[Index, Index]]:
        """The first column of each of a thread's vectors, and whether that vector exists."""
        chunks = []
        for step in range(self.repeat):
            index = tile + step * self.threads_per_token
            always = (step + 1) * self.threads_per_token <= self.vectors
            chunks.append((index * self.vector, always or index < self.vectors))
        return chunks
