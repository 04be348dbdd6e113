"""The kernels that join Q and write the latent cache, in the `trtllm_mla` and `cutedsl_mla` backends. No RoPE."""

from typing import Any

import torch
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import STATIC, cache_latent, pages_of, unit_scale

FUNCTION = "sglang.kernels.ops.attention.set_mla_kv_concat_q.set_mla_kv_concat_q"
IN_FP8 = f"{FUNCTION}_fp8"


def set_mla_kv_concat_q(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    q_nope: Tensor,
    q_rope: Tensor,
    num_warps: int = 0,
) -> Tensor:
    return _write(kv_buffer, loc, cache_k_nope, cache_k_rope, q_nope, q_rope, q_nope.dtype)


def set_mla_kv_concat_q_fp8(
    kv_buffer: Tensor,
    loc: Tensor,
    cache_k_nope: Tensor,
    cache_k_rope: Tensor,
    q_nope: Tensor,
    q_rope: Tensor,
    num_warps: int = 0,
    dcp_world_size: int = 1,
    dcp_rank: int = 0,
) -> Tensor:
    if (dcp_world_size, dcp_rank) != (1, 0):
        raise Unsupported(f"the slots must all be this rank's, got rank {dcp_rank} of {dcp_world_size}")
    one = unit_scale(q_nope.device)
    scaling = {"cache_format": STATIC, "cache_scale": one, "q_scale": one}
    return _write(kv_buffer, loc, cache_k_nope, cache_k_rope, q_nope, q_rope, torch.float8_e4m3fn, **scaling)


def _write(
    rows: Tensor,
    slots: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    q_dtype: torch.dtype,
    **scaling: Any,
) -> Tensor:
    """Unlike the pool's own write, these kernels treat slot 0 as any other."""
    if rows.shape[-1] != latent.shape[-1] + k_pe.shape[-1]:
        raise Unsupported(f"the rows must have no padding, got {rows.shape[-1]} columns")
    pages = pages_of(1, rows[:, None] if rows.dim() == 2 else rows)
    q_out = q_nope.new_empty(*q_nope.shape[:-1], q_nope.shape[-1] + q_pe.shape[-1], dtype=q_dtype)
    cache_latent(latent, k_pe, pages, slots, q_pe=q_pe, q_nope=q_nope, q_out=q_out, **scaling)
    return q_out


HOOKS = HookSet(
    {
        FUNCTION: Swap(set_mla_kv_concat_q, when=get_is_capture_mode),
        IN_FP8: Swap(set_mla_kv_concat_q_fp8, when=get_is_capture_mode),
    }
)
