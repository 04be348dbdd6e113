"""Decides which linear layers a projection can serve, and swaps their GEMM."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, UnquantizedLinearMethod

from rope_kernels.integrations.engines.deferred import multiplied
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import ENCODER_NAMES, ProjectedLinear, limit_of, linear, plain_weight
from rope_kernels.integrations.engines.proxy import LayerProxy
from rope_kernels.integrations.vllm import plugin
from rope_kernels.integrations.vllm.releases import PLAIN_GEMMS


def is_linear(module: Any) -> bool:
    return isinstance(module, LinearBase)


def input_width(layer: Any) -> int:
    """The width of a layer's input, which its first linear reads."""
    for part in filter(is_linear, layer.children()):
        return int(part.input_size)
    raise Unsupported("it has no linear layer to give the width of its input")


def fuse(config: Any, layer: Any) -> ProjectedLinear:
    return ProjectedLinear(layer, _weight(config, layer), _apply)


def weight_for_epilogue(config: Any, layer: Any) -> Tensor:
    """The weight of a layer whose result is its GEMM's and nothing more, or why it cannot take an epilogue."""
    if "projections" not in plugin.installed:
        raise Unsupported("projections are off")
    if not inherits(layer, ColumnParallelLinear, "forward") or layer.skip_bias_add:
        raise Unsupported(f"{type(layer).__name__} does more than its GEMM")
    if layer.gather_output and layer.tp_size > 1:
        raise Unsupported("its result is gathered from all ranks")
    if config.lora_config:
        raise Unsupported("LoRA adds to its result")
    return _weight(config, layer)


def deferring(layer: Any) -> LayerProxy:
    """A stand-in for a column-parallel layer, which leaves its GEMM to a later step."""
    return LayerProxy(layer, {"forward": partial(_defer, sum(layer.output_partition_sizes), layer.return_bias)})


def _weight(config: Any, layer: Any) -> Tensor:
    method = layer.quant_method
    if type(method) is not UnquantizedLinearMethod:
        raise Unsupported(f"it runs {type(method).__name__}")
    if getattr(method._gemm_impl, "__name__", None) not in PLAIN_GEMMS or getattr(layer, "use_skinny_gemm", False):
        raise Unsupported("vLLM has a GEMM of its own for it")
    if re.search(ENCODER_NAMES, layer.prefix):
        raise Unsupported("an encoder has too many tokens")
    return plain_weight(layer, config.device_config.device)


def _defer(out_features: int, returns_bias: bool, x: Tensor) -> Any:
    product = multiplied(x, out_features)
    return (product, None) if returns_bias else product


def _apply(theirs: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (max_tokens := limit_of(layer, x)):
        return theirs(layer, x, bias)
    if is_dynamo_compiling():
        result: Tensor = torch.ops.vllm.rope_kernels_linear(x, layer.weight, bias, max_tokens)
        return result
    # An eager call skips the dispatcher, which would cost the host as much again.
    return linear(x, layer.weight, bias, max_tokens)
