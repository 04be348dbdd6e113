"""What the tail kernels compute, and how their threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import Index, Quantizer, Tiling
from rope_kernels.tiling import ceil_div


@dataclass(frozen=True)
class TailSpec(RopeSpec):
    def uses(self) -> dict[str, object]:
        return super().uses() | {"scales_out": False, "scale": False}


@dataclass(frozen=True)
class QuantizedTailSpec(RopeSpec):
    """A rotation of each head's tail, and then the quantizer over the whole head.

    Attributes:
        round_trip: The output is dequantized again.
        heads_per_run: Those that lie side by side in the output, as one of its heads.
    """

    quantizer: Quantizer
    round_trip: bool
    heads_per_run: int

    kernel = "rope_kernels.ops.tail.kernel:QuantizedTailKernel"

    @property
    def widest_vector(self) -> int:
        return gcd(8, self.rotation.head_dim)

    def tiles(self, tiling: Tiling) -> Any:
        return TailTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        """Short vectors, then the widest, then two heads for one read of the angles."""
        by_position, vector = bool(self.angles.axes), self.widest_vector
        wide = Tiling(vector, late_trigger=by_position)
        small = replace(wide, vector=min(vector, 4), max_threads_per_sm=200)
        middle, large = replace(wide, max_threads_per_sm=2048), replace(wide, repeat=2)
        return (small, wide) if self.q_heads == 1 else (small, middle, large)

    def uses(self) -> dict[str, object]:
        has_scales = self.quantizer.has_scales and not self.round_trip
        return super().uses() | {"scales_out": has_scales, "scale": self.quantizer.takes_scale}

    def needs_fp8(self) -> bool:
        return self.quantizer.needs_fp8


class TailTiles:
    """A thread has one vector in each of `repeat` heads, in the order of the channels, so a group is in one warp.

    A vector is cut into cells that are all RoPE or all NoPE. Cells are numbered from the tail's first.
    """

    def __init__(self, spec: QuantizedTailSpec, tiling: Tiling) -> None:
        self.rotation, self.access, self.heads = spec.rotation, spec.access, spec.q_heads
        self.vector, self.repeat = tiling.vector, tiling.repeat
        self.lanes = (spec.quantizer.group or self.vector) // self.vector
        self.per_head = spec.rotation.head_dim // self.vector
        self.cell_size = gcd(self.vector, spec.rotation.rotary_dim)
        self.rotating_cells = spec.rotation.rotary_dim // self.cell_size
        self.threads_per_token = ceil_div(self.heads, self.repeat) * self.per_head
        values = self.repeat * self.vector
        self.bytes_read = values * spec.dtype.itemsize
        self.bytes_written = self.bytes_read if spec.round_trip else spec.quantizer.code_bytes(values)

    def locate(self, tile: Index) -> tuple[list[tuple[Index, Index]], Index, list[Index]]:
        """A thread's heads with whether each exists, its first channel, and its cells."""
        first, channel = tile // self.per_head * self.repeat, tile % self.per_head * self.vector
        heads = [
            (first + step, step <= (self.heads - 1) % self.repeat or first + step < self.heads)
            for step in range(self.repeat)
        ]
        cell = channel // self.cell_size - self.rotation.rotary_offset // self.cell_size
        return heads, channel, [cell + step for step in range(self.vector // self.cell_size)]

    def rotates(self, cell: Index) -> Index:
        """Whether a cell is in the tail. One before it is negative on the host, and huge on the GPU."""
        return (cell >= 0) & (cell < self.rotating_cells)
