"""The built-in activations. A function's name, inputs and keywords define the op, for the kernel and for PyTorch.

A gated one returns its activated gate and what multiplies it.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from rope_kernels.checks.options import positive
from rope_kernels.ops.activation.language import Definition, Math, Value

Factors = tuple[Value, Value]
Written = TypeVar("Written", bound=Callable[..., Any])

ACTIVATIONS: dict[str, Definition] = {}


def built_in(function: Written, alternating: bool = False) -> Written:
    ACTIVATIONS[function.__name__] = Definition(function, alternating)
    return function


def built_in_alternating(function: Written) -> Written:
    return built_in(function, alternating=True)


@built_in
def silu_and_mul(m: Math, g: Value, u: Value) -> Factors:
    return g * m.sigmoid(g), u


@built_in
def mul_and_silu(m: Math, g: Value, u: Value) -> Factors:
    return silu_and_mul(m, u, g)


@built_in
def gelu_and_mul(m: Math, g: Value, u: Value) -> Factors:
    return gelu(m, g), u


@built_in
def gelu_tanh_and_mul(m: Math, g: Value, u: Value) -> Factors:
    return gelu_new(m, g), u


@built_in
def fatrelu_and_mul(m: Math, g: Value, u: Value, *, threshold: float = 0.0) -> Factors:
    return m.where(g > threshold, g, 0.0), u


@built_in
def silu_and_mul_with_clamp(
    m: Math, g: Value, u: Value, *, limit: float, alpha: float = 1.0, beta: float = 0.0
) -> Factors:
    g = m.minimum(g, positive("limit", limit))
    return g * m.sigmoid(g, alpha), m.clamp(u, -limit, limit) + beta


@built_in_alternating
def swigluoai_and_mul(m: Math, g: Value, u: Value, *, alpha: float = 1.702, limit: float = 7.0) -> Factors:
    return silu_and_mul_with_clamp(m, g, u, limit=limit, alpha=alpha, beta=1.0)


@built_in
def swiglustep_and_mul(m: Math, g: Value, u: Value, *, limit: float = 7.0) -> Factors:
    return m.minimum(g * m.sigmoid(g), positive("limit", limit)), m.clamp(u, -limit, limit)


@built_in
def situ_and_mul(m: Math, g: Value, u: Value, *, beta: float = 1.0, linear_beta: float | None = None) -> Factors:
    gate = _soft_cap(m, g, positive("beta", beta)) * m.sigmoid(g)
    if linear_beta in (None, 0, -1):  # vLLM's spellings of none
        return gate, u
    return gate, _soft_cap(m, u, positive("linear_beta", linear_beta))


@built_in
def gelu(m: Math, x: Value) -> Value:
    return x * m.normal_cdf(x)


@built_in
def gelu_new(m: Math, x: Value) -> Value:
    # (1 + tanh z) / 2 is 1 / (1 + e^-2z), which does not cancel for negative z.
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * m.reciprocal(1.0 + m.exp2(x * m.fma(x * x, 0.044715 * slope, slope)))


@built_in
def gelu_fast(m: Math, x: Value) -> Value:
    return gelu_new(m, x)


@built_in
def gelu_quick(m: Math, x: Value) -> Value:
    return x * m.sigmoid(x, 1.702)


@built_in
def relu_squared(m: Math, x: Value) -> Value:
    above_zero = m.maximum(x, 0.0)
    return above_zero * above_zero


def _soft_cap(m: Math, x: Value, cap: float) -> Value:
    return m.tanh(x * (1 / cap)) * cap
