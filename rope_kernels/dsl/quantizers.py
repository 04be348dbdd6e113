"""Scales a thread's values, and rounds them to codes. Every step has the bits of correctly rounded FP32 arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float8E4M3FN, Float32, Uint8, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.arguments import DenseArg
from rope_kernels.dsl import codes
from rope_kernels.dsl.codes import EXPONENT, as_bits
from rope_kernels.dsl.fragments import Fragment
from rope_kernels.dsl.memory import pointer
from rope_kernels.dsl.select import where
from rope_kernels.spec import E4M3_NAN, FP32_MANTISSA_BITS, LEAST_SCALE, Quantizer


class GroupScale(NamedTuple):
    """A group's scale: as an FP32 value, and as it is stored."""

    value: Float32
    stored: Any


class Encoder:
    """One format's arithmetic. Construct it after the PDL wait, since it loads the caller's `scale`."""

    def __init__(self, quantizer: Quantizer, scale: DenseArg | None, has_fp4: bool) -> None:
        self.quantizer, self.has_fp4 = quantizer, has_fp4
        self.scale = read_scale(scale)

    def group_scale(self, amax: Uint32) -> GroupScale:
        """The scale of a group, from the bits of its amax."""
        quantizer = self.quantizer
        if quantizer.kind == "static":
            return GroupScale(self.scale, None)
        if quantizer.kind == "nvfp4":
            (wanted,) = _divide([amax.bitcast(Float32)], self.scale * quantizer.limit, 2.0**9)
            wanted = where(amax < EXPONENT, cute.arch.fmax(wanted, 2.0**-9), Float32(math.nan))
            pair = codes.fp8_pair(wanted, wanted)
            return GroupScale(codes.e4m3_pair_values(pair)[0] * self.scale, Uint8(pair & E4M3_NAN))
        floored = cute.arch.fmax(amax.bitcast(Float32), quantizer.floor, nan=True)
        if quantizer.power_of_two:
            # The quotient passes a power of two just where the mantissa passes the limit's.
            fraction, exponent = math.frexp(quantizer.limit)
            carry = int((2 - 2 * fraction) * 2**FP32_MANTISSA_BITS) - 1
            bits = ((as_bits(floored) + carry) & EXPONENT) - ((exponent - 1) << FP32_MANTISSA_BITS)
        else:
            bits = as_bits(_refined_quotient(floored, Float32(quantizer.limit), Float32(1 / quantizer.limit)))
        bits = where(amax < EXPONENT, Uint32(bits), Uint32(EXPONENT))
        size = bits.bitcast(Float32)
        return GroupScale(size, Uint8(bits >> FP32_MANTISSA_BITS) if quantizer.has_byte_scales else size)

    def codes(self, values: Sequence[Float32], scale: GroupScale) -> Fragment:
        quotients = self._quotients(values, scale)
        return codes.e2m1_codes(quotients, self.has_fp4) if self.quantizer.is_fp4 else codes.e4m3_codes(quotients)

    def round_trip(self, values: Sequence[Float32], scale: GroupScale) -> list[Float32]:
        quotients, is_fp4 = self._quotients(values, scale), self.quantizer.is_fp4
        rounded = codes.e2m1_rounded(quotients, self.has_fp4) if is_fp4 else codes.e4m3_rounded(quotients)
        size = fma(scale.value, Float32(0.0), scale.value)  # an infinite scale makes its whole group NaN
        return [value * size for value in rounded]

    def _quotients(self, values: Sequence[Float32], scale: GroupScale) -> list[Float32]:
        if self.quantizer.takes_scale:
            return _divide(values, scale.value, 2.0**9)
        if self.quantizer.power_of_two:
            reciprocal = (Uint32(254 << FP32_MANTISSA_BITS) - as_bits(scale.value)).bitcast(Float32)
        else:
            reciprocal = cute.math.rcp(scale.value)
        return [value * reciprocal for value in values]


def read_scale(scale: DenseArg | None) -> Float32:
    return cute.arch.load(pointer(scale.address, Float32, 4), Float32) if scale else None


def quantize_into(target: Fragment, values: Sequence[Float32], scale: Float32) -> None:
    """Divide by the scale, and round to the target's FP8 type."""
    name, beyond_range = ("e4m3", 2.0**9) if target.element_type is Float8E4M3FN else ("e5m2", 2.0**16)
    codes.fp8_into(target, _divide(values, scale, beyond_range), name)


def _divide(values: Sequence[Float32], scale: Float32, beyond_range: float) -> list[Float32]:
    """`values / scale` from one reciprocal. A quotient is correctly rounded wherever that can change its code."""
    scale = where(scale == 0.0, Float32(LEAST_SCALE), scale)
    reciprocal, bound = cute.math.rcp(scale), scale * beyond_range
    # Past the bound everything saturates, and an infinity would turn the correction into NaN.
    return [_refined_quotient(cute.arch.fmin(value, bound, abs=True, nan=True), scale, reciprocal) for value in values]


def _refined_quotient(dividend: Float32, divisor: Float32, reciprocal: Float32) -> Float32:
    """The quotient, by Markstein's correction of the product with a correctly rounded reciprocal."""
    estimate = dividend * reciprocal
    return fma(-fma(estimate, divisor, -dividend), reciprocal, estimate)
