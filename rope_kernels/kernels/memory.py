"""Vector loads and stores between global memory, by byte address, and register fragments."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Uint64, cute

from rope_kernels.kernels.select import Condition, when
from rope_kernels.spec import DType, Index

Fragment = Any  # a CuTe tensor in registers

ELEMENT_TYPES = {
    DType.BF16: cutlass.BFloat16,
    DType.FP16: cutlass.Float16,
    DType.FP32: cutlass.Float32,
    DType.FP8: cutlass.Float8E4M3FN,
}
EVICT = [0]


def fragment(dtype: DType, count: int) -> Fragment:
    return cute.make_rmem_tensor(count, ELEMENT_TYPES[dtype])


def floats(source: Fragment) -> list[Float32]:
    if source.element_type is cutlass.BFloat16 and cute.size(source) > 1:
        # One instruction a value. The DSL's own conversion takes two for the upper half of a word.
        words = cute.recast_tensor(source, cutlass.Int32)
        halves = (bits for index in range(cute.size(words)) for bits in (words[index] << 16, words[index] & -0x10000))
        return [bits.bitcast(Float32) for bits in halves]
    widened = source.load().to(Float32)
    return [widened[index] for index in range(cute.size(source))]


def round_into(target: Fragment, values: Sequence[Float32]) -> None:
    """Round to nearest even, as one vector so that the conversions pair up."""
    exact = fragment(DType.FP32, len(values))
    for index, value in enumerate(values):
        exact[index] = value
    target.store(exact.load().to(target.element_type))


def quantize_into(target: Fragment, values: Sequence[Float32]) -> None:
    """Round to FP8 E4M3, to nearest even, saturating at 448."""
    pairs = cute.recast_tensor(target, cutlass.Int16)
    for index in range(len(values) // 2):
        pairs[index] = cute.arch.inline_ptx(
            "cvt.rn.satfinite.e4m3x2.f32 {$w0}, {$r0}, {$r1};",
            write_only_types=[cutlass.Int16],
            read_only_args=[values[2 * index + 1], values[2 * index]],
        )


def offset(address: Index, *terms: tuple[Index, Index]) -> Index:
    """`address` plus each (index, stride in bytes) product, widened to 64 bits before multiplying."""
    for index, stride in terms:
        address = address + Uint64(index) * stride
    return address


def pointer(address: Index, element_type: Any, alignment: int) -> Any:
    return cute.make_ptr(element_type, cutlass.Int64(address), cutlass.AddressSpace.gmem, assumed_align=alignment)


def load(address: Index, target: Fragment, access: int, condition: Condition = True, data: bool = False) -> None:
    """Fill `target` where `condition` holds, in accesses of up to `access` bytes."""
    P = cute.nvgpu.CacheEvictionPriority
    policy = [P.EVICT_NORMAL, P.EVICT_FIRST, P.NO_ALLOCATE][EVICT[0] if data else 0]
    when(condition, lambda: cute.autovec_copy(*_as_words(address, target, access), l1c_evict_priority=policy))


def store(address: Index, source: Fragment, access: int, condition: Condition = True) -> None:
    when(condition, lambda: cute.autovec_copy(*reversed(_as_words(address, source, access))))


def prefetch(address: Index, condition: Condition = True) -> None:
    """Start a line on its way to L2. Every write goes through L2, so this is safe before the PDL wait."""
    when(condition, lambda: cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address]))


def _as_words(address: Index, registers: Fragment, access: int) -> tuple[Any, Fragment]:
    """Both sides of a copy, as the same integer words, which the compiler moves without repacking them."""
    alignment = min(access, cute.size(registers) * registers.element_type.width // 8)
    word = {1: cutlass.Int8, 2: cutlass.Int16}.get(alignment, cutlass.Int32)
    words = cute.recast_tensor(registers, word)
    return cute.make_tensor(pointer(address, word, max(alignment, word.width // 8)), words.layout), words
