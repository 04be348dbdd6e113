"""Runs a layer's own `forward` on symbols, to prove that only one later step needs the values that we defer.

So no model is known by its name, and one that only looks like another is found out.
"""

import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx, nn

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.proxy import LayerProxy, forward_function

# What the models' code may use besides torch. On an unquantized layer, the first only calls the activation.
STAND_IN_GLOBALS = {"maybe_fused_act_quant": lambda activation, x, linear: activation(x)}
LAST_STEP = "last_step"
KEPT_GLOBALS = ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward")


class _Symbol(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("a symbol has no length")  # Python asks before it unpacks, and takes no other error

    def __iter__(self) -> Iterator[fx.Proxy]:
        """As many items as the caller unpacks. fx finds that by disassembling all its code, which slows a start."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[operation] == "UNPACK_SEQUENCE":
            return map(self.__getitem__, range(count))
        return self.tracer.iter(self)

    def _write(self, other: object) -> fx.Proxy:
        return self.copy_(other)

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _write


class _Symbols(fx.proxy.GraphAppendingTracer):
    """The tracer of a dry run. It allows any operation, but no branch on a value and no deferred operand."""

    def __init__(self, leading_axes: int) -> None:
        super().__init__(fx.Graph())
        self.leading_axes = leading_axes

    def new(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_function", print, args, kwargs)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        for _ in range(self.leading_axes):  # as in view(*x.shape[:-1], -1)
            yield self.new(obj)

    def create_arg(self, a: Any) -> Any:
        return self.new().node if isinstance(a, Tensor) else super().create_arg(a)


def dry_run(
    layer: nn.Module,
    stand_ins: Mapping[str, Any],
    last_step: str,
    check: Callable[..., None],
    *,
    arguments: Mapping[str, Any] = {},
    scope: Mapping[str, Any] = {},
) -> None:
    """Raise unless `forward` runs with these stand-ins, and calls `last_step` once with arguments that pass `check`.

    Args:
        arguments: Those of `forward` that are no symbols. Only a transformers layer has any, and it has a batch axis.
        scope: Stand-ins for globals.
    """
    forward, symbols, calls = forward_function(layer), _Symbols(2 if arguments else 1), []

    def last(*args: Any, **kwargs: Any) -> fx.Proxy:
        if any(map(_writes, symbols.graph.nodes)):
            raise ValueError("a deferred step would read what has been overwritten")
        calls.append((args, kwargs))
        return symbols.create_proxy("call_function", last, (), {}, name=LAST_STEP)

    # No real part runs, nor any function but torch's, whose path could depend on more than the layer's attributes.
    parts = {name: getattr(layer, name, None) for name in forward.__code__.co_names}
    cast: dict[str, Any] = {name: _symbolic(part, symbols.new) for name, part in parts.items() if callable(part)}
    cast |= {**stand_ins, last_step: _symbolic(getattr(layer, last_step), last)}
    isolated = _isolated(forward, {**STAND_IN_GLOBALS, **scope})
    names = inspect.getargs(forward.__code__).args[1 : forward.__code__.co_argcount]
    values = [arguments[name] if name in arguments else symbols.new() for name in names]
    try:
        symbols.new(isolated(LayerProxy(layer, cast), *values))
    except Exception as error:
        raise Unsupported(_obstacle(error, forward)) from error
    if len(calls) != 1:
        raise Unsupported(f"its forward calls {last_step} {len(calls)} times")
    ((args, kwargs),) = calls
    try:
        inspect.signature(check).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"its forward gives {last_step} other arguments: {error}") from error
    check(*args, **kwargs)


def is_read_early(symbol: fx.Proxy) -> bool:
    """Whether anything used this value of a dry run before its last step did."""
    last = next(node for node in symbol.node.graph.nodes if node.name == LAST_STEP)
    return any(user < last for user in symbol.node.users)


def _isolated(forward: FunctionType, stand_ins: Mapping[str, Any]) -> FunctionType:
    """A copy that sees few of its globals: arithmetic, the stand-ins, and copies of its module's other functions."""
    scope: dict[str, Any] = {}

    def copy(function: FunctionType) -> FunctionType:
        result = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        result.__kwdefaults__ = function.__kwdefaults__
        return result

    for name, value in forward.__globals__.items():
        if _is_arithmetic(value) or name in KEPT_GLOBALS:
            scope[name] = value
        elif isinstance(value, FunctionType) and value.__globals__ is forward.__globals__ and not value.__closure__:
            scope[name] = copy(value)
    scope |= stand_ins
    return copy(forward)


def _symbolic(part: Any, call: Callable[..., fx.Proxy]) -> Any:
    if not isinstance(part, nn.Module):
        return _refuse
    plain = {name: value for name, value in vars(part).items() if isinstance(value, int | float | str | list)}
    return _SymbolicPart(call, plain)


class _SymbolicPart:
    """A submodule with its plain attributes, such as its widths, and none of its code."""

    def __init__(self, call: Callable[..., fx.Proxy], attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes)
        self.forward = call

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.forward(*_without_parts(args), **kwargs)


def _without_parts(args: tuple[Any, ...]) -> list[Any]:
    """A layer may be told which layer comes next."""
    return [None if isinstance(each, _SymbolicPart) else each for each in args]


def _obstacle(error: Exception, forward: FunctionType) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == forward.__code__.co_name]
    place = f" at line {frames[0].lineno}" if frames else ""
    if isinstance(error, NameError):
        return f"its forward depends on the global {error.name}{place}"
    return f"its forward does more than the fused steps{place}: {error}"


def _writes(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return name.endswith("_") or "out" in node.kwargs or "inplace" in node.kwargs


def _is_arithmetic(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__ in ("math", "torch", "torch.nn.functional")


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise TypeError("a method of the layer would see its real parts")
