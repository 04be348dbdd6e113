"""An RMSNorm module by `NormForward`, in eager code."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import rope_kernels as rk
from rope_kernels.integrations.guards import CheckedModule, is_hooked, is_inference, is_intercepted
from rope_kernels.integrations.transformers.probing import (
    BATCH,
    CPU,
    TOKENS,
    LeftAlone,
    is_dense,
    noise,
    probing,
    require_same_results,
    same_formula,
)
from rope_kernels.integrations.transformers.prologue import parameter_names
from rope_kernels.integrations.transformers.rewiring import Swap, subclass


class NormFormula(NamedTuple):
    """The options with which the kernels equal a norm, by their names in `FusedRoPEForward`."""

    eps: float
    norm_weights: bool
    weight_offset: float


@dataclass(frozen=True)
class RowNorm:
    """What a norm was checked for."""

    device: torch.device
    dtype: torch.dtype
    width: int
    formula: NormFormula

    def supports(self, norm: Any, x: Any) -> bool:
        weight = norm.weight
        return (
            is_inference(norm, self.device)
            and not is_intercepted()
            and is_dense(x, self.device, self.dtype)
            and is_dense(weight, self.device, self.dtype)
            and x.dim() in (2, 3)
            and x.shape[-1:] == weight.shape == (self.width,)
        )

    def run(self, norm: Any, x: Tensor) -> Any:
        return rk.rms_norm(x, norm.weight, eps=self.formula.eps, weight_offset=self.formula.weight_offset)


def formula_of(norm: nn.Module, width: int) -> NormFormula | None:
    """The module's formula if it is an RMSNorm: with other weights, and on rows so small that eps counts."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    shapes = {name: x.shape for name, x in (*norm.named_parameters(), *norm.named_buffers())}
    if not isinstance(eps, float) or shapes not in ({}, {"weight": (width,)}):
        return None
    weight = noise(width, seed=1) if shapes else torch.ones(width, dtype=torch.float32, device=CPU)
    x = noise(TOKENS, 1, width) * torch.logspace(-5, 3, TOKENS, dtype=torch.float32, device=CPU).view(-1, 1, 1)
    wanted = torch.func.functional_call(norm, dict.fromkeys(shapes, weight), (x,))
    for offset in (0.0, 1.0) if shapes else (0.0,):
        if same_formula(rk.rms_norm(x, weight, eps=eps, weight_offset=offset), wanted):
            return NormFormula(eps, bool(shapes), offset)
    return None


def plan_norm(norm: Any, dtype: torch.dtype) -> Swap:
    """The swap of a module with no children, whose `weight` has a value for each column."""
    stock, weight = type(norm), norm.weight
    if len(parameter_names(stock.forward)) != 1:
        raise LeftAlone("it takes more than hidden states")
    with probing(norm):
        if is_hooked(norm):
            raise LeftAlone("it has a hook")
        if not is_dense(weight, weight.device, dtype):
            raise LeftAlone(f"its weight is not a plain contiguous tensor of {dtype}")
        if (formula := formula_of(norm, len(weight))) is None:
            raise LeftAlone("its formula is not the kernel's RMSNorm")
        row_norm = RowNorm(weight.device, dtype, len(weight), formula)
        hidden = noise(BATCH, TOKENS, len(weight)).to(weight.device, dtype)
        for x in (hidden, hidden[0]):
            require_same_results([row_norm.run(norm, x)], [norm.forward(x)], dtype)
        return Swap(_norm_class(CheckedModule.of(norm), row_norm), "RMSNorm, outside torch.compile")


@cache
def _norm_class(checked: CheckedModule, row_norm: RowNorm) -> type[nn.Module]:
    stock = checked.checked_class

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses a norm with the residual add before it, which an opaque op would prevent.
        is_eager_call = not is_dynamo_compiling() and len(args) == 1 and not kwargs
        if is_eager_call and swapped.matches(self) and row_norm.supports(self, *args):
            return row_norm.run(self, *args)
        return stock.forward(self, *args, **kwargs)

    swapped = replace(checked, checked_class=subclass(stock, forward=forward))
    return swapped.checked_class
