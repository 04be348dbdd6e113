"""Runs a module's own `forward` with a few of its names bound to other things.

All else that a layer does, from its projections to its masks and attention backend, stays the model's code.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

Method = Callable[..., Any]


class Swap(NamedTuple):
    """The class that a module is to take, and what it does differently."""

    new_class: type[nn.Module]
    description: str


def subclass(stock: type[nn.Module], **members: object) -> type[nn.Module]:
    """It has the stock name, by which transformers and accelerate pick layers."""

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle is a stock module, since this class cannot be imported."""
        return object.__new__, (stock_class(self),), self.__getstate__()

    own = {"__module__": stock.__module__, "__reduce_ex__": reduce, "_stock_class": stock}
    return type(stock.__name__, (stock,), own | members)


def stock_class(module: nn.Module) -> type[nn.Module]:
    stock: type[nn.Module] = vars(type(module)).get("_stock_class", type(module))
    return stock


def names_in(method: Method) -> tuple[str, ...]:
    """The globals and attributes that a method's body mentions."""
    body = inspect.unwrap(method)
    return body.__code__.co_names if isinstance(body, FunctionType) else ()


def global_of(method: Method, name: str) -> Any:
    return inspect.unwrap(method).__globals__[name]


def rewire(method: Method, *, scope: Mapping[str, object] = {}, renamed: Mapping[str, str] = {}) -> Method:
    """A copy, decorators included, that sees the globals in `scope` and reads attributes under their new names."""
    code, namespace, closure = method.__code__, method.__globals__, method.__closure__
    if inner := getattr(method, "__wrapped__", None):
        new_inner = rewire(inner, scope=scope, renamed=renamed)
        closure = tuple(CellType(new_inner) if cell.cell_contents is inner else cell for cell in closure or ())
        attributes = {"__wrapped__": new_inner}
    else:
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
        # Given a __name__, torch.compile would look globals up in the module of that name.
        namespace = {name: value for name, value in {**namespace, **scope}.items() if name != "__name__"}
        attributes = {}
    copy = FunctionType(code, namespace, method.__name__, method.__defaults__, closure)
    copy.__kwdefaults__ = method.__kwdefaults__
    vars(copy).update(attributes)
    return copy


def is_inference(module: nn.Module, device: torch.device) -> bool:
    """Swaps are checked under these conditions alone."""
    recorded = torch.is_grad_enabled() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (module.training or recorded or torch.is_autocast_enabled(device.type))


def can_skip(module: nn.Module, checked_class: type[nn.Module]) -> bool:
    """Whether a kernel may stand in for a submodule, which it may not once something has replaced or hooked it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return type(module) is checked_class and not hooked
