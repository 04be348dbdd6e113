"""An MLP's activation and the multiply after it as one launch."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

import rope_kernels as rk
from rope_kernels.integrations.dependencies import Dependencies, method_itself
from rope_kernels.integrations.guards import CheckedModule, is_hooked, is_inference, is_intercepted, is_plain
from rope_kernels.integrations.transformers.probing import (
    CPU,
    LeftAlone,
    hidden_states,
    noise,
    probing,
    require_same_results,
    same_formula,
)
from rope_kernels.integrations.transformers.prologue import parameter_names
from rope_kernels.integrations.transformers.rewiring import Swap, names_in, rewire, subclass

Gated = Callable[[Tensor, Tensor], Tensor]

GATED_FUNCTIONS: tuple[Gated, ...] = (rk.silu_and_mul, rk.gelu_and_mul, rk.gelu_tanh_and_mul)
MULTIPLIES = (operator.mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
ACTIVATION_CLASSES = {entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()}


class PendingGate:
    """What a patched MLP gets from its activation: the gate, held back until the multiplier is known."""

    def __init__(self, function: Gated, activation: nn.Module, gate: Tensor) -> None:
        self._function, self._activation, self._gate = function, activation, gate

    def __mul__(self, up: Any) -> Any:
        gate = self._gate
        if is_plain(up) and up.shape == gate.shape and up.dtype == gate.dtype:
            return self._function(gate, up)
        return self._activation(gate) * up

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """`up * gate` comes here, and under torch.compile so does `gate * up`."""
        if func not in MULTIPLIES or kwargs:
            return NotImplemented
        gate, up = args if isinstance(args[0], cls) else args[::-1]
        return gate.__mul__(up)


def activation_name(module: nn.Module) -> str | None:
    """The one child that is an activation, if `forward` uses one."""
    used = {name: child for name, child in module.named_children() if name in names_in(type(module).forward)}
    names = [name for name, child in used.items() if type(child) in ACTIVATION_CLASSES]
    return names[0] if len(names) == 1 else None


def plan_gate(mlp: nn.Module, name: str, dtype: torch.dtype) -> Swap:
    """The swap of an MLP whose activation is the child `name`."""
    stock: type = type(mlp)
    if len(parameter_names(type(mlp).forward)) != 1:
        raise LeftAlone("it takes more than hidden states")
    with probing(mlp):
        function = _equal_function(getattr(mlp, name))
        key = (stock, method_itself(stock, "forward"), name, CheckedModule.of(getattr(mlp, name)))
        _check_whole_mlp(mlp, partial(_gated_class.__wrapped__, *key), function, dtype)
        return Swap(_gated_class(*key, function), function.__name__)


def _equal_function(activation: nn.Module) -> Gated:
    if is_hooked(activation):
        raise LeftAlone("its activation has a hook")
    # Up to far past where any model clamps.
    gate = (noise(8, 64) * torch.logspace(-2, 5, 8, dtype=torch.float32, device=CPU)[:, None]).flatten()
    if not activation.state_dict():
        for function in GATED_FUNCTIONS:
            if same_formula(function(gate, torch.ones_like(gate)), activation(gate.clone())):
                return function
    raise LeftAlone(f"its activation, {type(activation).__name__}, is neither SiLU nor GELU")


def _check_whole_mlp(
    mlp: nn.Module, class_for: Callable[[Gated], type[nn.Module]], function: Gated, dtype: torch.dtype
) -> None:
    stock, hidden, launches = type(mlp), hidden_states(mlp, dtype), []

    def counted(gate: Tensor, up: Tensor) -> Tensor:
        launches.append(gate.shape)
        return function(gate, up)

    wanted = stock.forward(mlp, hidden)
    mlp.__class__ = class_for(counted)
    try:
        got = mlp.forward(hidden)
    except (TypeError, AttributeError):
        got = None  # it used the pending gate as a tensor
    finally:
        mlp.__class__ = stock
    if not launches or not isinstance(got, Tensor):
        raise LeftAlone("its activation is not a gate")
    require_same_results([got], [wanted], dtype)


@cache
def _gated_class(
    stock: type[nn.Module], code: Dependencies, name: str, checked: CheckedModule, function: Gated
) -> type[nn.Module]:
    rewired = rewire(stock.forward, renamed={name: "_pending_gate"})

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_current = type(self) is new_class and code.are_unchanged() and checked.matches(self._modules.get(name))
        return (rewired if is_current else stock.forward)(self, *args, **kwargs)

    def pending_gate(self: nn.Module, gate: Tensor) -> Any:
        activation: Any = self._modules[name]
        if is_plain(gate) and is_inference(self, gate.device) and not is_intercepted():
            return PendingGate(function, activation, gate)
        return activation(gate)

    new_class = subclass(stock, forward=forward, _pending_gate=pending_gate)
    return new_class
