"""What both plugins do: install their seams once, and fuse each model's attention layers as it is built."""

import importlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import rope_kernels as rk
from rope_kernels.integrations.engines.seams import Wrap, install, switched_on


class Plugin:
    """`package` has a module for each of `seams`, and the modules `startup` and `layers`."""

    def __init__(self, package: str, seams: Sequence[str], wrap: Wrap) -> None:
        self.installed: list[str] = []
        self._package, self._seams, self._wrap = package, seams, wrap
        self._registered = False

    def register(self) -> None:
        """Swap in our kernels if `ROPE_KERNELS_PLUGIN=1`. A second call does nothing."""
        if self._registered or not switched_on():
            return
        self._registered = True
        # First, since it checks the platform, and no graph may be changed unless vLLM's cache can tell it from others.
        if install(self._package, ["startup"], self._wrap):
            self.installed = install(self._package, self._seams, self._wrap)

    def fuse_layers(self, model: Any, attention: type) -> str:
        """Fuse each layer that has an `attention`, and describe the outcome. One that raises is left as it is."""
        layers = [layer for layer in model.modules() if any(isinstance(part, attention) for part in layer.children())]
        outcomes: Counter[str] = Counter()
        for layer in layers:
            try:
                self._fuse(layer)
            except Exception as error:  # a model's own code can fail in any way
                outcomes[f"{type(layer).__name__} left to the engine ({error})"] += 1
            else:
                outcomes[f"{type(layer).__name__} fused"] += 1
        described = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none fused"
        return f"rope_kernels {rk.__version__} swapped: {', '.join(self.installed)}. Attention layers: {described}."

    def _fuse(self, layer: Any) -> None:
        if "prologue" not in self.installed:
            raise ValueError("the seam has moved")
        importlib.import_module(f"{self._package}.layers").fuse(layer)
