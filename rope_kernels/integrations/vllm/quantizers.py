"""The kernels that fuse SiLU with an FP8 quantizer: for a dense MLP, and for the live rows of DeepGEMM's experts."""

from functools import cache

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import activate_quantized
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import VLLM_FLOOR
from rope_kernels.integrations.engines.hooks import HookSet, Swap

STATIC = rk.StaticFP8()

_fp8 = cache(rk.FP8)


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    if not result.is_contiguous():  # or the codes would go to a copy
        raise Unsupported(f"result must be contiguous, got strides {result.stride()}")
    x, out = input.flatten(0, -2), result.flatten(0, -2)
    activate_quantized("silu_and_mul", STATIC, x, out, scale=scale, round_activation=True)


def silu_and_mul_per_block_quant(
    out: Tensor, input: Tensor, scales: Tensor, group: int, scale_ub: Tensor | None = None, transposed: bool = False
) -> None:
    if scale_ub is not None:
        raise Unsupported("no format has an upper bound on its scales")
    quantize = _fp8(group, floor=VLLM_FLOOR, layout="columns" if transposed else "rows")
    activate_quantized("silu_and_mul", quantize, input, out, scales)


def persistent_masked_m_silu_mul_quant(
    input: Tensor, counts: Tensor, y_q: Tensor, y_s: Tensor, use_ue8m0: bool, clamp_limit: float | None = None
) -> None:
    quantize = _fp8(128, power_of_two=use_ue8m0, layout="packed" if y_s.dtype is torch.int32 else "columns")
    if clamp_limit is None:
        activate_quantized("silu_and_mul", quantize, input, y_q, y_s, counts=counts)
    else:
        activate_quantized("silu_and_mul_with_clamp", quantize, input, y_q, y_s, counts=counts, limit=clamp_limit)


HOOKS = HookSet(
    {
        "_C::silu_and_mul_quant(Tensor! result, Tensor input, Tensor scale) -> ()": Swap(silu_and_mul_quant),
        "_C::silu_and_mul_per_block_quant(Tensor! out, Tensor input, Tensor! scales, int group_size, "
        "Tensor? scale_ub=None, bool is_scale_transposed=False) -> ()": Swap(silu_and_mul_per_block_quant),
        "_C::persistent_masked_m_silu_mul_quant(Tensor input, Tensor counts, Tensor! y_q, Tensor! y_s, "
        "bool use_ue8m0, float? clamp_limit=None) -> ()": Swap(persistent_masked_m_silu_mul_quant),
    }
)
