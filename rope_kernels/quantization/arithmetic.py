"""Quantizes in plain PyTorch, bit for bit as the kernels do. docs/quantization.md has the formulas."""

import torch
from torch import Tensor

from rope_kernels.quantization import codes as small
from rope_kernels.spec import E4M3_NAN, LEAST_SCALE, Quantizer


def encode(quantizer: Quantizer, y: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The codes of `[..., M, W]` values, and their `[..., M, G]` scales as FP32 values or as bytes."""
    if quantizer.kind == "static":
        return small.to_fp8(divide(y.float(), _by_expert(scale, y))), None
    groups = y.float().unflatten(-1, (-1, quantizer.group or y.shape[-1]))
    largest = groups.abs().amax(dim=-1)
    if quantizer.kind == "nvfp4":
        wanted = divide(largest, quantizer.limit * _by_expert(scale, y)).clamp(min=2.0**-9)
        stored = torch.where(largest.isfinite(), small.to_fp8(wanted).view(torch.uint8), E4M3_NAN)
        return small.to_e2m1(divide(groups, code_values(quantizer, stored, scale)[..., None]).flatten(-2)), stored
    # On CUDA torch divides by a Python number through its reciprocal, so the divisor is a tensor.
    limit = largest.new_full((), quantizer.limit)
    steps = torch.where(largest.isfinite(), largest.clamp(min=quantizer.floor) / limit, torch.inf)
    if quantizer.power_of_two:
        steps = small.next_power_of_two(steps)
    quotients = (groups * steps.reciprocal()[..., None]).flatten(-2)
    codes = small.to_e2m1(quotients) if quantizer.is_fp4 else small.to_fp8(quotients)
    return codes, small.to_ue8m0(steps) if quantizer.has_byte_scales else steps


def decode(quantizer: Quantizer, codes: Tensor, stored: Tensor | None, scale: Tensor | None) -> Tensor:
    """The FP32 values of what `encode` returns."""
    values = small.from_e2m1(codes) if quantizer.is_fp4 else codes.float()
    if stored is None:
        return values * _by_expert(scale, values)
    steps = code_values(quantizer, stored, scale)
    steps = torch.where(steps.isinf(), torch.nan, steps)
    return (torch.unflatten(values, -1, (stored.shape[-1], -1)) * steps[..., None]).flatten(-2)


def divide(values: Tensor, scale: Tensor) -> Tensor:
    """`values / scale` for a caller's scale, where a scale of 0 counts as `LEAST_SCALE`."""
    return values / torch.where(scale == 0, LEAST_SCALE, scale)


def code_values(quantizer: Quantizer, stored: Tensor, scale: Tensor | None) -> Tensor:
    """What a code of 1 stands for in each group."""
    if quantizer.kind == "nvfp4":
        return stored.view(torch.float8_e4m3fn).float() * _by_expert(scale, stored)
    return small.from_ue8m0(stored) if quantizer.has_byte_scales else stored


def _by_expert(scale: Tensor | None, like: Tensor) -> Tensor:
    assert scale is not None
    return scale.reshape(-1, *[1] * (like.dim() - 1))
