"""The primitives of a formula, on the GPU."""

import math

from cutlass import Float32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.select import where

LOG2_E = math.log2(math.e)
# A weighted minimax fit of log2 of the normal tail at x >= 0, highest power first. The tail's relative error is
# under 7e-5 up to x = 5, and 4% where it leaves FP32's range. The polynomial keeps falling from there on.
LOG2_NORMAL_TAIL = (
    -8.33417138e-07, 3.73330243e-05, -7.02520498e-04, 7.46034666e-03, -5.15344965e-02, -0.461050348, -1.15032016, -1.0,
)  # fmt: skip


class DeviceMath:
    """A formula's primitives. `precise` uses full-precision erf and tanh, for FP32 outputs and for a gate that is
    rounded before the multiply, where a small error can move the rounding by a whole step.
    """

    constant, fma, where = staticmethod(Float32), staticmethod(fma), staticmethod(where)
    abs, sqrt, log = staticmethod(cute.math.abs), staticmethod(cute.math.sqrt), staticmethod(cute.math.log)

    def __init__(self, precise: bool) -> None:
        self.precise = precise

    def exp2(self, x: Float32) -> Float32:
        return cute.math.exp2(x, approx=True, ftz=True)

    def exp(self, x: Float32) -> Float32:
        return self.exp2(x * LOG2_E)

    def reciprocal(self, x: Float32) -> Float32:
        return cute.math.rcp(x, approx=True, ftz=True)

    def sigmoid(self, x: Float32, slope: float) -> Float32:
        """The sigmoid of `slope * x`. An overflow gives 0, never inf / inf."""
        return self.reciprocal(1.0 + self.exp2(x * (-slope * LOG2_E)))

    def tanh(self, x: Float32) -> Float32:
        return cute.math.tanh(x, approx=not self.precise)

    def normal_cdf(self, x: Float32) -> Float32:
        if self.precise:
            cdf = cute.math.erfc(x * -math.sqrt(0.5)) * 0.5
            return where(cdf < 2.0**-126, Float32(0.0), cdf)
        magnitude, exponent = cute.math.abs(x), Float32(LOG2_NORMAL_TAIL[0])
        for coefficient in LOG2_NORMAL_TAIL[1:]:
            exponent = fma(exponent, magnitude, Float32(coefficient))
        tail = self.exp2(exponent)
        return where(x < 0.0, tail, 1.0 - tail)

    def minimum(self, a: Float32, b: Float32) -> Float32:
        return cute.math.min(a, b, propagate_nan=True)

    def maximum(self, a: Float32, b: Float32) -> Float32:
        return cute.math.max(a, b, propagate_nan=True)
