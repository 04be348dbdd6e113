"""The catalogue of activations. A function's name, layout and keyword parameters define the public op.

A gated one returns its activated gate and what multiplies it. The kernels' twin of each function has the same name
in `rope_kernels.kernels.activation_formulas`.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rope_kernels.reference.rotation import widen
from rope_kernels.spec import ActivationSpec, Gating

Factors = tuple[Tensor, Tensor]
Formula = TypeVar("Formula", bound=Callable[..., Any])


class Activation(NamedTuple):
    gating: Gating
    formula: Callable[..., Any]

    @property
    def defaults(self) -> dict[str, Any]:
        """Each parameter's default, which is `inspect.Parameter.empty` for a required one."""
        parameters = inspect.signature(self.formula).parameters.values()
        return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


ACTIVATIONS: dict[str, Activation] = {}


def activate(spec: ActivationSpec, x: Tensor, out: Tensor) -> None:
    formula, parameters, values = ACTIVATIONS[spec.name].formula, dict(spec.parameters), widen(x)
    if spec.gating == "plain":
        out.copy_(formula(values, **parameters))
        return
    g, u = values.chunk(2, dim=-1) if spec.gating == "halves" else (values[..., ::2], values[..., 1::2])
    gate, multiplier = formula(g, u, **parameters)
    out.copy_((widen(gate.to(x.dtype)) if spec.round_activation else gate) * multiplier)


def _activation(gating: Gating) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        ACTIVATIONS[formula.__name__] = Activation(gating, formula)
        return formula

    return register


def _flush(probability: Tensor) -> Tensor:
    """The GPU's exponential has no subnormal results. Doing likewise makes both backends agree on inf * 0."""
    return probability.masked_fill(probability < torch.finfo(probability.dtype).tiny, 0.0)


def _sigmoid(x: Tensor) -> Tensor:
    return _flush(torch.sigmoid(x))


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x * (1 / cap)) * cap


@_activation("halves")
def silu_and_mul(g: Tensor, u: Tensor) -> Factors:
    return g * _sigmoid(g), u


@_activation("halves")
def mul_and_silu(g: Tensor, u: Tensor) -> Factors:
    return silu_and_mul(u, g)


@_activation("halves")
def gelu_and_mul(g: Tensor, u: Tensor) -> Factors:
    return g * _flush(torch.erfc(g * -math.sqrt(0.5)) * 0.5), u


@_activation("halves")
def gelu_tanh_and_mul(g: Tensor, u: Tensor) -> Factors:
    return gelu_new(g), u


@_activation("halves")
def fatrelu_and_mul(g: Tensor, u: Tensor, *, threshold: float = 0.0) -> Factors:
    return torch.where(g > threshold, g, 0.0), u


@_activation("halves")
def silu_and_mul_with_clamp(g: Tensor, u: Tensor, *, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Factors:
    g = g.clamp(max=limit)
    return g * _sigmoid(alpha * g), u.clamp(-limit, limit) + beta


@_activation("alternating")
def swigluoai_and_mul(g: Tensor, u: Tensor, *, alpha: float = 1.702, limit: float = 7.0) -> Factors:
    return silu_and_mul_with_clamp(g, u, limit=limit, alpha=alpha, beta=1.0)


@_activation("halves")
def swiglustep_and_mul(g: Tensor, u: Tensor, *, limit: float = 7.0) -> Factors:
    return (g * _sigmoid(g)).clamp(max=limit), u.clamp(-limit, limit)


@_activation("halves")
def situ_and_mul(g: Tensor, u: Tensor, *, beta: float = 1.0, linear_beta: float | None = None) -> Factors:
    return _soft_cap(g, beta) * _sigmoid(g), u if linear_beta is None else _soft_cap(u, linear_beta)


@_activation("plain")
def gelu_new(x: Tensor) -> Tensor:
    # (1 + tanh z) / 2 is sigmoid(2z), which does not cancel for negative z.
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


@_activation("plain")
def gelu_fast(x: Tensor) -> Tensor:
    return gelu_new(x)


@_activation("plain")
def gelu_quick(x: Tensor) -> Tensor:
    return x * _sigmoid(1.702 * x)


@_activation("plain")
def relu_squared(x: Tensor) -> Tensor:
    return x.clamp(min=0.0).square()
