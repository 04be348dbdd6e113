"""Walks a model, swaps what passes its check, and keeps the record."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from rope_kernels.integrations.transformers.angles import swap_embedding
from rope_kernels.integrations.transformers.attention import NeverRotates, swap_prologue
from rope_kernels.integrations.transformers.gate import activation_name, swap_gate
from rope_kernels.integrations.transformers.probing import LeftAlone
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION, parameter_names
from rope_kernels.integrations.transformers.rewiring import Swap, Swapped, names_in
from rope_kernels.integrations.transformers.rotation import rotary_function_name, swap_rotation


class Patch:
    """What `patch` did. Printing it gives a line for each kind of module.

    Attributes:
        swapped: What the kernels now do, by module name.
        left: Why a module that rotates or has an activation keeps its own code, by module name.
    """

    def __init__(self) -> None:
        self.swapped: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._classes: list[tuple[Swap, type[nn.Module]]] = []

    def undo(self) -> None:
        """Give every swapped module its own code back, and empty `swapped`."""
        for swap, stock in self._classes:
            if type(swap.module) is swap.new_class:
                swap.module.__class__ = stock
        self._classes.clear()
        self.swapped.clear()

    def __str__(self) -> str:
        lines = [*_summary("swapped", self.swapped), *_summary("left", self.left)]
        return "\n".join(lines) or "nothing is swapped"

    def _apply(self, name: str, swap: Swap) -> None:
        self._classes.append((swap, type(swap.module)))
        swap.module.__class__ = swap.new_class
        self.swapped[name] = swap.description


def patch(
    model: nn.Module, *, rope: bool = True, qk_norm: bool = True, cache_write: bool = True, gate: bool = True
) -> Patch:
    """Swap the kernels into a transformers model, in place, wherever they give the results of the code they replace.

    Call it once the model is on its device and in its dtype, and before `torch.compile`. No weight is copied or
    renamed. The kernels run in eval mode with gradients off, and the model's own code runs at all other times.

    Args:
        model: A transformers model, or a module that holds some.
        rope: Swap the rotation of Q and K.
        qk_norm: With `rope`, take the RMSNorm of each Q and K head into the same launch.
        cache_write: With `rope`, take the write of K and V to a `StaticCache` into the same launch.
        gate: Swap each MLP's SiLU or GELU, with the multiply after it.

    Returns:
        What was swapped, what was left and why, and the way to undo it.

    Raises:
        TypeError: `model` holds no transformers model.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(part, PreTrainedModel) for part in model.modules()):
        raise TypeError(f"model must be or hold a transformers PreTrainedModel, got {type(model).__name__}")
    record, modules = Patch(), dict(model.named_modules())
    swaps: dict[str, Swap] = {}
    for name, module in modules.items():
        owner = next((part for _, part in _lineage(name, modules) if isinstance(part, PreTrainedModel)), None)
        rotates, activation = rope and _rotates(module), gate and activation_name(module)
        try:
            if isinstance(module, Swapped):
                raise LeftAlone("it is patched already")
            if owner is None or not (rotates or activation):
                continue
            _require_own_forward(module)
            if rotates:
                swaps |= _swap_attention(name, modules, owner.dtype, qk_norm=qk_norm, cache_write=cache_write)
            elif activation:
                swaps[name] = swap_gate(module, activation, owner.dtype)
        except LeftAlone as reason:
            record.left[name] = str(reason)
    for name, swap in swaps.items():
        record._apply(name, swap)
    return record


def _swap_attention(name: str, modules: Mapping[str, nn.Module], dtype: torch.dtype, **parts: bool) -> dict[str, Swap]:
    """The fused prologue with the embedding that feeds it, or else the rotary function alone."""
    layer = modules[name]
    function = rotary_function_name(layer)
    if function is None:
        raise LeftAlone(f"it rotates by other code than {ROTARY_FUNCTION}")
    embedding_name = _nearest_embedding(name, modules)
    if function == ROTARY_FUNCTION and embedding_name and "position_embeddings" in parameter_names(type(layer).forward):
        try:
            embedding: Any = modules[embedding_name]
            _require_own_forward(embedding)
            table, layouts = swap_embedding(embedding, dtype)
            layout = layouts[None if None in layouts else embedding.config.layer_types[layer.layer_idx]]
            return {embedding_name: table, name: swap_prologue(layer, dtype, layout, **parts)}
        except NeverRotates:
            raise
        except LeftAlone:
            pass
    return {name: swap_rotation(layer, function, dtype)}


def _rotates(module: nn.Module) -> bool:
    return any(re.search("apply.*(rotary|rope)", name) for name in names_in(type(module).forward))


def _require_own_forward(module: nn.Module) -> None:
    if "forward" in vars(module):
        raise LeftAlone("another library has replaced its forward")


def _lineage(name: str, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """A module's ancestors, nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name, modules[name]


def _nearest_embedding(name: str, modules: Mapping[str, nn.Module]) -> str | None:
    for prefix, ancestor in _lineage(name, modules):
        for child_name, child in ancestor.named_children():
            if type(child).__name__.endswith("RotaryEmbedding"):
                return f"{prefix}.{child_name}".lstrip(".")
    return None


def _summary(verb: str, entries: Mapping[str, str]) -> list[str]:
    kinds = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items())
    return [f"{verb} {count} × {name}: {text}" for (name, text), count in kinds.items()]
