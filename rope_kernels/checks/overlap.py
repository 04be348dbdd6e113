"""Decides exactly whether strided tensors share a byte: by a few comparisons in the usual cases, else by search."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from rope_kernels.checks.errors import ShapeError
from rope_kernels.checks.symbols import all_of, any_of, concrete, opaque_call
from rope_kernels.checks.views import Axes, View, coalesced
from rope_kernels.spec import Index

# The general problem is NP-complete. Views of real buffers take a few steps, and this many take a few milliseconds.
MAX_SEARCH_STEPS = 100_000


def require_separate(views: Mapping[str, View], outputs: Mapping[str, Sequence[str]]) -> None:
    """Raise unless each output is exactly an input that it may replace, or overlaps no other argument.

    Args:
        outputs: For each output's name, the names of the inputs that it may replace.
    """
    others = {name: view for name, view in views.items() if view.end is not None and name not in outputs}
    settled: set[str] = set()
    for name, replaced in outputs.items():
        out = views.get(name)
        if out is None or out.end is None:
            continue
        if not is_injective(out.axes, out.dtype.itemsize):
            raise ShapeError(f"{name} must not overlap itself, got {out.layout}")
        same = [source for source in replaced if source in others.keys() - settled and is_same(out, others[source])]
        # An input that is written in place has been compared with the other inputs already.
        skipped = {*same, *settled} if same else set()
        for other_name, other in others.items():
            if other_name not in skipped and not are_apart(out, other):
                rule = "an output must be exactly its own input, or" if replaced else "this output must"
                raise ShapeError(f"{name} overlaps {other_name}: {rule} share no element with any other argument")
        settled.update(same)
        if not same:
            others[name] = out


def is_same(first: View, second: View) -> bool:
    """Whether two views are the same elements in the same order."""
    if first.dtype.itemsize != second.dtype.itemsize or first.address != second.address:
        return False
    return first.axes == second.axes or coalesced(first.axes) == coalesced(second.axes)


def are_apart(first: View, second: View) -> Index:
    def reasons() -> Iterator[Index]:
        yield first.end <= second.address
        yield second.end <= first.address
        yield from _interleavings(first, second)
        distance, itemsizes = second.address - first.address, (first.dtype.itemsize, second.dtype.itemsize)
        yield opaque_call(share_no_byte, first.axes, second.axes, itemsizes, distance)

    return any_of(reasons())


def is_injective(axes: Axes, itemsize: int) -> Index:
    """Whether no two elements share a byte."""

    def reasons() -> Iterator[Index]:
        span, nested = itemsize, []
        for size, stride in sorted(axes, key=lambda axis: concrete(axis[::-1])):
            nested.append(any_of([stride >= span, size == 1]))
            span = span + (size - 1) * stride
        yield all_of(nested)
        yield opaque_call(_search_itself, axes, itemsize)

    return any_of(reasons())


def share_no_byte(first: Axes, second: Axes, itemsizes: tuple[int, int], distance: int) -> bool:
    """Whether two layouts are disjoint, by search, when `second` starts `distance` bytes after `first`."""
    origin = 1 << 60
    arrays = _array(first, itemsizes[0], origin), _array(second, itemsizes[1], origin + distance)
    try:
        return not np.shares_memory(*arrays, MAX_SEARCH_STEPS)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return False


def _interleavings(first: View, second: View) -> Iterator[Index]:
    """Conditions under which two views interleave without touching, as those of packed QKV or of one cache do."""
    common = set(concrete(second.strides))
    for period in sorted(first.strides, key=concrete, reverse=True):
        if concrete(period) in common and concrete(period) > first.dtype.itemsize:
            repeats, widths = [period > 0], []
            for view in (first, second):
                inner = [axis for axis in view.axes if concrete(axis[1]) < concrete(period)]
                widths.append(view.dtype.itemsize + sum((size - 1) * stride for size, stride in inner))
                repeats += [stride % period == 0 for stride in view.strides if concrete(stride) >= concrete(period)]
            phase = (second.address - first.address) % period
            yield all_of([*repeats, phase >= widths[0], phase <= period - widths[1]])


def _search_itself(axes: Axes, itemsize: int) -> bool:
    """Whether a layout has no overlap, by comparing each axis's first slice with the rest of that axis."""
    return all(
        share_no_byte(axes[place + 1 :], ((size - 1, stride), *axes[place + 1 :]), (itemsize, itemsize), stride)
        for place, (size, stride) in enumerate(axes)
    )


def _array(axes: Axes, itemsize: int, address: int) -> Any:
    """An array for NumPy's solver to reason about. Nothing ever reads it."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{itemsize}",
        "shape": tuple(size for size, _ in axes),
        "strides": tuple(stride for _, stride in axes),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
