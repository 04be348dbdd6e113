"""Vectors in registers, and their conversions to and from FP32 values."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, cute

from rope_kernels.spec import DType

Fragment = Any  # a CuTe tensor in registers

ELEMENT_TYPES = {
    DType.BF16: cutlass.BFloat16,
    DType.FP16: cutlass.Float16,
    DType.FP32: cutlass.Float32,
    DType.FP8: cutlass.Float8E4M3FN,
    DType.FP8_E5M2: cutlass.Float8E5M2,
}


def fragment(dtype: DType, count: int) -> Fragment:
    return cute.make_rmem_tensor(count, ELEMENT_TYPES[dtype])


def zeros(dtype: DType, count: int) -> Fragment:
    values = fragment(dtype, count)
    values.fill(0.0)
    return values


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
