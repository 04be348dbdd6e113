"""RMSNorm of a head whose cells are spread over several threads."""

from collections.abc import Callable

from cutlass import Float32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.heads import Cell
from rope_kernels.dsl.select import Condition, where
from rope_kernels.spec import Norm

HeadSum = Callable[[Float32], Float32]  # an all-reduce over a head's threads


def normalize(
    norm: Norm, head_sum: HeadSum, inverse_width: Float32, cells: list[Cell], weights: list[Cell], is_qk: Condition
) -> list[list[Float32]]:
    """The unrounded values of this thread's cells, normalized if their tensor is."""
    head = [floats(cell.values) for cell in cells]
    if not (norm.of_qk or norm.of_v):
        return head
    # Explicit FMAs in a fixed order, so that every tiling gives the same bits.
    sums = [Float32(0.0), Float32(0.0)]
    for place, value in enumerate(value for cell in head for value in cell):
        sums[place % 2] = fma(value, value, sums[place % 2])
    total = head_sum(sums[0] + sums[1])
    scale = cute.math.rsqrt(fma(total, inverse_width, Float32(norm.eps)), approx=True)
    if not norm.of_qk:
        scale = where(is_qk, Float32(1.0), scale)
    head = [[value * scale for value in cell] for cell in head]
    for cell, weight in zip(head, weights, strict=False):
        for place, factor in enumerate(floats(weight.values)):
            factor = factor + norm.weight_offset if norm.weight_offset else factor
            cell[place] = cell[place] * (where(is_qk, factor, Float32(1.0)) if norm.of_v else factor)
    return head
