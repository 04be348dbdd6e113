"""Positions and slots: int32 or int64 at run time, and checked against their bound in 64 bits."""

from cutlass import Int32, Int64, Uint64, cute

from rope_kernels.arguments import Indices
from rope_kernels.kernels.memory import Condition, offset, pointer
from rope_kernels.kernels.select import where
from rope_kernels.spec import Index


def read_index(indices: Indices, token: Index, axis: int = 0, *, from_l2: bool = False) -> Int64:
    """Read one index. `from_l2` bypasses L1, for an address that is read on both sides of the PDL wait."""
    address = offset(indices.address, (token, indices.token_stride), (axis, indices.axis_stride))
    order = {"sem": "relaxed", "scope": "gpu"} if from_l2 else {}
    # The last word is the high half of an int64, and the only word of an int32: two loads, and no branch.
    first, last = (
        cute.arch.load(pointer(word, Int32, 4), Int32, **order) for word in (address, address + indices.itemsize - 4)
    )
    high = where(indices.itemsize == 8, last, first >> 31)
    return (Int64(high) << 32) | (Int64(first) & 0xFFFFFFFF)


def within(index: Int64, bound: Index) -> Condition:
    """Whether 0 <= index < bound. A negative index is huge when unsigned."""
    return Uint64(index) < bound
