"""The fused op in plain PyTorch."""

from typing import Any

import torch

from rope_kernels.dtypes import TORCH_TYPES
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.ops.rope.reference import as_heads, rotate_into, token_angles
from rope_kernels.quantization.arithmetic import divide
from rope_kernels.quantization.codes import to_fp8
from rope_kernels.spec import DType, Norm


def run(spec: FusedSpec, tensors: Any) -> None:
    head_dim = spec.rotation.head_dim
    angles = token_angles(spec, tensors) if spec.rotation.rotary_dim else None

    def norm_and_rotate(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        x = as_heads(x, head_dim)
        values = rms_norm(x, spec.norm, weight) if spec.norm.of_qk else x
        result = values.to(x.dtype, copy=True)
        if angles is not None:
            rotate_into(result, values, spec.rotation, angles)
        return result

    q = as_heads(tensors.q, head_dim)
    if spec.q_gate:
        as_heads(tensors.gate_out, head_dim).copy_(q[:, 1::2])
        q = q[:, ::2]
    q = quantized(norm_and_rotate(q, tensors.q_weight), spec.q_dtype, tensors.q_scale)
    as_heads(tensors.q_out, head_dim).copy_(q)
    if tensors.k is None:
        return
    k = norm_and_rotate(tensors.k, tensors.k_weight)
    if tensors.k_out is not None:
        as_heads(tensors.k_out, head_dim).copy_(k)
    if not spec.reads_v:
        return
    v = as_heads(tensors.v, spec.v_head_dim)
    v = rms_norm(v, spec.norm, None).to(v.dtype) if spec.norm.of_v else v
    v = v if spec.v_multiplier == 1 else (v.float() * spec.v_multiplier).to(v.dtype)
    if spec.v_out:
        as_heads(tensors.v_out, spec.v_head_dim).copy_(v)
    if spec.cache_dtype:
        slots = without_padding(tensors.slots, spec.padding_slot)
        write_cache(tensors.k_cache, quantized(k, spec.cache_dtype, tensors.k_scale), slots)
        write_cache(tensors.v_cache, quantized(v, spec.cache_dtype, tensors.v_scale), slots)


def rms_norm(x: torch.Tensor, norm: Norm, weight: torch.Tensor | None) -> torch.Tensor:
    """The unrounded FP32 norm of each head."""
    x = x.float()
    normed = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps)
    if weight is None:
        return normed
    return normed * (weight.float() + norm.weight_offset if norm.weight_offset else weight.float())


def quantized(heads: torch.Tensor, dtype: DType, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return heads
    by_head = scale.reshape(-1, 1).repeat_interleave(heads.shape[1] // scale.numel(), dim=0)
    return to_fp8(divide(heads.float(), by_head), TORCH_TYPES[dtype])


def without_padding(slots: torch.Tensor, padding_slot: int | None) -> torch.Tensor:
    """The slots, with -1 in the place of `padding_slot`."""
    return slots if padding_slot is None else slots.masked_fill(slots.long() == padding_slot, -1)


def write_cache(cache: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor) -> None:
    pages, page_size = cache.shape[:2]
    slots = slots.long()
    kept = (slots >= 0) & (slots < pages * page_size)
    # As integers, since torch cannot index FP8 tensors on every device.
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[cache.element_size()]
    cache.view(bits)[slots[kept] // page_size, slots[kept] % page_size] = rows.view(bits)[: len(slots)][kept]
