"""SiLU and SiTU fused with the FP8 quantizer, which `DenseSiluAndMulQuant` and DeepGEMM's masked experts call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from sglang.kernels.ops.quantization.per_token_group_quant import _allocate_outputs
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import activate_quantized
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap

_fp8 = cache(rk.FP8)


def silu_and_mul_quant(
    input: Tensor,
    *outputs: Any,
    fuse_silu_and_mul: bool,
    group_size: int = 128,
    scale_ue8m0: bool = False,
    column_major_scales: bool = False,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    silu_and_mul_mode: str = "legacy",
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The masked SiLU that quantizes. `expected_m` is only a hint, and is ignored."""
    if outputs or others:
        raise Unsupported(f"we allocate the outputs and take no other options, got {', '.join(others) or 'outputs'}")
    if not column_major_scales or silu_and_mul_mode not in ("legacy", "dense"):
        raise Unsupported(f"DeepGEMM's forms alone are served, got {column_major_scales=} and {silu_and_mul_mode=}")
    quantize = _fp8(group_size, power_of_two=scale_ue8m0, layout="packed" if scale_ue8m0 else "columns")
    codes, scales = _allocate_outputs(input, group_size, torch.float8_e4m3fn, scale_ue8m0, True, True)
    rounds = silu_and_mul_mode == "legacy"
    activate_quantized("silu_and_mul", quantize, input, codes, scales, counts=masked_m, round_activation=rounds)
    return codes, scales


def situ_and_mul_masked_post_quant(
    input: Tensor,
    output: Tensor,
    output_scale: Tensor,
    quant_group_size: int,
    masked_m: Tensor,
    beta: float,
    linear_beta: float,
    scale_ue8m0: bool = False,
    topk: int = 8,
    transposed: bool = False,
    swizzle: bool = False,
) -> None:
    """Kimi K3's experts. `topk` only bounds SGLang's grid."""
    if swizzle:
        raise Unsupported("gate and up must be the two halves of a row")
    quantize = _fp8(quant_group_size, power_of_two=scale_ue8m0, layout="packed" if transposed else "rows")
    scales, betas = output_scale.mT if transposed else output_scale, {"beta": beta, "linear_beta": linear_beta}
    activate_quantized("situ_and_mul", quantize, input, output, scales, counts=masked_m, **betas)  # type: ignore[arg-type]


_fused = Swap(silu_and_mul_quant, when=get_is_capture_mode)


def _quantize(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Quantize with SiLU. The same function is SGLang's plain quantizer, and those calls stay its own."""
    return _fused(theirs, *args, **kwargs) if kwargs.get("fuse_silu_and_mul") else theirs(*args, **kwargs)


_MODULE = "sglang.kernels.ops.quantization.per_token_group_quant"
_SITU = "sglang.kernels.ops.moe.kimi_k3_situ_and_mul_quant.situ_and_mul_masked_post_quant"
HOOKS = HookSet(
    {
        f"{_MODULE}.per_token_group_quant": _quantize,
        _SITU: Swap(situ_and_mul_masked_post_quant, when=get_is_capture_mode),
    },
    relies_on=[f"{_MODULE}._allocate_outputs"],
)
