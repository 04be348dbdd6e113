"""Finds the names that some code looks up as it runs, so that a later change to any of them can be noticed."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn


class Dependencies:
    """Attributes of classes, Python modules and functions, with the values that they had when this was made.

    Attributes:
        names: All the names that the code mentions.
    """

    def __init__(self, attributes: Iterable[tuple[Any, str]], names: Iterable[str] = ()) -> None:
        found = {(id(owner), name): (owner, name, getattr(owner, name, None)) for owner, name in attributes}
        self._values, self.names = tuple(found.values()), frozenset(names)
        self._key = tuple((id(owner), name, id(value)) for owner, name, value in self._values)

    def __add__(self, other: "Dependencies") -> "Dependencies":
        return Dependencies((entry[:2] for entry in self._values + other._values), self.names | other.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dependencies) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def functions(self) -> "Dependencies":
        """Without the other globals, such as a kernel that a library loads at its first use."""
        kinds = FunctionType | BuiltinFunctionType | CodeType
        return Dependencies((owner, name) for owner, name, value in self._values if isinstance(value, kinds))

    def are_unchanged(self) -> bool:
        for owner, name, value in self._values:  # noqa: SIM110, a generator costs twice as much
            if getattr(owner, name, None) is not value:
                return False
        return True


class _Globals:
    """The globals of a function that belongs to no Python module, as attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def method_itself(owner: type, name: str) -> Dependencies:
    """What tells that a method has been replaced."""
    # A reloader replaces the code within a function.
    return Dependencies([(owner, name), (inspect.unwrap(getattr(owner, name)), "__code__")])


def method_and_globals(owner: type, name: str) -> Dependencies:
    """What a copy of a method fixes: the method, and the globals that it reads."""
    body = inspect.unwrap(getattr(owner, name))
    holder = globals_of(body)
    read = [path[0] for path in _global_paths(body.__code__) if path[0] in body.__globals__]
    return method_itself(owner, name) + Dependencies((holder, each) for each in read)


def dependencies_of(owner: Any, name: str) -> Dependencies:
    """All that decides what a class's method or a Python module's function does.

    That is the function, the globals that it reads, such as `torch.rsqrt`, and the same for each method of its class
    and each function of its file that it calls.
    """
    attributes: list[tuple[Any, str]] = [(owner, name)]
    names: set[str] = set()
    pending, seen = [getattr(owner, name)], set()
    bases = [base for base in getattr(owner, "__mro__", ()) if base not in nn.Module.__mro__]
    while pending:
        function = pending.pop()
        if isinstance(function, nn.Module):  # the `kernels` package wraps a function in one
            function = type(function).forward
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        attributes.append((function, "__code__"))
        pending += _closure_values(function)
        for code in _nested(function.__code__):
            names.update(code.co_names)
        for path in _global_paths(function.__code__):
            value: Any = globals_of(function)
            for part in path:
                if not isinstance(value, ModuleType | _Globals) or part not in vars(value):
                    break
                holder, value = value, vars(value)[part]
                if not isinstance(value, ModuleType):
                    attributes.append((holder, part))
            if getattr(value, "__globals__", None) is function.__globals__:
                pending.append(value)
        for base in bases:
            for method in sorted(names & vars(base).keys()):
                if isinstance(value := inspect.getattr_static(base, method), FunctionType | staticmethod):
                    attributes += [(owner, method), (base, method)]
                    pending.append(getattr(base, method))
    return Dependencies(attributes, names)


def settings_of(module: nn.Module, names: Iterable[str]) -> tuple[tuple[str, Any], ...]:
    """The values of a module's numbers, flags, strings and functions among `names`, such as a norm's epsilon."""
    own = sorted(set(names) - {"training", *dir(nn.Module)})
    values = [(name, getattr(module, name, None)) for name in own]
    kinds = (int, float, str, partial, FunctionType, MethodType, type(len))
    return tuple((name, comparable(value)) for name, value in values if isinstance(value, kinds))


def comparable(setting: Any) -> Any:
    """A setting in a form that is equal in equal modules, each of which has its own methods and partials."""
    if isinstance(setting, partial):
        return setting.func, setting.args, tuple(setting.keywords.items())
    return setting.__func__ if isinstance(setting, MethodType) else setting


def globals_of(function: Any) -> Any:
    """An object whose attributes are the function's globals."""
    module = inspect.getmodule(function)
    return module if module and vars(module) is function.__globals__ else _Globals(function.__globals__)


def _closure_values(function: FunctionType) -> Iterator[Any]:
    """Among them is what a decorator wraps."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=256)
def _global_paths(code: CodeType) -> list[list[str]]:
    """Each global that the code reads, with the attributes that follow it, as in `["nn", "functional", "silu"]`."""
    paths: list[list[str]] = []
    is_open = False
    for instruction in (each for part in _nested(code) for each in dis.get_instructions(part)):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    return paths
