"""The latent op in plain PyTorch."""

from typing import Any

import torch

from rope_kernels.ops.fused.reference import quantized, rms_norm, without_padding, write_cache
from rope_kernels.ops.latent.spec import LatentSpec, PackedRow
from rope_kernels.ops.rope.reference import TokenAngles, as_heads, rotate_into, token_angles
from rope_kernels.quantization.arithmetic import encode


def run(spec: LatentSpec, tensors: Any) -> None:
    angles = token_angles(spec, tensors) if spec.rotate else None
    if spec.q_heads:
        parts = [as_heads(tensors.q_nope, spec.nope_dim)] if spec.nope_dim else []
        q = torch.cat([*parts, _rotated(spec, as_heads(tensors.q_pe, spec.rotation.rotary_dim), angles)], dim=2)
        as_heads(tensors.q_out, q.shape[2]).copy_(quantized(q, spec.q_dtype, tensors.q_scale))

    row = torch.cat([tensors.latent.flatten(1), tensors.k_pe.flatten(1)], dim=1)[:, None]
    dtype = row.dtype
    if spec.norm:
        normed = rms_norm(row[..., : spec.normed_width], spec.rms_norm, tensors.weight)
        row = torch.cat([normed, row[..., spec.normed_width :].float()], dim=2)
    latent, k_pe = row[..., : spec.latent_dim].to(dtype), _rotated(spec, row[..., spec.latent_dim :], angles, dtype)
    for out, y in ((tensors.latent_out, latent), (tensors.k_pe_out, k_pe)):
        if out is not None:
            out.copy_(y.view(out.shape))

    slots = without_padding(tensors.slots, spec.padding_slot)
    if isinstance(spec.cache, PackedRow):
        _write_packed(spec.cache, tensors.cache, latent[:, 0], k_pe[:, 0], slots)
    else:
        rows = quantized(torch.cat([latent, k_pe], dim=2), spec.cache, tensors.cache_scale)
        write_cache(tensors.cache, rows[:, 0], slots)


def _rotated(
    spec: LatentSpec, x: torch.Tensor, angles: TokenAngles | None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    result = x.to(dtype or x.dtype, memory_format=torch.contiguous_format, copy=True)
    if angles is not None:
        rotate_into(result, x, spec.rotation, angles)
    return result


def _write_packed(
    row_format: PackedRow, cache: torch.Tensor, latent: torch.Tensor, k_pe: torch.Tensor, slots: torch.Tensor
) -> None:
    codes, stored = encode(row_format.quantizer, latent, None)
    assert stored is not None
    codes, scales, k_pe = (part.contiguous().view(torch.uint8) for part in (codes, stored, k_pe))
    if not row_format.scales_last:
        write_cache(cache, torch.cat([codes, scales, k_pe], dim=1), slots)
        return
    page_size, scales = cache.shape[1], torch.nn.functional.pad(scales, (0, row_format.scale_bytes - scales.shape[1]))
    regions = cache.flatten(1).split([page_size * row_format.pitch, page_size * row_format.scale_bytes], dim=1)
    for region, rows in zip(regions, (torch.cat([codes, k_pe], dim=1), scales), strict=True):
        write_cache(region.unflatten(1, (page_size, rows.shape[1])), rows, slots)
