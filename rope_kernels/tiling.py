"""How one token's work is divided among threads. The kernels and the coverage tests run this same arithmetic."""

from collections.abc import Sequence
from math import gcd

from rope_kernels.spec import Index, Rotation, Spec, Tiling

WARP = 32
MAX_THREADS = 512
# In each of an SM's four schedulers.
REGISTERS_PER_LANE = 512


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def whole_warps(threads: int) -> int:
    return ceil_div(threads, WARP) * WARP


def locate(block: Index, thread: Index, threads: Index, threads_per_token: int) -> tuple[Index, Index]:
    """A thread's token, and its tile within that token."""
    index = block * threads + thread
    token = index // threads_per_token
    return token, index - token * threads_per_token


class FillTiles:
    """The threads that set `size` bytes to a constant. They load nothing, so each takes several vectors."""

    REPEAT = 4

    def __init__(self, size: int, widest: int = 16) -> None:
        self.size, self.vector = size, gcd(size, widest)
        self.threads = ceil_div(size // self.vector, self.REPEAT)

    def vectors(self, tile: Index) -> list[tuple[Index, Index]]:
        """The offset of each of a thread's vectors, and whether it exists."""
        places = [(tile + step * self.threads) * self.vector for step in range(self.REPEAT)]
        return [(place, (tile < self.threads) & (place < self.size)) for place in places]


class HeadTiles:
    """Tiles of Q, K and V.

    A head is cut into chunks of one vector. A cell is the one or two chunks that hold whole pairs, or as many
    NoPE chunks, which do not rotate. `lanes` neighbouring threads share a head's cells, in each of `repeat` heads.

    Args:
        heads: How many each tensor has.
        whole_head: Whether the NoPE channels are visited too.
        has_norm: Whether a head's threads add up its squares.
        lanes: The threads of a head, if they are fixed.
    """

    def __init__(
        self,
        spec: Spec,
        tiling: Tiling,
        rotation: Rotation,
        heads: Sequence[int],
        *,
        whole_head: bool,
        has_norm: bool = False,
        lanes: int | None = None,
    ) -> None:
        self.rotation, self.heads, self.access = rotation, heads, spec.access
        self.vector, self.repeat = tiling.vector, tiling.repeat
        self.chunks_per_cell = 1 if rotation.interleaved and self.vector > 1 else 2
        self.cell_size = self.chunks_per_cell * self.vector
        self.rotating_cells = rotation.rotary_dim // self.cell_size
        self.nope_chunks = (rotation.head_dim - rotation.rotary_dim) // self.vector if whole_head else 0
        self.nope_cells = ceil_div(self.nope_chunks, self.chunks_per_cell)
        self.cells = self.rotating_cells + self.nope_cells
        self.lanes = lanes or self.cells
        if has_norm:  # it sums by shuffles, so the lanes are a power of two within one warp
            self.lanes = min(WARP, 1 << (self.cells - 1).bit_length())
        self.cells_per_lane = ceil_div(self.cells, self.lanes)
        self.groups = [ceil_div(count, self.repeat) for count in heads]
        self.threads_per_token = sum(self.groups) * self.lanes
        self.bytes_read = self.bytes_written = self.repeat * self.cells_per_lane * self.cell_size * spec.dtype.itemsize

    def locate(self, tile: Index) -> tuple[Index, list[tuple[Index, Index]], list[Index]]:
        """A thread's tensor (Q, K or V), its heads there with whether each exists, and its cells."""
        group, lane = tile // self.lanes, tile % self.lanes
        tensor, first, count = 0, group, self.heads[0]
        for later in range(1, len(self.heads)):
            reached = (group >= sum(self.groups[:later])) * 1
            tensor = tensor + reached
            first = first - reached * self.groups[later - 1]
            count = count + reached * (self.heads[later] - self.heads[later - 1])
        heads = []
        for step in range(self.repeat):
            head = first * self.repeat + step
            always = all(step <= (total - 1) % self.repeat for total in self.heads)
            heads.append((head, always or head < count))
        return tensor, heads, [lane + step * self.lanes for step in range(self.cells_per_lane)]

    def rotates(self, cell: Index) -> Index:
        if not self.rotating_cells:
            return False
        return self.lanes * self.cells_per_lane == self.rotating_cells or cell < self.rotating_cells

    def chunks(self, cell: Index) -> list[tuple[Index, Index]]:
        """The first channel of each of a cell's chunks, and whether that chunk exists."""
        rotation, rotates = self.rotation, self.rotates(cell)
        step, gap = (self.cell_size, 1) if rotation.interleaved else (self.vector, rotation.pairs)
        chunks = []
        for part in range(self.chunks_per_cell):
            channel, exists = rotation.rotary_offset + cell * step + part * gap, rotates
            if self.nope_chunks:
                nope = cell - self.rotating_cells + part * self.nope_cells
                nope_channel = nope * self.vector + (nope * self.vector >= rotation.rotary_offset) * rotation.rotary_dim
                channel = nope_channel if rotates is False else nope_channel + rotates * (channel - nope_channel)
                cells = self.rotating_cells + min(self.nope_cells, self.nope_chunks - part * self.nope_cells)
                exists = cells == self.lanes * self.cells_per_lane or cell < cells
            chunks.append((channel, exists))
        return chunks
