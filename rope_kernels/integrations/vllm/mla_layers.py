"""Finds the MLA layers by their classes' names, so that no model is imported for it."""

import importlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.plugin import Fuser
from rope_kernels.integrations.vllm import plugin
from rope_kernels.integrations.vllm.releases import MLA_LAYERS, OWN_PRODUCTS


def fusers() -> Iterator[Fuser]:
    yield Fuser(lambda module: _part(module) in plugin.installed, _fuse)
    if "projections" in plugin.installed:
        yield Fuser(lambda module: bool(_why_no_projection(module)), _leave)


def _fuse(layer: nn.Module) -> Any:
    return importlib.import_module(f"{__package__}.{_part(layer)}").fuse(layer)


def _leave(linear: nn.Module) -> None:
    raise Unsupported(_why_no_projection(linear))


def _why_no_projection(module: nn.Module) -> str | None:
    if getattr(module, "_use_min_latency_gemm", False):
        return "vLLM has a GEMM of its own for it"
    return OWN_PRODUCTS.get(type(module).__name__)


def _part(module: nn.Module) -> str | None:
    """The part of the plugin that serves the nearest of its classes."""
    names = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(module).__mro__)
    return next((MLA_LAYERS[name] for name in names if name in MLA_LAYERS), None)
