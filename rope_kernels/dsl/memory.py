"""Vector loads and stores between global memory, by byte address, and fragments."""

from typing import Any

from cutlass import AddressSpace, Int8, Int16, Int32, Int64, Uint64, cute

from rope_kernels.dsl.fragments import Fragment
from rope_kernels.dsl.select import Condition, when
from rope_kernels.spec import Index

LINE_BYTES = 128


def offset(address: Index, *terms: tuple[Index, Index]) -> Index:
    """`address` plus each (index, stride in bytes) product, widened to 64 bits before multiplying."""
    for index, stride in terms:
        address = address + Uint64(index) * stride
    return address


def pointer(address: Index, element_type: Any, alignment: int) -> Any:
    return cute.make_ptr(element_type, Int64(address), AddressSpace.gmem, assumed_align=alignment)


def load(address: Index, target: Fragment, access: int, condition: Condition = True) -> None:
    """Fill `target` where `condition` holds, in accesses of up to `access` bytes."""
    when(condition, lambda: cute.autovec_copy(*_as_words(address, target, access)))


def load_streaming(address: Index, target: Fragment, access: int, condition: Condition = True) -> None:
    """`load` for data that is read once. A 16-byte access bypasses L1, and prefetches its neighbours to L2."""
    if access < 16 or cute.size(target) * target.element_type.width != 128:
        load(address, target, access, condition)
        return

    def stream() -> None:
        words = cute.recast_tensor(target, Int32)
        instruction = "ld.global.L1::no_allocate.L2::256B.v4.b32 { {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];"
        loaded = cute.arch.inline_ptx(instruction, write_only_types=[Int32] * 4, read_only_args=[address])
        for place, word in enumerate(loaded):
            words[place] = word

    when(condition, stream)


def store(address: Index, source: Fragment, access: int, condition: Condition = True) -> None:
    when(condition, lambda: cute.autovec_copy(*reversed(_as_words(address, source, access))))


def store_one(address: Index, value: Any, condition: Condition, access: int = 4) -> None:
    register = cute.make_rmem_tensor(1, type(value))
    register[0] = value
    store(address, register, access, condition)


def prefetch(address: Index, condition: Condition) -> None:
    """Start a line on its way to L2. Every write goes through L2, so this is safe before the PDL wait."""
    when(condition, lambda: cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address]))


def prefetch_bulk(address: Index, size: int, condition: Condition) -> None:
    """Prefetch `size` bytes to L2. The size and the address must be multiples of 16."""
    instruction = f"cp.async.bulk.prefetch.L2.global [{{$r0}}], {size};"
    when(condition, lambda: cute.arch.inline_ptx(instruction, read_only_args=[address]))


def _as_words(address: Index, registers: Fragment, access: int) -> tuple[Any, Fragment]:
    """Both sides of a copy, as the same integer words, which the compiler moves without repacking them."""
    size = cute.size(registers) * registers.element_type.width // 8
    alignment = min(access, size)
    word = {1: Int8, 2: Int16}.get(alignment, Int32)
    words = cute.recast_tensor(registers, word)
    if cute.size(registers) == 1:  # the DSL does not split a lone value into narrower words
        words = cute.make_tensor(words.iterator, size * 8 // word.width)
    return cute.make_tensor(pointer(address, word, alignment), words.layout), words
