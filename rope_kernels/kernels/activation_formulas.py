"""Each activation on one FP32 value. A gated one returns its activated gate and what multiplies it."""

import math

from cutlass import Float32, cute
from cutlass.cute.math import fma

from rope_kernels.kernels.select import where

Factors = tuple[Float32, Float32]

LOG2_E = math.log2(math.e)
# A weighted minimax fit of log2 of the normal tail at x >= 0, highest power first. The tail's relative error is
# under 7e-5 up to x = 5, and 4% where it leaves FP32's range. The polynomial keeps falling from there on.
LOG2_NORMAL_TAIL = (
    -8.33417138e-07, 3.73330243e-05, -7.02520498e-04, 7.46034666e-03, -5.15344965e-02, -0.461050348, -1.15032016, -1.0,
)  # fmt: skip


class Formulas:
    """`precise` uses full-precision erf and tanh. FP32 outputs need them, and so does a gate that is rounded before
    the multiply, where a small error can move the rounding by a whole step.
    """

    def __init__(self, precise: bool) -> None:
        self.precise = precise

    def silu_and_mul(self, g: Float32, u: Float32) -> Factors:
        return g * _sigmoid(g), u

    def mul_and_silu(self, g: Float32, u: Float32) -> Factors:
        return self.silu_and_mul(u, g)

    def gelu_and_mul(self, g: Float32, u: Float32) -> Factors:
        return g * self._normal_cdf(g), u

    def gelu_tanh_and_mul(self, g: Float32, u: Float32) -> Factors:
        return self.gelu_new(g), u

    def fatrelu_and_mul(self, g: Float32, u: Float32, *, threshold: float) -> Factors:
        return where(g > threshold, g, Float32(0.0)), u

    def silu_and_mul_with_clamp(self, g: Float32, u: Float32, *, limit: float, alpha: float, beta: float) -> Factors:
        g = _at_most(g, limit)
        return g * _sigmoid(g, alpha), _clamp(u, limit) + beta

    def swigluoai_and_mul(self, g: Float32, u: Float32, *, alpha: float, limit: float) -> Factors:
        return self.silu_and_mul_with_clamp(g, u, limit=limit, alpha=alpha, beta=1.0)

    def swiglustep_and_mul(self, g: Float32, u: Float32, *, limit: float) -> Factors:
        return _at_most(g * _sigmoid(g), limit), _clamp(u, limit)

    def situ_and_mul(self, g: Float32, u: Float32, *, beta: float, linear_beta: float | None) -> Factors:
        return self._soft_cap(g, beta) * _sigmoid(g), u if linear_beta is None else self._soft_cap(u, linear_beta)

    def gelu_new(self, x: Float32) -> Float32:
        # (1 + tanh z) / 2 is sigmoid(2z), which does not cancel for negative z.
        slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
        return x * _logistic2(x * fma(x * x, Float32(0.044715 * slope), Float32(slope)))

    gelu_fast = gelu_new

    def gelu_quick(self, x: Float32) -> Float32:
        return x * _sigmoid(x, 1.702)

    def relu_squared(self, x: Float32) -> Float32:
        positive = cute.math.max(x, Float32(0.0), propagate_nan=True)
        return positive * positive

    def _soft_cap(self, x: Float32, cap: float) -> Float32:
        return cute.math.tanh(x * (1 / cap), approx=not self.precise) * cap

    def _normal_cdf(self, x: Float32) -> Float32:
        if self.precise:
            cdf = cute.math.erfc(x * -math.sqrt(0.5)) * 0.5
            return where(cdf < 2.0**-126, Float32(0.0), cdf)
        magnitude, exponent = cute.math.abs(x), Float32(LOG2_NORMAL_TAIL[0])
        for coefficient in LOG2_NORMAL_TAIL[1:]:
            exponent = fma(exponent, magnitude, Float32(coefficient))
        tail = cute.math.exp2(exponent, approx=True, ftz=True)
        return where(x < 0.0, tail, 1.0 - tail)


def _sigmoid(x: Float32, slope: float = 1.0) -> Float32:
    return _logistic2(x * (-slope * LOG2_E))


def _logistic2(exponent: Float32) -> Float32:
    """1 / (1 + 2^exponent). An overflow gives 0, never inf / inf."""
    return cute.math.rcp(1.0 + cute.math.exp2(exponent, approx=True, ftz=True), approx=True, ftz=True)


def _at_most(x: Float32, limit: float) -> Float32:
    return cute.math.min(x, Float32(limit), propagate_nan=True)


def _clamp(x: Float32, limit: float) -> Float32:
    return cute.math.max(_at_most(x, limit), Float32(-limit), propagate_nan=True)
