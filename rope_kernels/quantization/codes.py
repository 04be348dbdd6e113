"""The small floating-point types, to and from FP32. Each rounds to nearest even, saturates, and keeps a zero's sign."""

import torch
from torch import Tensor

from rope_kernels.spec import FP32_MANTISSA_BITS


def to_fp8(values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)  # the cast alone overflows to NaN


def to_e2m1(values: Tensor) -> Tensor:
    """FP4 codes, two a byte, with the even channel's in the low nibble."""
    magnitude = values.abs().nan_to_num(nan=torch.inf)
    # The steps are 1/2 up to 2, then 1 up to 4, then 2. Each rule gives the least code within its own range.
    steps = torch.minimum((2 * magnitude).round(), magnitude.round() + 2).minimum((magnitude / 2).round() + 4)
    codes = steps.clamp(max=7).to(torch.uint8) + 8 * values.signbit().to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def from_e2m1(pairs: Tensor) -> Tensor:
    codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(-2)
    steps = (codes % 8).float()
    magnitude = torch.maximum(steps / 2, steps - 2).maximum(2 * (steps - 4))
    return torch.where(codes >= 8, -magnitude, magnitude)


def next_power_of_two(values: Tensor) -> Tensor:
    """Each value rounded up to a power of two. It must be positive and normal, or infinite."""
    mantissa = (1 << FP32_MANTISSA_BITS) - 1
    return ((values.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)


def to_ue8m0(powers: Tensor) -> Tensor:
    return (powers.view(torch.int32) >> FP32_MANTISSA_BITS).to(torch.uint8)


def from_ue8m0(exponents: Tensor) -> Tensor:
    powers = (exponents.int() << FP32_MANTISSA_BITS).view(torch.float32)
    return torch.where(exponents == 0, 2.0**-127, powers)
