"""How three steps of a model's own code become one launch."""

from typing import Any

import torch
from torch import Tensor


class Deferred:
    """Q or K, with the norm and the rotation that it is still owed.

    The model's code passes it on where it would pass their results, and attention does all that is owed at once.
    It is no tensor, so code that needs its values fails, and never reads values that have missed a step.
    """

    def __init__(self, source: Tensor, norm: Any = None, rope: Any = None, positions: Tensor | None = None) -> None:
        self.source, self.norm, self.rope, self.positions = source, norm, rope, positions

    def view(self, *shape: Any) -> "Deferred":
        """A new shape keeps the order of the elements, and attention sets the last one itself."""
        if any(isinstance(size, torch.dtype) for size in shape):
            raise TypeError("Q or K is reinterpreted on its way to attention")
        return self

    reshape = view_as = flatten = contiguous = view


class CheckedParts:
    """The parts of a layer as the plugin found them. A layer in which one is later replaced defers nothing."""

    def __init__(self, layer: Any, *names: str) -> None:
        self._layer, self._parts = layer, [(name, getattr(layer, name, None)) for name in names]

    def unchanged(self) -> bool:
        return all(getattr(self._layer, name, None) is part for name, part in self._parts)


def normed(x: Tensor | Deferred, norm: Any) -> Deferred:
    if isinstance(x, Deferred):
        raise TypeError("the norm is not the first step")
    return Deferred(x, norm)


def rotated(x: Tensor | Deferred, rope: Any, positions: Tensor) -> Deferred:
    if not isinstance(x, Deferred):
        return Deferred(x, None, rope, positions)
    if x.rope is not None:
        raise TypeError("Q or K is rotated twice")
    return Deferred(x.source, x.norm, rope, positions)
