"""Runs a layer's own `forward` on symbols, to prove that nothing but attention needs the steps that we defer.

So no model is known by its name, and one that only looks like another is found out.
"""

from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx, nn


class Recast:
    """What a layer's `forward` gets as `self`: the layer, with stand-ins for some of its parts.

    The layer itself keeps them, so its state dict, and any other code that calls them, are as they were.
    """

    __slots__ = ("_layer", "_stand_ins")

    def __init__(self, layer: nn.Module, stand_ins: Mapping[str, Any]) -> None:
        self._layer, self._stand_ins = layer, stand_ins

    def __getattr__(self, name: str) -> Any:
        return self._stand_ins[name] if name in self._stand_ins else getattr(self._layer, name)


class _Symbol(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("a symbol has no length")  # Python asks before it unpacks, and takes no other error

    def _write(self, other: object) -> fx.Proxy:
        return self.copy_(other)

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _write


class _Symbols(fx.proxy.GraphAppendingTracer):
    """A symbol takes any operation, but not a branch on its value, nor an operand that is deferred."""

    def new(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_function", print, args, kwargs)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        yield self.new(obj)  # as in view(*x.shape[:-1], -1)

    def create_arg(self, a: Any) -> Any:
        return self.new().node if isinstance(a, Tensor) else super().create_arg(a)


def rehearse(layer: nn.Module, stand_ins: Mapping[str, Any], check: Callable[..., None]) -> None:
    """Raise unless `forward` runs with these stand-ins, and calls `attn` once with arguments that pass `check`."""
    forward, symbols, calls = type(layer).forward, _Symbols(fx.Graph()), []

    def attn(*args: Any, **kwargs: Any) -> fx.Proxy:
        if any(map(_writes, symbols.graph.nodes)):
            raise ValueError("a deferred step would read what has been overwritten")
        calls.append((args, kwargs))
        return symbols.new()

    # No real part runs, nor any function but torch's, whose path could depend on more than the layer's attributes.
    parts = {name: getattr(layer, name, None) for name in forward.__code__.co_names}
    cast = {
        name: symbols.new if isinstance(part, nn.Module) else _refuse for name, part in parts.items() if callable(part)
    }
    known = {name: value for name, value in forward.__globals__.items() if _is_arithmetic(value)}
    isolated = FunctionType(forward.__code__, known, closure=forward.__closure__)
    arguments = [symbols.new() for _ in range(forward.__code__.co_argcount - 1)]
    try:
        symbols.new(isolated(Recast(layer, {**cast, **stand_ins, "attn": attn}), *arguments))
        ((args, kwargs),) = calls
    except Exception as error:
        raise ValueError("its forward does more than norm, RoPE and attention in turn") from error
    check(*args, **kwargs)


def _writes(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return name.endswith("_") or "out" in node.kwargs or "inplace" in node.kwargs


def _is_arithmetic(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__ in ("math", "torch", "torch.nn.functional")


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise TypeError("a method of the layer would see its real parts")
