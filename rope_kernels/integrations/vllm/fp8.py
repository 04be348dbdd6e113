"""Reads how vLLM multiplies by an FP8 layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import Gemm, Operand, Weights, fp8_gemm
from rope_kernels.integrations.vllm.releases import FP8_KERNELS
from rope_kernels.ops.projection.spec import SCALE_BLOCK

# vLLM keeps the scale of a token, or of a dense MLP's group, at 1 / (448 · 512) or more.
FLOOR = 1 / 512


def find_gemm(layer: Any, device: torch.device) -> Gemm:
    """That of a quantized layer, or why it keeps vLLM's code."""
    owner = getattr(layer, "scheme", None) or layer.quant_method
    kernel: Any = getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)
    name = type(kernel).__name__
    if name not in FP8_KERNELS:
        raise Unsupported(f"it runs {type(kernel or owner).__name__}")
    if getattr(layer, "input_scale_ub", None) is not None:
        raise Unsupported("its input's scales have an upper bound")
    kernel = getattr(kernel, "fallback", kernel)  # of FlashInfer's and DeepGEMM's, the one that takes codes
    multiply = _multiply_blocks if hasattr(kernel, "apply_block_scaled_mm") else _multiply
    return fp8_gemm(layer, device, kernel.config.out_dtype, name, partial(multiply, kernel), _format(kernel.quant_fp8))


def _format(quantizer: Any) -> rk.Format:
    shape = tuple(quantizer.group_shape)
    if quantizer.static and shape == (-1, -1):
        return rk.StaticFP8()
    if not quantizer.static and shape == (1, -1):
        return rk.FP8(None, floor=FLOOR)
    if not quantizer.static and shape == (1, SCALE_BLOCK):
        return rk.FP8(SCALE_BLOCK, power_of_two=bool(quantizer.use_ue8m0), layout="columns")
    raise Unsupported(f"its input has {'static' if quantizer.static else 'dynamic'} scales for groups of {shape}")


def _multiply(kernel: Any, x: Operand, weights: Weights) -> Tensor:
    operands = {"A": x.values, "As": x.scale, "B": weights.weight, "Bs": weights.weight_scale, "bias": weights.bias}
    shape = [x.values.shape[0], weights.weight.shape[1]]
    product: Tensor = kernel.apply_scaled_mm(**operands, out_dtype=kernel.config.out_dtype, output_shape=shape)
    return product


def _multiply_blocks(kernel: Any, x: Operand, weights: Weights) -> Tensor:
    product: Tensor = kernel.apply_block_scaled_mm(A=x.values, B=weights.weight, As=x.scale, Bs=weights.weight_scale)
    return product if weights.bias is None else product.add_(weights.bias)
