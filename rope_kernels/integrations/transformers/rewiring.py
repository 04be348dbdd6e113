"""Runs a module's own `forward` with a few of its names bound to other things.

All else that a layer does, from its projections to its masks and attention backend, stays the model's code.
"""

import dis
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from rope_kernels.integrations.dependencies import Dependencies, dependencies_of, globals_of, method_and_globals
from rope_kernels.integrations.transformers.probing import LeftAlone

Method = Callable[..., Any]


class Swap(NamedTuple):
    """The class that a module is to take, and what it does differently."""

    new_class: type[nn.Module]
    description: str


def subclass(stock: type[nn.Module], **members: object) -> type[nn.Module]:
    """A subclass with these members and the stock name, by which transformers and accelerate pick layers.

    Other code can hold its `forward` past an undo or into a copy, so that must run the stock one on any other class.
    """

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle is a stock module, since this class cannot be imported."""
        return object.__new__, (stock_class(self),), self.__getstate__()

    own = {"__module__": stock.__module__, "__reduce_ex__": reduce, "_stock_class": stock}
    return type(stock.__name__, (stock,), own | members)


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before its swap."""
    stock: type[nn.Module] = vars(type(module)).get("_stock_class", type(module))
    return stock


def names_in(method: Method) -> tuple[str, ...]:
    """The globals and attributes that a method's body mentions."""
    body = inspect.unwrap(method)
    return body.__code__.co_names if isinstance(body, FunctionType) else ()


def global_of(method: Method, name: str) -> Any:
    return inspect.unwrap(method).__globals__[name]


def dependencies_of_swap(stock: type[nn.Module], function: str) -> Dependencies:
    """What must not change while a copy of `stock.forward` runs with a stand-in for the global `function`."""
    body = inspect.unwrap(stock.forward)
    if any(instruction.opname == "STORE_GLOBAL" for instruction in dis.get_instructions(body)):
        raise LeftAlone("its forward assigns to a global")
    return method_and_globals(stock, "forward") + dependencies_of(globals_of(body), function)


def rewire(method: Method, *, scope: Mapping[str, object] = {}, renamed: Mapping[str, str] = {}) -> Method:
    """A copy, decorators included, that sees the globals in `scope` and reads attributes under their new names.

    With a `scope`, its other globals are copies too, which keep the values that they have now.
    """
    code, namespace, closure = method.__code__, method.__globals__, method.__closure__
    if inner := getattr(method, "__wrapped__", None):
        new_inner = rewire(inner, scope=scope, renamed=renamed)
        closure = tuple(CellType(new_inner) if cell.cell_contents is inner else cell for cell in closure or ())
        attributes = {"__wrapped__": new_inner}
    else:
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
        if scope:
            # Given a __name__, torch.compile would look globals up in the module of that name.
            namespace = {name: value for name, value in {**namespace, **scope}.items() if name != "__name__"}
        attributes = {}
    copy = FunctionType(code, namespace, method.__name__, method.__defaults__, closure)
    copy.__kwdefaults__ = method.__kwdefaults__
    vars(copy).update(attributes)
    return copy
