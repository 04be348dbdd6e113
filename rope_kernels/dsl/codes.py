"""From FP32 values to FP8 and FP4 codes, and back. Each rounds to nearest even, saturates, and keeps a zero's sign."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from cutlass import Float32, Int16, Int32, Uint8, Uint16, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.fragments import Fragment, floats, fragment
from rope_kernels.spec import DType

SIGN, EXPONENT = 0x8000_0000, 0x7F80_0000
# Adding this rounds a small number to an integer, which lands in the low bits.
TO_INTEGER = 2.0**23


def fp8_pair(first: Float32, second: Float32, name: str = "e4m3") -> Int16:
    instruction = f"cvt.rn.satfinite.{name}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int16], read_only_args=[second, first])


def fp8_into(target: Fragment, values: Sequence[Float32], name: str = "e4m3") -> None:
    pairs = cute.recast_tensor(target, Int16)
    for index, pair in enumerate(_pairs(values)):
        pairs[index] = fp8_pair(*pair, name)


def e4m3_pair_values(pair: Int16) -> list[Float32]:
    return _halves(widen_e4m3_pair(pair, DType.FP16))


def widen_e4m3_pair(pair: Int16, dtype: DType) -> Int32:
    """Two codes as a word of two 16-bit values, exactly. BF16 goes through FP32, which keeps a NaN."""
    if dtype is DType.FP16:
        return cute.arch.inline_ptx(
            "cvt.rn.f16x2.e4m3x2 {$w0}, {$r0};", write_only_types=[Int32], read_only_args=[pair]
        )
    halves = [as_bits(value) for value in e4m3_pair_values(pair)]
    return cute.arch.inline_ptx(
        "prmt.b32 {$w0}, {$r0}, {$r1}, 0x7632;", write_only_types=[Int32], read_only_args=halves
    )


def e4m3_codes(values: Sequence[Float32]) -> Fragment:
    codes = cute.make_rmem_tensor(len(values), Uint8)
    if len(values) == 1:
        codes[0] = Uint8(fp8_pair(values[0], values[0]))
    else:
        fp8_into(codes, values)
    return codes


def e4m3_rounded(values: Sequence[Float32]) -> list[Float32]:
    return [value for pair in _pairs(values) for value in e4m3_pair_values(fp8_pair(*pair))]


def e2m1_codes(values: Sequence[Float32], in_hardware: bool) -> Fragment:
    """The packed FP4 codes of four values, or of a multiple of eight."""
    if in_hardware:
        parts, bits = [_through_e2m1("cvt.u32.u8", *pair) for pair in _pairs(values)], 8
    else:
        parts, bits = [_e2m1_code(value) for value in values], 4
    word = Uint16 if len(values) == 4 else Uint32
    codes, per_word = cute.make_rmem_tensor(len(values) // 2, Uint8), word.width // bits
    words = cute.recast_tensor(codes, word)
    for index in range(len(parts) // per_word):
        words[index] = word(reduce(or_, [parts[index * per_word + place] << bits * place for place in range(per_word)]))
    return codes


def e2m1_rounded(values: Sequence[Float32], in_hardware: bool) -> list[Float32]:
    if in_hardware:
        return [value for pair in _pairs(values) for value in _halves(_through_e2m1("cvt.rn.f16x2.e2m1x2", *pair))]
    return [_e2m1_value(value) for value in values]


def as_bits(value: Float32) -> Uint32:
    return value.bitcast(Uint32)


def _e2m1_code(value: Float32) -> Uint32:
    """The code, in software. E2M1's steps are 1/2, 1 and 2, and rounding by the right one gives the least code."""
    magnitude, least = cute.math.abs(value), Float32(TO_INTEGER + 7)
    for per_unit, first in ((2.0, 0), (1.0, 2), (0.5, 4)):
        least = cute.arch.fmin(least, fma(magnitude, Float32(per_unit), Float32(TO_INTEGER + first)))
    return as_bits(least) & 7 | as_bits(value) >> 28 & 8


def _e2m1_value(value: Float32) -> Float32:
    """The nearest E2M1 value, by adding and subtracting a power of two whose last bit is E2M1's step there."""
    magnitude = cute.arch.fmin(cute.math.abs(value), 6.0)
    binade = cute.arch.fmax((as_bits(magnitude) & EXPONENT).bitcast(Float32), 1.0)
    rounded = fma(binade, Float32(-TO_INTEGER / 2), fma(binade, Float32(TO_INTEGER / 2), magnitude))
    return (as_bits(rounded) | as_bits(value) & Uint32(SIGN)).bitcast(Float32)


def _through_e2m1(instruction: str, first: Float32, second: Float32) -> Uint32:
    """Convert a pair to E2M1, then widen that byte to a word by `instruction`: the DSL has no byte registers."""
    text = f"{{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, {{$r0}}, {{$r1}}; {instruction} {{$w0}}, pair; }}"
    return cute.arch.inline_ptx(text, write_only_types=[Uint32], read_only_args=[second, first])


def _halves(word: Int32) -> list[Float32]:
    halves = fragment(DType.FP16, 2)
    cute.recast_tensor(halves, Int32)[0] = Int32(word)
    return floats(halves)


def _pairs(values: Sequence[Float32]) -> list[tuple[Float32, Float32]]:
    return list(zip(values[::2], values[1::2], strict=True))
