"""The torch ops for linear layers. vLLM traces a model once, so the choice by the number of tokens is inside them.

Each starts with `x`, `x_scale` and the fields of `Weights`. `x_scale` is None until `norm_pass` gives `x` as codes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import direct_register_custom_op

from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.engines.gemms import GEMMS, Weights
from rope_kernels.integrations.engines.hooks import HookSet


def linear(
    x: Tensor,
    x_scale: Tensor | None,
    gemm: str,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    max_tokens: int,
) -> Tensor:
    weights = Weights(gemm, weight, bias, weight_scale, input_scale)
    return projections.linear(weights.operand(x, x_scale), weights, max_tokens)


def gated_linear(
    x: Tensor,
    x_scale: Tensor | None,
    gemm: str,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    max_tokens: int,
    gate: str,
) -> Tensor:
    """Gate and up with their activation. Inductor cannot see in here, so after vLLM's GEMM that is ours too."""
    weights = Weights(gemm, weight, bias, weight_scale, input_scale)
    return projections.gated(weights.operand(x, x_scale), weights, max_tokens, gate).values


def fp8_mlp(
    x: Tensor,
    x_scale: Tensor | None,
    gemm: str,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    max_tokens: int,
    gate: str,
    down_gemm: str,
    down_weight: Tensor,
    down_bias: Tensor | None,
    down_weight_scale: Tensor | None,
    down_input_scale: Tensor | None,
    down_tokens: int,
) -> Tensor:
    """The down projection too, since the format of its input depends on the number of tokens."""
    weights = Weights(gemm, weight, bias, weight_scale, input_scale)
    down = Weights(down_gemm, down_weight, down_bias, down_weight_scale, down_input_scale)
    hidden = projections.gated(weights.operand(x, x_scale), weights, max_tokens, gate, down, down_tokens)
    return projections.linear(hidden, down, down_tokens)


def _fake(parts: int = 1, last_gemm: int = 0) -> Callable[..., Tensor]:
    def result(x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
        gemm = GEMMS[arguments[last_gemm]]
        return torch.empty(x.shape[0], gemm.rows // parts, dtype=gemm.dtype, device=x.device)

    return result


direct_register_custom_op("rope_kernels_linear", linear, fake_impl=_fake())
direct_register_custom_op("rope_kernels_gated_linear", gated_linear, fake_impl=_fake(parts=2))
direct_register_custom_op("rope_kernels_fp8_mlp", fp8_mlp, fake_impl=_fake(last_gemm=len(Weights._fields) + 2))

# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet({})
