"""The language of formulas. One runs once, on values that record its steps, and each backend then follows those."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import copysign, inf
from numbers import Integral
from typing import Any, Literal

from rope_kernels.checks.options import finite, flag

Gating = Literal["plain", "halves", "alternating"]
# An integer is an input or an earlier step, by its number. A constant is a string, since 1.0 would equal 1.
Operand = int | str

COMPARISONS = ("lt", "le", "gt", "ge")
OPERATORS = ("add", "sub", "mul", "truediv", "neg", *COMPARISONS)
# They do no arithmetic, so a constant past FP32's range can stand for infinity in them.
CHOICES = ("minimum", "maximum", *COMPARISONS)
RESERVED = ("name", "width", "round_activation", "quantize", "masked", "dtype", "alignment", "pdl", "x", "up", "out")

# FP32's largest value, and the least that rounds to infinity.
FP32_MAX, FP32_OVERFLOW = 2.0**128 - 2.0**104, 2.0**128 - 2.0**103
# The kernel multiplies a slope by log2(e).
MAX_SLOPE = 1e38


@dataclass(frozen=True)
class Formula:
    """An activation with its parameters filled in. Formulas that compute differently are never equal.

    Attributes:
        steps: Each an operator or a primitive, and then its operands.
        results: The value, or the activated gate and what multiplies it.
    """

    name: str
    gating: Gating
    steps: tuple[tuple[Any, ...], ...]
    results: tuple[Operand, ...]

    def evaluate(self, backend: Any, *inputs: Any) -> list[Any]:
        """The results for these inputs. `backend` has the primitives of `Math`, and `constant` for numbers."""
        values = list(inputs)

        def value(operand: Operand) -> Any:
            return values[operand] if isinstance(operand, int) else backend.constant(_in_range(float(operand)))

        for name, *operands in self.steps:
            if name == "sigmoid":  # its slope stays a number, to fold into the exponential's own factor
                values.append(backend.sigmoid(value(operands[0]), float(operands[1])))
            else:
                values.append(getattr(operator if name in OPERATORS else backend, name)(*map(value, operands)))
        return list(map(value, self.results))


def _in_range(number: float) -> float:
    """A number past FP32's range as it would round, since torch refuses to convert it."""
    return copysign(min(abs(number), FP32_MAX) if abs(number) < FP32_OVERFLOW else inf, number)


def _operator(name: str, *, reflected: bool = False) -> Callable[["Value", "Number"], "Value"]:
    return lambda self, other: self.math._step(name, *((other, self) if reflected else (self, other)))


class Value:
    """An FP32 number in a formula, or the outcome of a comparison."""

    def __init__(self, math: "Math", number: int, is_condition: bool = False) -> None:
        self.math, self.number, self.is_condition = math, number, is_condition

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __neg__(self) -> "Value":
        return self.math._step("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use m.where, m.minimum or m.maximum")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a formula compares values with <, <=, > and >= alone")


Number = Value | float


def _primitive(name: str) -> Callable[["Math", Number], Value]:
    return lambda self, x: self._step(name, x)


class Math:
    """The `m` of a formula. docs/activations.md says what each primitive computes."""

    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._steps: list[tuple[Any, ...]] = []

    abs, sqrt, log, tanh = _primitive("abs"), _primitive("sqrt"), _primitive("log"), _primitive("tanh")
    exp, exp2 = _primitive("exp"), _primitive("exp2")
    reciprocal, normal_cdf = _primitive("reciprocal"), _primitive("normal_cdf")

    def sigmoid(self, x: Number, slope: float = 1.0) -> Value:
        if abs(finite("slope", slope)) > MAX_SLOPE:
            raise ValueError(f"slope must be from {-MAX_SLOPE} to {MAX_SLOPE}, got {slope}")
        return self._step("sigmoid", x, slope)

    def fma(self, a: Number, b: Number, c: Number) -> Value:
        return self._step("fma", a, b, c)

    def minimum(self, a: Number, b: Number) -> Value:
        return self._step("minimum", a, b)

    def maximum(self, a: Number, b: Number) -> Value:
        return self._step("maximum", a, b)

    def clamp(self, x: Number, low: Number, high: Number) -> Value:
        return self.maximum(self.minimum(x, high), low)

    def where(self, condition: Value, if_true: Number, if_false: Number) -> Value:
        if not (isinstance(condition, Value) and condition.is_condition):
            raise TypeError(f"m.where takes a comparison of values first, got {type(condition).__name__}")
        return self._record(("where", condition.number, self._operand(if_true), self._operand(if_false)))

    def _step(self, name: str, *operands: Number) -> Value:
        step = name, *map(self._operand, operands)
        for constant in (each for each in step[1:] if isinstance(each, str) and name not in CHOICES):
            if abs(float(constant)) >= FP32_OVERFLOW:
                raise ValueError(f"a constant in a formula's arithmetic must be within FP32's range, got {constant}")
        return self._record(step)

    def _record(self, step: tuple[Any, ...]) -> Value:
        self._steps.append(step)
        return Value(self, self._inputs + len(self._steps) - 1, step[0] in COMPARISONS)

    def _operand(self, value: object) -> Operand:
        if not isinstance(value, Value):
            return repr(finite("a constant in a formula", value))
        if value.is_condition or value.math is not self:
            raise TypeError("a formula computes with its own numbers: a comparison goes to m.where alone")
        return value.number


class Definition:
    """A formula as it is written: `(m, g, u, *, parameters)` if it is gated, else `(m, x, *, parameters)`.

    Attributes:
        defaults: Each parameter's default, which is `inspect.Parameter.empty` for a required one.
    """

    def __init__(self, function: Callable[..., Any], alternating: bool = False) -> None:
        self.function, self.name = function, getattr(function, "__name__", "formula")
        parameters = inspect.signature(function).parameters.values()
        self.defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        inputs = len(parameters) - len(self.defaults) - 1
        variadic = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
        if variadic or inputs not in ((2,) if flag("alternating", alternating) else (1, 2)):
            forms = "(m, g, u)" if alternating else "(m, g, u) or (m, x)"
            raise TypeError(
                f"{self.name} must take {forms}, and then keywords alone, got {inspect.signature(function)}"
            )
        if taken := [name for name in self.defaults if name in RESERVED]:
            raise TypeError(f"{self.name} must not have a parameter named {taken[0]}, which is an argument of the op")
        self.gating: Gating = "plain" if inputs == 1 else "alternating" if alternating else "halves"

    def parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter's checked value."""
        if foreign := [key for key in given if key not in self.defaults]:
            raise TypeError(
                f"{self.name} takes {', '.join(self.defaults) or 'no parameters'}, got {', '.join(foreign)}"
            )
        checked: dict[str, Any] = {}
        for key, default in self.defaults.items():
            value = given.get(key, default)
            if value is inspect.Parameter.empty:
                raise TypeError(f"{self.name} needs the parameter {key}")
            if isinstance(default, bool):
                checked[key] = flag(key, value)
            else:
                checked[key] = None if value is None and default is None else finite(key, value)
                if value and not 1e-37 < abs(value) < 1e37:
                    raise ValueError(f"{key} must be within FP32's range, got {value}")
                if isinstance(value, Integral) and not isinstance(default, float):  # it may count something
                    checked[key] = int(value)
        return checked

    def formula(self, parameters: Mapping[str, Any]) -> Formula:
        inputs = 1 if self.gating == "plain" else 2
        math = Math(inputs)
        result = self.function(math, *(Value(math, number) for number in range(inputs)), **self.parameters(parameters))
        results = result if isinstance(result, tuple) else (result,)
        if not 1 <= len(results) <= inputs or not all(isinstance(each, Value | float | int) for each in results):
            wanted = "a value" if inputs == 1 else "a value, or the activated gate and what multiplies it"
            raise TypeError(f"{self.name} must return {wanted}, got {result!r}")
        return Formula(self.name, self.gating, tuple(math._steps), tuple(map(math._operand, results)))
