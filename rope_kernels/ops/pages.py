"""Caches whose pages hold all their rows' codes, and then all their scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rope_kernels.checks.errors import LayoutError
from rope_kernels.checks.symbols import any_of
from rope_kernels.checks.tensors import RowPages, Sizes
from rope_kernels.checks.views import Axes, View
from rope_kernels.ops.fused.reference import write_cache
from rope_kernels.spec import Index

FP8_STORAGE = (torch.float8_e4m3fn, torch.uint8)


@dataclass(frozen=True)
class WholePages(RowPages):
    """Each page is one run of bytes. Its rows only give its size, so they need no alignment."""

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        # Two caches of one call need not have the same pages.
        words = super().describe(view, {})
        if all(view.shape) and not any_of([view.strides[1] == self.width, view.shape[1] == 1]):
            raise LayoutError(
                f"{view.name} must have strides (any, {self.width}, 1), since a page keeps its scales after all its "
                f"rows, got {view.layout}"
            )
        return words

    def aligned_axes(self, view: View) -> Axes:
        return view.axes[:1]


def write_split_pages(cache: Tensor, rows: Tensor, scales: Tensor, slots: Tensor) -> None:
    """The torch backend's write of each token's bytes."""
    page_size = cache.shape[1]
    regions = cache.flatten(1).split([page_size * rows.shape[1], page_size * scales.shape[1]], dim=1)
    for region, part in zip(regions, (rows, scales), strict=True):
        write_cache(region.unflatten(1, (page_size, part.shape[1])), part, slots)
