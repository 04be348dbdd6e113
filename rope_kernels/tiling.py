"""How one token's work is divided among threads. The kernels and the coverage tests run this same arithmetic."""

from dataclasses import dataclass

from rope_kernels.spec import ActivationSpec, FusedSpec, Index, RopeSpec, Spec

WARP = 32


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class Tiling:
    """One thread's share of the work. It never changes a result's bits.

    Attributes:
        vector: Elements in one memory access.
        repeat: Heads that share one read of the angles, or vectors of an activation.
        capacity: The most threads for each SM that it serves, or None for the tiling of the largest launches.
        guess: Read the positions before the previous kernel ends, and confirm them after.
        late_release: Release the next kernel once the positions have been asked for, and not straight after the wait.
    """

    vector: int
    repeat: int = 1
    capacity: int | None = None
    guess: bool = False
    late_release: bool = False


class HeadTiles:
    """Tiles of Q, K and V.

    A head is cut into chunks of one vector. A cell is the one or two chunks that hold whole pairs, or as many
    chunks that do not rotate. `lanes` neighbouring threads share a head's cells, in each of `repeat` heads.
    """

    def __init__(self, spec: RopeSpec, tiling: Tiling) -> None:
        self.rotation = rotation = spec.rotation
        self.vector, self.repeat = tiling.vector, tiling.repeat
        self.chunks_per_cell = 1 if rotation.interleaved and self.vector > 1 else 2
        self.cell_size = self.chunks_per_cell * self.vector
        self.rotating_cells = rotation.rotary_dim // self.cell_size
        self.still_chunks = (rotation.head_dim - rotation.rotary_dim) // self.vector if spec.whole_head else 0
        self.still_cells = ceil_div(self.still_chunks, self.chunks_per_cell)
        self.lanes = self.cells = self.rotating_cells + self.still_cells
        self.heads = [spec.q_heads, spec.k_heads] if spec.k_heads else [spec.q_heads]
        if isinstance(spec, FusedSpec):
            if spec.norm.of_qk or spec.norm.of_v:
                # Shuffles sum a head's squares, so its lanes are a power of two within one warp.
                self.lanes = min(WARP, 1 << (self.cells - 1).bit_length())
            if spec.cache_dtype:
                self.heads.append(spec.k_heads)
        self.cells_per_lane = ceil_div(self.cells, self.lanes)
        self.groups = [ceil_div(heads, self.repeat) for heads in self.heads]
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
        return self.lanes * self.cells_per_lane == self.rotating_cells or cell < self.rotating_cells

    def chunks(self, cell: Index) -> list[tuple[Index, Index]]:
        """The first channel of each of a cell's chunks, and whether that chunk exists."""
        rotation, rotates = self.rotation, self.rotates(cell)
        step, gap = (self.cell_size, 1) if rotation.interleaved else (self.vector, rotation.pairs)
        chunks = []
        for part in range(self.chunks_per_cell):
            channel, exists = rotation.rotary_offset + cell * step + part * gap, rotates
            if self.still_chunks:
                still = cell - self.rotating_cells + part * self.still_cells
                outside = still * self.vector + (still * self.vector >= rotation.rotary_offset) * rotation.rotary_dim
                channel = outside + rotates * (channel - outside)
                cells = self.rotating_cells + min(self.still_cells, self.still_chunks - part * self.still_cells)
                exists = cells == self.lanes * self.cells_per_lane or cell < cells
            chunks.append((channel, exists))
        return chunks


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


def tiles(spec: Spec, tiling: Tiling) -> HeadTiles | RowTiles:
    return RowTiles(spec, tiling) if isinstance(spec, ActivationSpec) else HeadTiles(spec, tiling)
