"""Reads how vLLM multiplies by an FP8 layer."""

from typing import Any, cast

import torch
from torch import Tensor
from vllm.utils import deep_gemm

import rope_kernels as rk
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import VLLM_FLOOR, Gemm, Operand, Weights, fp8_gemm
from rope_kernels.integrations.vllm.releases import FP8_KERNELS, SCHEME_METHODS
from rope_kernels.ops.projection.spec import SCALE_BLOCK


def find_gemm(layer: Any, device: torch.device) -> Gemm:
    """That of a quantized layer, or why it keeps vLLM's code."""
    owner = layer.scheme if type(layer.quant_method).__name__ in SCHEME_METHODS else layer.quant_method
    kernel: Any = getattr(owner, "fp8_linear", None) or getattr(owner, "kernel", None)
    if (library := FP8_KERNELS.get(type(kernel).__name__)) is None:
        raise Unsupported(f"it runs {type(kernel or owner).__name__}")
    if getattr(layer, "input_scale_ub", None) is not None:
        raise Unsupported("its input's scales have an upper bound")
    kernel = getattr(kernel, "fallback", kernel)  # of FlashInfer's and DeepGEMM's, the one that takes codes
    multiply = {"CUTLASS": _by_cutlass, "CUTLASS blocks": _by_cutlass_in_blocks, "DeepGEMM": _by_deep_gemm}[library]
    return fp8_gemm(layer, device, kernel.config.out_dtype, library, multiply, _format(kernel.quant_fp8))


def _format(quantizer: Any) -> rk.Format:
    shape = tuple(quantizer.group_shape)
    if quantizer.static and shape == (-1, -1):
        return rk.StaticFP8()
    if not quantizer.static and shape == (1, -1):
        return rk.FP8(None, floor=VLLM_FLOOR)
    if not quantizer.static and shape == (1, SCALE_BLOCK):
        return rk.FP8(SCALE_BLOCK, power_of_two=bool(quantizer.use_ue8m0), layout="columns")
    raise Unsupported(f"its input has {'static' if quantizer.static else 'dynamic'} scales for groups of {shape}")


# These skip the Python around vLLM's kernels, which would cost a host-bound prefill 10%.


def _by_cutlass(x: Operand, weights: Weights) -> Tensor:
    out = weights.new_product(x)
    torch.ops._C.cutlass_scaled_mm.default(out, x.values, weights.weight, x.scale, weights.weight_scale, weights.bias)
    return out


def _by_cutlass_in_blocks(x: Operand, weights: Weights) -> Tensor:
    out, scale = weights.new_product(x), cast(Tensor, weights.weight_scale)
    torch.ops._C.cutlass_scaled_mm.default(out, x.values, weights.weight.T, x.scale, scale.T, None)
    return out if weights.bias is None else out.add_(weights.bias)


def _by_deep_gemm(x: Operand, weights: Weights) -> Tensor:
    out = weights.new_product(x)
    deep_gemm.fp8_gemm_nt((x.values, x.scale), (weights.weight, weights.weight_scale), out)
    return out if weights.bias is None else out.add_(weights.bias)
