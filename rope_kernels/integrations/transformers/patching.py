"""Makes the swaps, reports them and takes them back."""

import re
from collections import Counter
from collections.abc import Mapping, Set
from weakref import WeakSet

from torch import nn
from transformers import PreTrainedModel

from rope_kernels.integrations.transformers.planner import PatchPlanner
from rope_kernels.integrations.transformers.rewiring import stock_class

_patches: "WeakSet[Patch]" = WeakSet()


class Patch:
    """What `patch` did. Printing it gives a line for each kind of module.

    Attributes:
        swapped: What the kernels now do, by module name. A later patch of a module takes it out of here.
        left: Why a module that was checked keeps its own code, by module name.
    """

    def __init__(self, planner: PatchPlanner) -> None:
        self.swapped = {name: swap.description for name, swap in planner.swaps.items()}
        self.left = planner.left
        self._modules = {name: planner.modules[name] for name in planner.swaps}
        _patches.add(self)

    def undo(self) -> None:
        """Give every module in `swapped` its own code back, and empty `swapped`."""
        for module in self._modules.values():
            module.__class__ = stock_class(module)
        self._modules.clear()
        self.swapped.clear()

    def _forget(self, replaced: Set[int]) -> None:
        """Drop the modules with these ids, which a later patch has taken over."""
        for name in [name for name, module in self._modules.items() if id(module) in replaced]:
            del self._modules[name]
            self.swapped.pop(name, None)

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
    quantize_activations: bool = False,
    norm: bool = False,
) -> Patch:
    """Swap the kernels into a transformers model, in place, wherever they give the results of the code they replace.

    Call it once the model is on its device and in its dtype, and before `torch.compile`. No weight is copied or
    renamed. The kernels run in eval mode with gradients off. The model's own, current code runs at all other times,
    and whenever a hook, a torch mode or a change to the model could show a difference. A second call replaces the
    first.

    Args:
        model: A transformers model, or a module that holds some.
        rope: Swap the rotation of Q and K.
        qk_norm: With `rope`, take the RMSNorm of each Q and K head into the same launch.
        cache_write: With `rope`, take the write of K and V to a `StaticCache` into the same launch.
        gate: Swap each MLP's SiLU or GELU, with the multiply after it.
        projections: Swap the `nn.Linear` and FP8 layers of attention and MLPs, in calls with up to 32 tokens. That
            changes the order of their sums, and compiles a kernel for each shape of weight.
        quantize_activations: With `projections`, quantize an FP8 layer's input as the layer itself does. By default
            it stays in 16 bits, which is closer to FP32 and saves a launch.
        norm: Swap each RMSNorm of the hidden size, outside `torch.compile`. It rounds once, so a last bit can change.

    Returns:
        What was swapped, what was left and why, and the way to undo it.

    Raises:
        TypeError: `model` holds no transformers model.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(part, PreTrainedModel) for part in model.modules()):
        raise TypeError(f"model must be or hold a transformers PreTrainedModel, got {type(model).__name__}")
    _remove_earlier_patches(model)
    planner = PatchPlanner(model)
    if rope:
        planner.plan_attention(qk_norm=qk_norm, cache_write=cache_write)
    if gate:
        planner.plan_gates()
    if projections:
        planner.plan_projections(quantize_activations)
    if norm:
        planner.plan_norms()
    for name, swap in planner.swaps.items():
        planner.modules[name].__class__ = swap.new_class
    return Patch(planner)


def _remove_earlier_patches(model: nn.Module) -> None:
    replaced = {id(module) for module in model.modules()}
    for earlier in list(_patches):
        earlier._forget(replaced)
    for module in model.modules():
        module.__class__ = stock_class(module)


def _summary(verb: str, entries: Mapping[str, str]) -> list[str]:
    kinds = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items())
    return [f"{verb} {count} × {name}: {text}" for (name, text), count in kinds.items()]
