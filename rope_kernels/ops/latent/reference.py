"""The latent op in plain PyTorch."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_kernels.ops.fused.reference import quantized, rms_norm, without_padding, write_cache
from rope_kernels.ops.indexer import reference as indexer
from rope_kernels.ops.latent.spec import LatentSpec, PackedRow
from rope_kernels.ops.pages import write_split_pages
from rope_kernels.ops.rope.reference import TokenAngles, as_heads, rotated, token_angles
from rope_kernels.quantization.arithmetic import encode
from rope_kernels.quantization.codes import to_fp8
from rope_kernels.spec import DType, Norm


def run(spec: LatentSpec, tensors: Any) -> None:
    if spec.indexer:
        indexer.run(spec.indexer, tensors)
    slots, ratio = without_padding(tensors.slots, spec.padding_slot), spec.compress_ratio
    if ratio > 1:
        within = tensors.positions % ratio
        slots = slots.masked_fill(within[: len(slots)] != ratio - 1, -1)
        tensors = SimpleNamespace(**vars(tensors) | {"positions": tensors.positions - within})
    angles = token_angles(spec, tensors) if spec.rotate else None
    if spec.q_heads:
        _write_q(spec, tensors, angles)

    row = torch.cat([part.flatten(1) for part in (tensors.latent, tensors.k_pe) if part is not None], dim=1)[:, None]
    row = _turned(spec, row, spec.normed_width * bool(spec.norm), spec.rms_norm, tensors.weight, angles)
    for out, y in zip((tensors.latent_out, tensors.k_pe_out), row.tensor_split([spec.latent_dim], 2), strict=True):
        if out is not None:
            out.copy_(y.view(out.shape))
    if isinstance(spec.cache, PackedRow):
        _write_packed(spec.cache, tensors.cache, row[:, 0], slots)
    else:
        write_cache(
            tensors.cache, _stored(row, spec.cache, tensors.cache_scale, spec.reciprocal_cache_scale)[:, 0], slots
        )


def _write_q(spec: LatentSpec, tensors: Any, angles: TokenAngles | None) -> None:
    parts = [part.reshape(len(part), spec.q_heads, -1) for part in (tensors.q_nope, tensors.q_pe) if part is not None]
    q = _turned(spec, torch.cat(parts, dim=2), spec.q_head_dim * spec.q_norm, spec.q_rms_norm, None, angles)
    out = as_heads(tensors.q_out, spec.q_head_dim)
    out[:, : spec.q_heads] = _stored(q, spec.q_dtype, tensors.q_scale, spec.reciprocal_q_scale)
    out[:, spec.q_heads :].zero_()


def _turned(
    spec: LatentSpec, heads: Tensor, normed_width: int, norm: Norm, weight: Tensor | None, angles: TokenAngles | None
) -> Tensor:
    """Normalize the first channels of each head and rotate the last, with one rounding."""
    dtype, start = heads.dtype, heads.shape[2] - spec.rotation.rotary_dim
    if normed_width:
        heads = torch.cat([rms_norm(heads[..., :normed_width], norm, weight), heads[..., normed_width:].float()], dim=2)
    return torch.cat([heads[..., :start].to(dtype), rotated(heads[..., start:], spec.rotation, angles, dtype)], dim=2)


def _stored(heads: Tensor, dtype: DType, scale: Tensor | None, is_reciprocal: bool) -> Tensor:
    if scale is not None and is_reciprocal:
        return to_fp8(heads.float() * scale.reshape(()))
    return quantized(heads, dtype, scale)


def _write_packed(row_format: PackedRow, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    values, plain = rows.tensor_split([rows.shape[1] - row_format.plain_dim], dim=1)
    codes, stored = encode(row_format.quantizer, values, rows.new_ones(1, dtype=torch.float32))
    assert stored is not None
    codes, scales, plain = (
        part.flatten().view(torch.uint8).view(len(rows), part[0].nbytes) for part in (codes, stored, plain)
    )
    if row_format.scales_last:
        scales = torch.nn.functional.pad(scales, (0, row_format.scale_bytes - scales.shape[1]))
        write_split_pages(cache, torch.cat([codes, plain], dim=1), scales, slots)
    else:
        write_cache(cache, torch.cat([codes, scales, plain], dim=1), slots)
