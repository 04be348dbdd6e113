"""Makes the swaps, reports them and takes them back."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn
from transformers import PreTrainedModel

from rope_kernels.integrations.transformers.planner import PatchPlanner
from rope_kernels.integrations.transformers.rewiring import stock_class


class Patch:
    """What `patch` did. Printing it gives a line for each kind of module.

    Attributes:
        swapped: What the kernels now do, by module name.
        left: Why a module that was checked keeps its own code, by module name.
    """

    def __init__(self, planner: PatchPlanner) -> None:
        self.swapped = {name: swap.description for name, swap in planner.swaps.items()}
        self.left = planner.left
        self._modules = [planner.modules[name] for name in planner.swaps]

    def undo(self) -> None:
        """Give every swapped module its own code back, and empty `swapped`."""
        _restore(self._modules)
        self._modules.clear()
        self.swapped.clear()

    def __str__(self) -> str:
        lines = [*_summary("swapped", self.swapped), *_summary("left", self.left)]
        return "\n".join(lines) or "nothing is swapped"


def patch(
    model: nn.Module,
    *,
    rope: bool = True,
    qk_norm: bool = True,
    cache_write: bool = True,
    gate: bool = True,
    projections: bool = False,
) -> Patch:
    """Swap the kernels into a transformers model, in place, wherever they give the results of the code they replace.

    FusedCall it once the model is on its device and in its dtype, and before `torch.compile`. No weight is copied or
    renamed. The kernels run in eval mode with gradients off, and the model's own code runs at all other times.
    A second call replaces the first.

    Args:
        model: A transformers model, or a module that holds some.
        rope: Swap the rotation of Q and K.
        qk_norm: With `rope`, take the RMSNorm of each Q and K head into the same launch.
        cache_write: With `rope`, take the write of K and V to a `StaticCache` into the same launch.
        gate: Swap each MLP's SiLU or GELU, with the multiply after it.
        projections: Swap the `nn.Linear` layers of attention and MLPs, in calls with up to 32 tokens. That changes
            the order of their sums, and compiles a kernel for each shape of weight.

    Returns:
        What was swapped, what was left and why, and the way to undo it.

    Raises:
        TypeError: `model` holds no transformers model.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(part, PreTrainedModel) for part in model.modules()):
        raise TypeError(f"model must be or hold a transformers PreTrainedModel, got {type(model).__name__}")
    _restore(model.modules())
    planner = PatchPlanner(model)
    if rope:
        planner.plan_attention(qk_norm=qk_norm, cache_write=cache_write)
    if gate:
        planner.plan_gates()
    if projections:
        planner.plan_projections()
    for name, swap in planner.swaps.items():
        planner.modules[name].__class__ = swap.new_class
    return Patch(planner)


def _restore(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        module.__class__ = stock_class(module)


def _summary(verb: str, entries: Mapping[str, str]) -> list[str]:
    kinds = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items())
    return [f"{verb} {count} × {name}: {text}" for (name, text), count in kinds.items()]
