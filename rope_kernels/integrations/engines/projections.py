"""An engine's linear layers by `ProjectionForward`, up to the number of tokens at which that gains."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rope_kernels as rk
from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.token_limits import token_limit

# Set on a linear layer that its parent runs with an epilogue, so that it is seldom called by itself.
HAS_EPILOGUE = "rope_kernels_has_epilogue"
# In the names of the layers that see whole images or sounds, and never a few tokens.
ENCODER_NAMES = "vision|visual|audio|tower|projector"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, max_tokens: int) -> Tensor:
    """A linear layer's product for `x` of `[tokens, in_features]`."""
    if x.shape[0] > max_tokens:
        passed_on["linear"] += 1
        return functional.linear(x, weight, bias)
    try:
        out = project(x, weight, bias)
    except REFUSALS as refusal:
        fall_back("linear", refusal)
        return functional.linear(x, weight, bias)
    served["linear"] += 1
    return out


def project(x: Tensor, weight: Tensor, bias: Tensor | None, gate: str | None = None) -> Tensor:
    """Launch a projection, with a gated activation as its epilogue if one is named, or raise one of `REFUSALS`."""
    shape = weight.shape
    out = x.new_empty(x.shape[0], shape[0] // 2 if gate else shape[0])
    _projection(weight.device, weight.dtype, shape, bias is not None, gate).execute(x, weight, bias=bias, out=out)
    return out


def plain_weight(layer: Any, device: torch.device) -> Tensor:
    """The weight of an unquantized linear layer, or why a projection cannot read it."""
    weight: Tensor = layer.weight
    if weight.dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"its weight is {weight.dtype}")
    if weight.device.type != device.type or getattr(weight, "_vllm_is_uva_offloaded", False):
        raise Unsupported("its weight is not in the GPU's memory")
    if weight.dim() != 2 or not weight.numel() or weight.stride(1) != 1 or weight.shape[1] % 8:
        raise Unsupported(f"its weight has shape {list(weight.shape)} and strides {weight.stride()}")
    if layer.bias is not None and layer.bias.dtype != weight.dtype:
        raise Unsupported(f"its bias is {layer.bias.dtype}")
    return weight


class ProjectedLinear:
    """The fusion of a linear layer by itself. It lies below the layer's all-reduce, and below LoRA.

    Args:
        apply: Takes the place of its quantization method's `apply`, with the engine's as its first argument.
    """

    def __init__(self, layer: Any, weight: Tensor, apply: Callable[..., Tensor]) -> None:
        self.layer, self.method = layer, layer.quant_method
        self.max_tokens = token_limit(weight, "plain")
        if HAS_EPILOGUE not in vars(layer):
            bias = None if layer.skip_bias_add else layer.bias
            x = start_check.noise(start_check.FEW_TOKENS, weight.shape[1], like=weight)
            start_check.require_same("product", project(x, weight, bias), self.method.apply(layer, x, bias))
        # On the instance, since the engines tell methods apart by their exact class.
        if "apply" not in vars(self.method):
            self.method.apply = partial(apply, self.method.apply)

    def describe(self) -> str:
        if self.layer.quant_method is not self.method:
            raise Unsupported("its quant_method has been replaced")
        return f"a projection up to {self.max_tokens} tokens"


def limit_of(layer: Any, x: Any) -> int:
    """The token limit for this call of `apply`, or 0. Layers that are not served can share a method with others."""
    fusion = layer.__dict__.get(FUSION)
    return fusion.max_tokens if fusion is not None and isinstance(x, Tensor) and x.ndim == 2 else 0


@cache
def _projection(
    device: torch.device, dtype: torch.dtype, shape: torch.Size, bias: bool, gate: str | None
) -> rk.ProjectionForward:
    like, (rows, columns) = torch.empty(0, dtype=dtype, device=device), shape
    then = gate and rk.ActivationForward(gate, width=rows // 2, dtype=dtype)
    return prepared(rk.ProjectionForward, like, in_features=columns, out_features=rows, bias=bias, then=then)
