"""Selects and branches that fold away when their condition is known at compile time."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any

from cutlass import cute, select_

from rope_kernels.spec import Index

Condition = Any  # a Python bool, known at compile time, or a device Boolean


def all_of(*conditions: Condition) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    return reduce(and_, [condition for condition in conditions if condition is not True] or [True])


def where(condition: Condition, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if isinstance(if_true, bool):
        return if_true if if_true == if_false else condition == if_true
    return type(if_true)(select_(condition, if_true, if_false))


def pick(index: Index, options: Sequence[Any]) -> Any:
    """`options[index]`, for device values or for records of them. An index past the end gives the first."""
    if isinstance(index, int):
        return options[index]
    chosen = options[0]
    if isinstance(chosen, tuple):
        return type(chosen)(*(pick(index, field) for field in zip(*options, strict=True)))
    for place, option in enumerate(options[1:], start=1):
        chosen = where(index == place, option, chosen)
    return chosen


def when(condition: Condition, action: Callable[[], object]) -> None:
    """An `if` for helpers, whose conditions are often constant. `action` works on memory or on fragments."""
    if condition is True:
        action()
    elif condition is not False:
        _branch(condition, action)


@cute.jit
def _branch(condition: Condition, action: Callable[[], object]) -> None:
    if condition:
        action()
