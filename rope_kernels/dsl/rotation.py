"""Rotates pairs of FP32 values. Every product and FMA is explicit, so that the bits are fixed."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32
from cutlass.cute.math import fma

from rope_kernels.spec import Rotation


class CosSin(NamedTuple):
    """The cosine and sine for a pair's first result, and for its second. Only per-channel tables make them differ."""

    cos: Float32
    sin: Float32
    second_cos: Float32
    second_sin: Float32


def pair_places(rotation: Rotation, pairs: int) -> list[tuple[int, int]]:
    """Where in a cell each of its pairs lies."""
    return [(2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + pairs) for pair in range(pairs)]


def rotate(rotation: Rotation, cell: Sequence[Float32], angles: Sequence[CosSin]) -> list[Float32]:
    rotated, order = list(cell), rotation.fma_order
    for (first, second), (c, s, c2, s2) in zip(pair_places(rotation, len(angles)), angles, strict=True):
        a, b = cell[first], cell[second]
        if rotation.inverse:  # the transpose
            s, s2 = -s2, -s
        rotated[first] = fma(-b, s, a * c) if order == "sin" else fma(a, c, -(b * s))
        rotated[second] = fma(b, c2, a * s2) if order == "cos" else fma(a, s2, b * c2)
    return rotated
