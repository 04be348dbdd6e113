"""Tells which of a model's layers run the same code with the same settings, whatever their weights hold."""

from collections.abc import Hashable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

# A layer's place in its model, and its parts, which have outlines of their own.
_SKIPPED = {"prefix", "layer_name", "layer_idx", "layer_id", "_modules"}
_PLAIN = NoneType, int, float, str, Enum, type, ModuleType, FunctionType, BuiltinFunctionType, torch.dtype, torch.device


def kind_of(layer: nn.Module, *more: Any) -> Hashable:
    """The classes, settings, hooks and tensor layouts of a layer, of all its parts, and of `more`."""
    return tuple(_outline(each, 2) for each in (*layer.named_modules(remove_duplicate=False), *more))


def _outline(value: Any, depth: int) -> Any:
    """With `depth` levels of attributes, which reaches a part's backend and its quantization method."""
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):  # as torch.compile makes one for each layer
        return value.__code__, _outline(value.__wrapped__, depth)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, partial):
        return _outline((value.func, value.args, value.keywords), depth)
    if isinstance(value, dict):
        return tuple((key, _outline(each, depth)) for key, each in value.items() if key not in _SKIPPED)
    if isinstance(value, list | tuple):
        return tuple(_outline(each, depth) for each in value)
    return type(value), depth and _outline(getattr(value, "__dict__", None), depth - 1)
