"""Walks a model and checks every module that a kernel might serve. It changes nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from rope_kernels.integrations.transformers.angles import Layout, Layouts, plan_embedding
from rope_kernels.integrations.transformers.attention import NeverRotates, plan_prologue
from rope_kernels.integrations.transformers.gate import activation_name, plan_gate
from rope_kernels.integrations.transformers.norm import plan_norm
from rope_kernels.integrations.transformers.probing import LeftAlone
from rope_kernels.integrations.transformers.projection import plan_projection
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION, parameter_names
from rope_kernels.integrations.transformers.rewiring import Swap, names_in
from rope_kernels.integrations.transformers.rotation import plan_rotation, rotary_function_name


class PatchPlanner:
    """The swaps that a model could take, and the reasons against the others, by module name."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.swaps: dict[str, Swap] = {}
        self.left: dict[str, str] = {}

    def plan_attention(self, **parts: bool) -> None:
        embeddings = {}
        for name, module in self.modules.items():
            if type(module).__name__.endswith("RotaryEmbedding"):
                with suppress(LeftAlone):
                    embeddings[name] = plan_embedding(module, self._dtype(name))
        for name, module in self.modules.items():
            if _rotates(module):
                with self._recording_reason(name):
                    self.swaps |= self._attention_swaps(name, embeddings, parts)

    def plan_gates(self) -> None:
        for name, module in self.modules.items():
            if name not in self.swaps and name not in self.left and (activation := activation_name(module)):
                with self._recording_reason(name):
                    self.swaps[name] = plan_gate(module, activation, self._dtype(name))

    def plan_projections(self, quantize_activations: bool) -> None:
        for name, module in self.modules.items():
            # Not by class, so that the report names quantized layers and adapters too.
            if hasattr(module, "in_features") and _is_attention_or_mlp(self.modules[name.rpartition(".")[0]]):
                with self._recording_reason(name):
                    self.swaps[name] = plan_projection(module, self._owner(name).dtype, quantize_activations)

    def plan_norms(self) -> None:
        for name, module in self.modules.items():
            if self._may_be_hidden_norm(name):
                with self._recording_reason(name):
                    self.swaps[name] = plan_norm(module, self._dtype(name))

    def _may_be_hidden_norm(self, name: str) -> bool:
        """Whether a module has a weight of the hidden size and no children. Those of attention are the prologue's."""
        module, parent = self.modules[name], self.modules[name.rpartition(".")[0]]
        if any(True for _ in module.children()) or _rotates(parent):
            return False
        try:
            width = getattr(self._owner(name).config, "hidden_size", None)
        except LeftAlone:
            return False
        return getattr(getattr(module, "weight", None), "shape", None) == (width,)

    def _attention_swaps(
        self, name: str, embeddings: dict[str, tuple[Swap, Layouts]], parts: dict[str, bool]
    ) -> dict[str, Swap]:
        """The fused prologue with the embeddings of its own model, or else the rotary function alone."""
        layer, dtype = self.modules[name], self._dtype(name)
        function = rotary_function_name(layer)
        if function is None:
            raise LeftAlone(f"it rotates by other code than {ROTARY_FUNCTION}")
        own = {other: found for other, found in embeddings.items() if self._owner(other) is self._owner(name)}
        if not own or function != ROTARY_FUNCTION or "position_embeddings" not in parameter_names(type(layer).forward):
            return {name: plan_rotation(layer, function, dtype)}
        first, (_, layouts) = next(iter(own.items()))
        try:
            fused = plan_prologue(layer, dtype, _layout_of(layer, self.modules[first], layouts), **parts)
        except NeverRotates:
            raise
        except LeftAlone as reason:
            swap = plan_rotation(layer, function, dtype)
            return {name: swap._replace(description=f"{swap.description} alone, since {reason}")}
        return {other: swap for other, (swap, _) in own.items()} | {name: fused}

    def _owner(self, name: str) -> Any:
        """The innermost transformers model around a module."""
        while name:
            name = name.rpartition(".")[0]
            if isinstance(self.modules[name], PreTrainedModel):
                return self.modules[name]
        raise LeftAlone("it is not part of a transformers model")

    def _dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = self._owner(name).dtype
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise LeftAlone(f"the kernels do not take {dtype}")
        return dtype

    @contextmanager
    def _recording_reason(self, name: str) -> Iterator[None]:
        try:
            yield
        except LeftAlone as reason:
            self.left[name] = str(reason)


def _rotates(module: nn.Module) -> bool:
    return any(re.search("apply.*(rotary|rope)", used) for used in names_in(type(module).forward))


def _is_attention_or_mlp(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") or _rotates(module) or activation_name(module) is not None


def _layout_of(layer: Any, embedding: Any, layouts: Layouts) -> Layout:
    if None in layouts:
        return layouts[None]
    if getattr(layer, "layer_idx", None) is None:
        raise LeftAlone("its layer type is unknown")
    layer_type = embedding.config.layer_types[layer.layer_idx]
    if layer_type not in layouts:
        raise NeverRotates(f"the model has no angles for {layer_type} layers")
    return layouts[layer_type]
