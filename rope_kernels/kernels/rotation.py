"""Turns pairs of FP32 values, with every product and FMA spelled out so that the bits are fixed."""

from collections.abc import Sequence

from cutlass import Float32
from cutlass.cute.math import fma

from rope_kernels.spec import Rotation


def rotate(rotation: Rotation, cell: Sequence[Float32], angles: Sequence[tuple[Float32, Float32]]) -> list[Float32]:
    rotated = list(cell)
    for pair, (cos, sin) in enumerate(angles):
        first, second = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + len(angles))
        a, b, sin = cell[first], cell[second], -sin if rotation.inverse else sin
        rotated[first] = fma(-b, sin, a * cos) if rotation.fma_order == "sin" else fma(a, cos, -(b * sin))
        rotated[second] = fma(b, cos, a * sin) if rotation.fma_order == "cos" else fma(a, sin, b * cos)
    return rotated
