"""One thread's cells of its heads, held in registers."""

from cutlass import Float32, cute

from rope_kernels.arguments import HeadsArg
from rope_kernels.dsl.fragments import Fragment, floats, fragment, round_into
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import LINE_BYTES, load, offset, prefetch, store
from rope_kernels.dsl.quantizers import quantize_into
from rope_kernels.dsl.rotation import CosSin, rotate
from rope_kernels.dsl.select import Condition, all_of
from rope_kernels.spec import DType, Index, Rotation
from rope_kernels.tiling import HeadTiles

Heads = list[tuple[Index, Condition]]  # each with whether it exists


def head_address(heads: HeadsArg, token: Index, head: Index) -> Index:
    return offset(heads.address, (token, heads.token_stride), (head, heads.head_stride))


class Cell:
    """The registers of one cell, and where its chunks lie. Each method takes the byte address of a head.

    Args:
        width: The channels of this head, if it may be narrower than the others.
    """

    def __init__(
        self, tiles: HeadTiles, index: Index, dtype: DType, exists: Condition = True, width: Index | None = None
    ) -> None:
        self.tiles, self.index, self.width = tiles, index, width
        self.values = fragment(dtype, tiles.cell_size)
        self.itemsize = dtype.itemsize
        self.access = min(tiles.vector * dtype.itemsize, max(tiles.access, dtype.itemsize))
        self.chunks: list[tuple[Fragment, Index, Condition]] = []
        for part, (channel, chunk_exists) in enumerate(tiles.chunks(index)):
            registers = cute.local_tile(self.values, (tiles.vector,), (part,))
            self.chunks.append((registers, channel, all_of(exists, chunk_exists, width is None or channel < width)))

    def prefetch(self, head: Index, condition: Condition) -> None:
        """Prefetch each chunk to L2, or the first alone if the head fits in one cache line."""
        is_one_line = self.tiles.cells * self.tiles.cell_size * self.itemsize <= LINE_BYTES
        for _, channel, exists in self.chunks[: 1 if is_one_line else None]:
            prefetch(offset(head, (channel, self.itemsize)), all_of(exists, condition))

    def load(self, head: Index) -> None:
        """Load the chunks. One that does not exist reads as zeros, which add nothing to a norm."""
        self.values.fill(0.0)
        for registers, channel, exists in self.chunks:
            load(offset(head, (channel, self.itemsize)), registers, self.access, exists)

    def store(self, head: Index, condition: Condition = True) -> None:
        for registers, channel, exists in self.chunks:
            store(offset(head, (channel, self.itemsize)), registers, self.access, all_of(exists, condition))


class HeadInputs:
    """A thread's cells, from memory. A projection has `GemmResults` in their place.

    Attributes:
        addresses: The ones that can be computed before the PDL wait.
    """

    def __init__(self, source: HeadsArg, thread: Thread, heads: Heads, cells: list[list[Cell]]) -> None:
        self.source = source
        self.addresses = [head_address(source, thread.token, head) for head, _ in heads]
        self.reads = [(cell, at) for of_head, at in zip(cells, self.addresses, strict=True) for cell in of_head]
        for cell, address in self.reads:
            cell.prefetch(address, thread.prefetches)

    def start_loads(self) -> None:
        for cell, address in self.reads:
            cell.load(address)

    def finish_loads(self, targets: list[Fragment]) -> None:
        """Nothing is left to do, since the loads write straight to `targets`."""

    def is_out_of_place(self, address: Index) -> Condition:
        """Whether an output at `address` is another tensor than the input."""
        return self.source.address != address


def rotate_cell(rotation: Rotation, cell: Cell, values: list[Float32], angles: list[CosSin]) -> None:
    """Round the rotation of `values` into the cell."""
    round_into(cell.values, rotate(rotation, values, angles))


def to_storage_type(cell: Cell, dtype: DType, scale: Float32) -> Cell:
    """The cell as a tensor of `dtype` holds it: unchanged, or divided by `scale` and rounded to FP8."""
    if dtype.itemsize > 1:
        return cell
    codes = Cell(cell.tiles, cell.index, dtype, width=cell.width)
    quantize_into(codes.values, floats(cell.values), scale)
    return codes
