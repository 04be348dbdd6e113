"""Positions and slots: int32 or int64 at run time, and checked against their bound in 64 bits."""

from cutlass import Int32, Int64, Uint32, Uint64, cute

from rope_kernels.arguments import CountedIndicesArg, IndicesArg, PagesArg, RowPagesArg
from rope_kernels.dsl.memory import load, offset, pointer
from rope_kernels.dsl.select import Condition, all_of, where
from rope_kernels.spec import Index


def index_address(indices: IndicesArg, token: Index, axis: int = 0) -> Index:
    return offset(indices.address, (token, indices.token_stride), (axis, indices.axis_stride))


def read_index(indices: IndicesArg, token: Index, axis: int = 0) -> Int64:
    address = index_address(indices, token, axis)
    # The last word is the high half of an int64, and the only word of an int32: two loads, and no branch.
    first, last = (cute.arch.load(pointer(word, Int32, 4), Int32) for word in (address, address + indices.itemsize - 4))
    return join_words(first, last, indices.itemsize)


def read_slot(slots: IndicesArg | CountedIndicesArg, token: Index) -> Int64:
    """A token's slot, or -1 if there are fewer slots than tokens and it has none."""
    if isinstance(slots, IndicesArg):
        return read_index(slots, token)
    return join_words(*load_index_words(slots, token), slots.itemsize)


def locate_slot(
    slot: Int64, cache: PagesArg | RowPagesArg, padding_slot: int | None
) -> tuple[Condition, Uint32, Uint32]:
    """Whether a slot lies in the cache and is not the padding slot, its page, and its row in that page."""
    # A division would be on the critical path. The product is the page, or the one before it.
    page = Uint32(Uint64(Uint32(slot)) * Uint64(Uint32(cache.page_size_reciprocal)) >> 32)
    page_size = Uint32(cache.page_size)
    row = Uint32(slot) - page * page_size
    is_next = row >= page_size
    is_written = all_of(in_bounds(slot, cache.slots), padding_slot is None or slot != Int64(padding_slot))
    return is_written, where(is_next, page + 1, page), where(is_next, row - page_size, row)


def load_index_words(indices: CountedIndicesArg, token: Index) -> tuple[Int32, Int32]:
    """The first and last word of an index, or -1 past the end. Nothing waits for the loads until `join_words`."""
    address, words = offset(indices.address, (token, indices.token_stride)), cute.make_rmem_tensor(2, Int32)
    words.fill(-1)
    for place, word in enumerate((address, address + indices.itemsize - 4)):
        load(word, cute.local_tile(words, (1,), (place,)), 4, Uint64(token) < indices.length)
    return words[0], words[1]


def guess_index(indices: IndicesArg, token: Index) -> Int64:
    """The low word of an index that may be stale. The read bypasses L1, so that it leaves no stale line there."""
    word = pointer(index_address(indices, token), Int32, 4)
    return Int64(Uint32(cute.arch.load(word, Int32, sem="relaxed", scope="gpu")))


def in_bounds(index: Int64, bound: Index) -> Condition:
    """Whether 0 <= index < bound. A negative index is huge when unsigned."""
    return Uint64(index) < bound


def join_words(first: Int32, last: Int32, itemsize: Index) -> Int64:
    high = where(Int32(itemsize) == 8, last, first >> 31)
    return (Int64(high) << 32) | Int64(Uint32(first))
