"""Decides exactly whether strided tensors share a byte."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

# The general problem is NP-complete. Views of real buffers take a few steps, and this many take a few milliseconds.
MAX_SEARCH_STEPS = 100_000


class Extent(NamedTuple):
    """The bytes of a tensor relative to its address. Views of the same elements in the same order are equal."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    span: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Extent":
        itemsize = tensor.element_size()
        return cls.coalesce(tensor.shape, [stride * itemsize for stride in tensor.stride()], itemsize)

    @classmethod
    def coalesce(cls, shape: Sequence[int], byte_strides: Sequence[int], itemsize: int) -> "Extent":
        if 0 in shape:
            return cls((0,), (0,), itemsize, 0)
        sizes: list[int] = []
        strides: list[int] = []
        span = itemsize
        for size, stride in zip(shape, byte_strides, strict=True):
            span += (size - 1) * stride
            if size > 1:
                if strides and strides[-1] == size * stride:
                    size *= sizes.pop()
                    strides.pop()
                sizes.append(size)
                strides.append(stride)
        return cls(tuple(sizes), tuple(strides), itemsize, span)


@lru_cache(maxsize=4096)
def overlaps(first: Extent, second: Extent, distance: int) -> bool:
    """Whether they share a byte when `second` starts `distance` bytes after `first`."""
    origin = 1 << 60
    try:
        return np.shares_memory(_array(first, origin), _array(second, origin + distance), MAX_SEARCH_STEPS)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(extent: Extent) -> bool:
    """Two indices first differ on some axis, so compare each axis's first slice with the rest of it."""
    sizes, strides, itemsize, span = extent
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        inner = Extent.coalesce(sizes[axis + 1 :], strides[axis + 1 :], itemsize)
        if span and stride < inner.span:
            rest = Extent.coalesce((size - 1, *inner.sizes), (stride, *inner.strides), itemsize)
            if overlaps(inner, rest, stride):
                return True
    return False


class Aliasing:
    """The rule that an output is exactly its own input, or shares no element with any other argument.

    Args:
        names: Each argument's name.
        extents: Each argument's extent, or None if it is not given.
        outputs: For each output's place, the place of the input that it may replace, or None.
    """

    def __init__(
        self, names: Sequence[str], extents: Sequence[Extent | None], outputs: Mapping[int, int | None]
    ) -> None:
        self._names = names
        given = {place: extent for place, extent in enumerate(extents) if extent and extent.span}
        self._pairs = []
        self._replacing = []
        for output, source in outputs.items():
            if output not in given:
                continue
            if overlaps_itself(given[output]):
                raise ValueError(f"{names[output]} must not overlap itself, got byte strides {given[output].strides}")
            for other, extent in given.items():
                if other not in outputs or other < output:
                    may_replace = other == source and extent == given[output]
                    self._pairs.append((output, given[output], other, extent, may_replace))
            if source is not None:
                self._replacing.append((output, source))

    def check(self, addresses: Sequence[int]) -> bool:
        """Raise if the rule is broken. Return whether every output that can be in place is."""
        for output, written, other, extent, may_replace in self._pairs:
            distance = addresses[other] - addresses[output]
            if not -extent.span < distance < written.span or (may_replace and distance == 0):
                continue
            if overlaps(written, extent, distance):
                raise ValueError(
                    f"{self._names[output]} overlaps {self._names[other]}: an output must be exactly its own input, "
                    "or share no element with any other argument"
                )
        return all(addresses[output] == addresses[source] for output, source in self._replacing)


def _array(extent: Extent, address: int) -> Any:
    """An array for NumPy's solver to reason about. Nothing ever reads it."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{extent.itemsize}",
        "shape": extent.sizes,
        "strides": extent.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
