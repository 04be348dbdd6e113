"""Checks of constructor options. Each returns the value in its plain Python type."""

import math
import sys
from collections.abc import Collection
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


def integer(name: str, value: object, *, minimum: int = 1, maximum: int | None = None, multiple_of: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    whole = int(value)
    if whole < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {whole}")
    if maximum is not None and whole > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {whole}")
    if whole % multiple_of:
        expected = "even" if multiple_of == 2 else f"a multiple of {multiple_of}"
        raise ValueError(f"{name} must be {expected}, got {whole}")
    return whole


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    # A comparison, since torch 2.11 cannot trace isfinite on the floor of a format that a graph constructs.
    if (isinstance(value, int) and abs(value) > sys.float_info.max) or not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value) + 0.0  # -0.0 equals 0.0, so it must not mean another kernel


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def not_negative(name: str, value: object) -> float:
    number = finite(name, value)
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    if any(isinstance(value, type(choice)) for choice in choices):
        if value in choices:
            return value
        error: type[Exception] = ValueError
    else:
        error = TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
