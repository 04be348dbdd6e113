"""Reads how SGLang multiplies by an FP8 layer. Such a layer takes a quantized input as a tuple."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.quantization import fp8_utils
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import FP8, GROUPS, Gemm, Operand, Weights, fp8_gemm
from rope_kernels.integrations.sglang.releases import FP8_BLOCK_GEMM, FP8_METHODS, OTHER_FP8_KERNELS
from rope_kernels.ops.projection.spec import SCALE_BLOCK

BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


def find_gemm(layer: Any, device: torch.device) -> Gemm:
    """That of a quantized layer, or why it keeps SGLang's code."""
    method: Any = getattr(layer, "scheme", None) or layer.quant_method
    if type(method).__name__ not in FP8_METHODS:
        raise Unsupported(f"it runs {type(method).__name__}")
    if flag := next((flag for flag in OTHER_FP8_KERNELS if getattr(method, flag, False)), None):
        raise Unsupported(f"its FP8 method has {flag} set")
    dtype = layer.params_dtype
    if not method.weight_block_size:
        x_format = rk.FP8(None) if getattr(layer, "input_scale", None) is None else rk.StaticFP8()
        return fp8_gemm(layer, device, dtype, "apply_fp8_linear", partial(_multiply, dtype), x_format)
    kernel = method.w8a8_block_fp8_linear
    name = getattr(kernel, "__name__", str(kernel))
    if (list(method.weight_block_size), name, dtype) != (BLOCK, FP8_BLOCK_GEMM, torch.bfloat16):
        raise Unsupported(f"it runs {name} on blocks of {method.weight_block_size}, to {dtype}")
    return fp8_gemm(layer, device, dtype, name, partial(_multiply_blocks, kernel), GROUPS)


def as_operand(x: Any, gemm: Gemm) -> Operand | None:
    """A layer's input, if our launches can read it."""
    if isinstance(x, Operand):
        return x
    if isinstance(x, Tensor):
        return Operand(x) if x.ndim == 2 and x.dtype == gemm.dtype else None
    if not (isinstance(x, tuple) and x[0].dtype == FP8 and x[0].ndim == 2 and gemm.x_format):
        return None
    codes, scale, *dtype = x
    if gemm.weight_format == "fp8_block":
        is_ours = scale.shape == (len(codes), gemm.columns // SCALE_BLOCK) and scale.stride(0) == 1
    else:
        is_ours = scale.numel() == 1 if gemm.is_static else scale.shape == (len(codes), 1)
    is_ours &= scale.dtype == torch.float32 and (dtype or [torch.bfloat16]) == [gemm.dtype]
    return Operand(codes, scale, gemm.x_format) if is_ours else None


def as_input(x: Operand, gemm: Gemm) -> Any:
    """An operand in the layer's own format, as SGLang's code takes it."""
    return x.values if x.format is None else (x.values, x.scale, gemm.dtype)


def _multiply(dtype: torch.dtype, x: Operand, weights: Weights) -> Tensor:
    operands = {"weight": weights.weight, "weight_scale": weights.weight_scale, "bias": weights.bias}
    product: Tensor = fp8_utils.apply_fp8_linear(
        input=x.values, input_scale=x.scale, **operands, use_per_token_if_dynamic=True, pre_quant_output_dtype=dtype
    )
    return product


def _multiply_blocks(kernel: Any, x: Operand, weights: Weights) -> Tensor:
    operands = {"weight": weights.weight, "weight_scale": weights.weight_scale, "bias": weights.bias}
    product: Tensor = kernel(input=x.values, input_scale=x.scale, block_size=BLOCK, **operands)
    return product
