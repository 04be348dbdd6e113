"""`@rk.activation`: a kernel, a torch backend and a one-call function for a user's own formula."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, overload
from weakref import WeakValueDictionary

from torch import Tensor

from rope_kernels.ops.activation.binding import QUANTIZE_KEYWORDS, activate
from rope_kernels.ops.activation.language import Definition
from rope_kernels.runtime import tracing
from rope_kernels.runtime.description import describe
from rope_kernels.torch_private import constant_when_traced

OneCall = Callable[..., Any]

# By a key that torch.compile can guard on, where it would take two functions with the same code for one.
_definitions: "WeakValueDictionary[str, Definition]" = WeakValueDictionary()


class KeyedDefinition(Definition):
    """It enters itself in `_definitions`. So does a copy, as when cloudpickle takes one to another process."""

    def __init__(self, function: Callable[..., Any], alternating: bool) -> None:
        super().__init__(function, alternating)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        self.key = uuid.uuid4().hex
        _definitions[self.key] = self


@overload
def activation(formula: Callable[..., Any], *, alternating: bool = False) -> OneCall: ...
@overload
def activation(*, alternating: bool = False) -> Callable[[Callable[..., Any]], OneCall]: ...
def activation(formula: Callable[..., Any] | None = None, *, alternating: bool = False) -> Any:
    """Turn a formula into a one-call function like `silu_and_mul`, which `ActivationForward` also takes as its name.

    Args:
        formula: `(m, g, u)` for a gated activation or `(m, x)` for a plain one, and then its parameters as keywords.
            `m` has the primitives. A gated one returns its activated gate and what multiplies it, or one value.
        alternating: g and u alternate in a row, instead of being its halves.

    Raises:
        TypeError: The formula has another form.

    Examples:
        >>> @rk.activation
        ... def capped_gate(m, g, u, *, cap=5.0):
        ...     return m.minimum(g * m.sigmoid(g), cap), u
        >>> capped_gate(torch.tensor([[100.0, 2.0]]), cap=3.0)
        tensor([[6.]])
        >>> op = rk.ActivationForward(capped_gate, width=4096, cap=3.0)
    """
    if formula is None:
        return functools.partial(activation, alternating=alternating)
    definition = KeyedDefinition(formula, alternating)
    gated = definition.gating != "plain"
    # A formula may have a `scale` of its own. Then only the op can take a format's.
    shared = tuple(name for name in QUANTIZE_KEYWORDS if name not in definition.defaults)

    def one_call(
        x: Tensor,
        up: Tensor | None = None,
        *,
        out: Tensor | None = None,
        round_activation: bool = False,
        pdl: bool = True,
        **parameters: Any,
    ) -> Any:
        more = {name: parameters.pop(name) for name in shared if name in parameters} if parameters else None
        values = tracing.specialized([*parameters.values()]) if tracing.is_compiling() else parameters.values()
        options = _described(definition.key, " ".join(parameters), *values), round_activation, pdl
        return activate(x, up, out, gated, options, more)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(one_call, attribute, getattr(formula, attribute, getattr(one_call, attribute)))
    one_call.definition = definition  # type: ignore[attr-defined]
    return one_call


@constant_when_traced
def _described(key: str, names: str, *values: Any) -> str:
    """The formula itself, so that a compiled graph needs none of the user's code."""
    return _remembered(key, names, *values)


@functools.lru_cache(maxsize=None, typed=True)
def _remembered(key: str, names: str, *values: Any) -> str:
    return describe(_definitions[key].formula(dict(zip(names.split(), values, strict=True))))
