"""Writes K and V to a paged cache, in their own dtype or in FP8."""

from cutlass import Float32, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.arguments import FusedArguments
from rope_kernels.kernels.fragments import floats, fragment, quantize_into
from rope_kernels.kernels.heads import Cell
from rope_kernels.kernels.indices import read_index, within
from rope_kernels.kernels.memory import load, offset
from rope_kernels.kernels.select import Condition, both, pick, when
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import HeadTiles


class CacheWriter:
    """Construct it before the PDL wait, and call `read_slot` and `locate` after.

    `tensor` is 0 for Q, which has no cache, 1 for K and 2 for V.

    Attributes:
        addresses: Those that can be computed before the wait.
    """

    def __init__(self, dtype: DType, tiles: HeadTiles, arguments: FusedArguments, tensor: Index) -> None:
        self.tiles, self.arguments, self.tensor = tiles, arguments, tensor
        self.cache = pick(tensor, [arguments.k_cache, arguments.k_cache, arguments.v_cache])
        self.scale = fragment(DType.FP32, 1) if dtype is DType.FP8 else None
        self.addresses = [*arguments.slots, *self.cache]

    def read_slot(self, token: Index) -> None:
        arguments = self.arguments
        self.slot = read_index(arguments.slots, token)
        if self.scale is not None:
            load(pick(self.tensor, [arguments.k_scale, arguments.k_scale, arguments.v_scale]).address, self.scale, 4)

    def locate(self) -> None:
        """Apart from `read_slot`, so that the thread's other loads need not wait for the slot."""
        arguments, cache, slot = self.arguments, self.cache, self.slot
        self.writes = (self.tensor != 0) & within(slot, arguments.k_cache.slots)
        page_size = Uint32(arguments.k_cache.page_size)
        page = Uint32(slot) // page_size
        self.row = offset(cache.address, (page, cache.page_stride), (Uint32(slot) - page * page_size, cache.row_stride))

    def write(self, cell: Cell, head: Index, exists: Condition) -> None:
        def store() -> None:
            stored = cell
            if self.scale is not None:
                stored = Cell(self.tiles, cell.index, DType.FP8)
                quantize_into(stored.values, _divide(floats(cell.values), self.scale[0]))
            stored.store(offset(self.row, (head, self.cache.head_stride)))

        when(both(self.writes, exists), store)


def _divide(values: list[Float32], scale: Float32) -> list[Float32]:
    """The correctly rounded quotients from one reciprocal (Markstein's correction), where FP8 can tell them apart."""
    reciprocal, bound = cute.math.rcp(scale), scale * 512.0
    quotients = []
    for value in values:
        # Past the bound everything saturates, and an infinity would turn the correction into NaN.
        bounded = cute.arch.fmin(value, bound, abs=True, nan=True)
        estimate = bounded * reciprocal
        quotients.append(fma(-fma(estimate, scale, -bounded), reciprocal, estimate))
    return quotients
