"""Sets a run of memory to one byte."""

from cutlass import Uint8, cute

from rope_kernels.dsl.memory import offset, store
from rope_kernels.dsl.select import Condition
from rope_kernels.spec import Index


def fill(start: Index, vectors: list[tuple[Index, Condition]], size: int, byte: int, access: int) -> None:
    """Store `size` bytes at each offset from `start` that exists."""
    pattern = cute.make_rmem_tensor(size, Uint8)
    pattern.fill(byte)
    for place, exists in vectors:
        store(offset(start, (place, 1)), pattern, access, exists)
