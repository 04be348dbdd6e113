"""From FP32 values to FP8 codes."""

from collections.abc import Sequence

from cutlass import Float8E4M3FN, Float32, Int16, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.fragments import Fragment


def quantize_into(target: Fragment, values: Sequence[Float32], scale: Float32) -> None:
    """Divide by the scale, and round to the target's FP8 type, to nearest even and saturating."""
    name, beyond_range = ("e4m3", 2.0**9) if target.element_type is Float8E4M3FN else ("e5m2", 2.0**16)
    quotients, pairs = _divide(values, scale, beyond_range), cute.recast_tensor(target, Int16)
    for index in range(len(values) // 2):
        pairs[index] = cute.arch.inline_ptx(
            f"cvt.rn.satfinite.{name}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};",
            write_only_types=[Int16],
            read_only_args=[quotients[2 * index + 1], quotients[2 * index]],
        )


def _divide(values: Sequence[Float32], scale: Float32, beyond_range: float) -> list[Float32]:
    """The correctly rounded quotients from one reciprocal (Markstein's correction), where FP8 can tell them apart."""
    reciprocal, bound = cute.math.rcp(scale), scale * beyond_range
    quotients = []
    for value in values:
        # Past the bound everything saturates, and an infinity would turn the correction into NaN.
        bounded = cute.arch.fmin(value, bound, abs=True, nan=True)
        estimate = bounded * reciprocal
        quotients.append(fma(-fma(estimate, scale, -bounded), reciprocal, estimate))
    return quotients
