"""The norm and the cache write that surround the rotation in the fused op."""

import torch

from rope_kernels.spec import Norm

FP8_MAX = 448.0


def rms_norm(x: torch.Tensor, norm: Norm, weight: torch.Tensor | None) -> torch.Tensor:
    """The unrounded FP32 norm of each head."""
    x = x.float()
    normed = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps)
    if weight is None:
        return normed
    return normed * (weight.float() + norm.weight_offset if norm.weight_offset else weight.float())


def write_cache(cache: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, scale: torch.Tensor | None) -> None:
    pages, page_size = cache.shape[:2]
    if scale is not None:
        rows = (rows.float() / scale.reshape(1)).clamp(-FP8_MAX, FP8_MAX).to(cache.dtype)
    slots = slots.long()
    kept = (slots >= 0) & (slots < pages * page_size)
    slots = slots[kept]
    # As integers, since torch cannot index FP8 tensors on every device.
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[cache.element_size()]
    cache.view(bits)[slots // page_size, slots % page_size] = rows.view(bits)[kept]
