"""One thread's cells of one head, held in registers."""

from cutlass import cute

from rope_kernels.arguments import Heads
from rope_kernels.kernels.memory import Condition, Fragment, fragment, load, offset, prefetch, store
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import HeadTiles


def head_address(heads: Heads, token: Index, head: Index) -> Index:
    return offset(heads.address, (token, heads.token_stride), (head, heads.head_stride))


class Cell:
    """The registers of one cell, and where its chunks lie in a head."""

    def __init__(self, tiles: HeadTiles, index: Index, dtype: DType, exists: Condition = True) -> None:
        self.values = fragment(dtype, tiles.cell_size)
        self.itemsize = dtype.itemsize
        self.access = tiles.vector * dtype.itemsize
        self.chunks: list[tuple[Fragment, Index, Condition]] = [
            (cute.local_tile(self.values, (tiles.vector,), (part,)), channel, exists & chunk_exists)
            for part, (channel, chunk_exists) in enumerate(tiles.chunks(index))
        ]

    def prefetch(self, head: Index) -> None:
        for _, channel, exists in self.chunks:
            prefetch(offset(head, (channel, self.itemsize)), exists)

    def load(self, head: Index, condition: Condition = True, data: bool = True) -> None:
        """Read from the head at byte address `head`. What is not read is zero."""
        self.values.fill(0.0)
        for registers, channel, exists in self.chunks:
            load(offset(head, (channel, self.itemsize)), registers, self.access, exists & condition, data)

    def store(self, head: Index, condition: Condition = True) -> None:
        for registers, channel, exists in self.chunks:
            store(offset(head, (channel, self.itemsize)), registers, self.access, exists & condition)
