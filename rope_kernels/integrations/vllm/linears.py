"""Decides which linear layers a projection can serve, and swaps their GEMM."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm.config import CompilationMode
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from rope_kernels.integrations.engines import settings
from rope_kernels.integrations.engines.deferred import multiplied
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import FP8, Gemm, Operand, plain_gemm
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.projections import ENCODER_NAMES, ProjectedLinear, is_within, linear
from rope_kernels.integrations.engines.proxy import LayerProxy
from rope_kernels.integrations.vllm import fp8, plugin
from rope_kernels.integrations.vllm.compile_ranges import (
    FEW_TOKENS,
    GRAPHS,
    PREFILLS,
    fuses_communication,
    is_eager,
    our_pass,
)
from rope_kernels.integrations.vllm.releases import OWN_GEMMS, PLAIN_GEMMS


def reach(config: Any, layer: Any, gemm: Gemm) -> int | None:
    """How far a traced layer's op gains, or None if there is no pass to choose. Our quantizers gain past the limit."""
    if our_pass(config) is None:
        return None
    if gemm.x_format is None or fuses_communication(config):
        return FEW_TOKENS
    return GRAPHS if isinstance(layer, RowParallelLinear) else PREFILLS  # the first has no norm to join


def is_linear(module: Any) -> bool:
    return isinstance(module, LinearBase)


def input_width(layer: Any) -> int:
    """The width of a layer's input, which its first linear reads."""
    for part in filter(is_linear, layer.children()):
        return int(part.input_size)
    raise Unsupported("it has no linear layer to give the width of its input")


def fuse(config: Any, layer: Any) -> ProjectedLinear:
    gemm = find_gemm(config, layer)
    return ProjectedLinear(layer, gemm, partial(_apply, reach(config, layer, gemm)))


def find_gemm(config: Any, layer: Any) -> Gemm:
    """The layer's, or why a projection cannot serve it."""
    method, device = layer.quant_method, config.device_config.device
    if re.search(ENCODER_NAMES, layer.prefix):
        raise Unsupported("an encoder has too many tokens")
    if is_eager(config) and not settings.asks_for_projections():
        raise Unsupported(f"an eager step waits for the host: {settings.ENABLE}=projections asks for projections")
    if type(method) is not UnquantizedLinearMethod:
        gemm = fp8.find_gemm(layer, device)
        if config.compilation_config.mode != CompilationMode.NONE and not our_pass(config):
            raise Unsupported("without our pass, its quantizer would not be joined to the norm")
        return gemm
    if getattr(method._gemm_impl, "__name__", None) not in PLAIN_GEMMS or any(
        getattr(layer, flag, False) for flag in OWN_GEMMS
    ):
        raise Unsupported("vLLM has a GEMM of its own for it")
    return plain_gemm(layer, device)


def gemm_for_epilogue(config: Any, layer: Any) -> Gemm:
    """That of a layer whose result is its GEMM's and nothing more, or why it cannot take an epilogue."""
    if "projections" not in plugin.installed:
        raise Unsupported("projections are off")
    if not inherits(layer, ColumnParallelLinear, "forward") or layer.skip_bias_add:
        raise Unsupported(f"{type(layer).__name__} does more than its GEMM")
    if layer.gather_output and layer.tp_size > 1:
        raise Unsupported("its result is gathered from all ranks")
    if config.lora_config:
        raise Unsupported("LoRA adds to its result")
    return find_gemm(config, layer)


def deferring(layer: Any) -> LayerProxy:
    """A stand-in for a column-parallel layer, which leaves its GEMM to a later step."""
    return LayerProxy(layer, {"forward": partial(_defer, sum(layer.output_partition_sizes), layer.return_bias)})


def has_fp8_codes(x: Any) -> bool:
    """Whether vLLM has quantized an input for its layer, as Qwen3.5's norms do, to codes that a projection reads."""
    return isinstance(x, QuantizedActivation) and (x.data.ndim, x.data.dtype, x.scale.dtype) == (2, FP8, torch.float32)


def _defer(out_features: int, returns_bias: bool, x: Any) -> Any:
    product = multiplied(x.data, out_features, x.scale) if has_fp8_codes(x) else multiplied(x, out_features)
    return (product, None) if returns_bias else product


def _apply(reach: int | None, theirs: Callable[..., Tensor], layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    fusion = layer.__dict__.get(FUSION)  # layers that are not served can share a method with others
    is_quantized = has_fp8_codes(x) and not is_dynamo_compiling()
    if fusion is None or not (is_quantized or (isinstance(x, Tensor) and x.ndim == 2 and x.dtype == fusion.gemm.dtype)):
        return theirs(layer, x, bias)
    if is_dynamo_compiling():
        out: Tensor = torch.ops.vllm.rope_kernels_linear(x, None, *fusion.gemm.weights(layer, bias), fusion.max_tokens)
        if reach is not None:
            out = torch.ops.vllm.rope_kernels_either(out, theirs(layer, x, bias), fusion.max_tokens, reach)
        return out
    # An eager call skips the dispatcher, which would cost the host as much again.
    operand = Operand(x.data, x.scale, fusion.gemm.x_format) if is_quantized else Operand(x)
    if is_within("linear", operand, fusion.max_tokens):
        return linear(operand, fusion.gemm.weights(layer, bias), fusion.max_tokens)
    return theirs(layer, x, bias)
