"""Runs a layer's own `forward` with stand-ins for some of its parts, for as long as nothing could tell."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from rope_kernels.integrations.engines.fallbacks import Unsupported, passed_on
from rope_kernels.integrations.engines.replacement import Replacement
from rope_kernels.integrations.guards import CheckedParts


class LayerProxy:
    """What a layer's `forward` gets as `self`: the layer, with stand-ins for some of its attributes.

    The layer itself keeps them, so its state dict, and any other code that calls them, are as they were.
    """

    __slots__ = ("layer", "stand_ins")

    def __init__(self, layer: Any, stand_ins: Mapping[str, Any]) -> None:
        self.layer, self.stand_ins = layer, stand_ins

    def __getattr__(self, name: str) -> Any:
        if name == "__dict__":  # or torch.compile would guard on the layer's, and not find it here
            raise AttributeError(name)
        return self.stand_ins[name] if name in self.stand_ins else getattr(self.layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stand_ins["forward"](*args, **kwargs)


class Variant:
    """One way to run a layer. It skips every part that has a stand-in, but for the one that is `still_called`."""

    def __init__(
        self, layer: nn.Module, stand_ins: Mapping[str, Any], description: str, still_called: str | None = None
    ) -> None:
        self.proxy, self.description = LayerProxy(layer, stand_ins), description
        self.parts = CheckedParts(layer, *(name for name in stand_ins if name != still_called))


class FusedLayer:
    """A layer's fusion: its variants, best first. With none that applies, the layer runs the engine's code.

    Args:
        host_bound: The numbers of tokens at which the stand-ins cost the host more than the launch saves. Outside a
            graph those run the engine's code too.
        method: The one that has the fused steps, if the layer's `forward` has others around it.
    """

    def __init__(self, layer: nn.Module, variants: list[Variant], host_bound: range, method: str = "forward") -> None:
        self.layer, self.variants, self.method, self.function = layer, variants, method, forward_function(layer, method)
        self.host_bound, self.max_tokens = host_bound, host_bound.start - 1
        _, *names = inspect.signature(self.function).parameters
        self.input = next((index, name) for index, name in enumerate(names) if "position" not in name)
        self._replacement = Replacement(layer, method, partial(_forward, self))
        self.is_aside = self.got_codes = False

    def install(self) -> "FusedLayer":
        self.set_aside(False)
        return self

    def set_aside(self, is_aside: bool) -> None:
        self.is_aside = is_aside
        self._replacement.set_aside(is_aside)

    def run(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the engine's `forward` with `layer` as `self`: the layer itself, or a variant's proxy."""
        return self.current_function()(layer, *args, **kwargs)

    def current_function(self) -> Callable[..., Any]:
        is_bound = self._replacement.theirs is not None
        function: Callable[..., Any] = self.function if is_bound else getattr(type(self.layer), self.method)
        return function

    def codes_of(self, x: Any) -> Tensor | None:
        """The codes of an input that the engine has quantized, or None if our variants cannot take it."""
        return None

    def current_self(self) -> Any:
        if self.current_function() is self.function:
            for variant in self.variants:
                if variant.parts.change() is None:
                    return variant.proxy
        return self.layer

    def describe(self) -> str:
        if self.current_function() is not self.function:
            raise Unsupported(f"its class's {self.method} has been replaced")
        if not self._replacement.is_installed and vars(self.layer).get(self.method) is not self._replacement.theirs:
            raise Unsupported(f"its {self.method} has been replaced")
        for variant in self.variants:
            if (change := variant.parts.change()) is None:
                return variant.description + ", but not where its input arrives quantized" * self.got_codes
        raise Unsupported(change)


def _forward(fusion: FusedLayer, /, *args: Any, **kwargs: Any) -> Any:
    index, name = fusion.input
    x = args[index] if index < len(args) else kwargs.get(name)
    # A norm of vLLM's own may have quantized it, as in Qwen3.5.
    if not isinstance(x, (Tensor, tuple)) and (x := fusion.codes_of(x)) is None:
        if not is_dynamo_compiling():
            fusion.got_codes = True
        return fusion.current_function()(fusion.layer, *args, **kwargs)
    # The cheaper test of tracing, and the engines trace in no other way.
    if not is_dynamo_compiling() and is_host_bound(x, fusion.host_bound):
        passed_on["eager"] += not fusion.is_aside  # or the step has counted this layer
        return fusion.current_function()(fusion.layer, *args, **kwargs)
    return fusion.run(fusion.current_self(), *args, **kwargs)


def is_host_bound(x: Any, token_counts: range) -> bool:
    return isinstance(x, Tensor) and x.ndim > 1 and x.shape[-2] in token_counts and is_launched_by_the_host(x)


def is_launched_by_the_host(x: Tensor) -> bool:
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


def forward_function(layer: nn.Module, method: str = "forward") -> Any:
    """The function that gets the layer as `self`. vLLM binds one of its own to the layers of a transformers model."""
    if getattr(bound := getattr(layer, method), "__self__", None) is not layer:
        raise Unsupported(f"its {method} has been replaced")
    return bound.__func__
