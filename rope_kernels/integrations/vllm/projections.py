"""The torch ops for linear layers. vLLM traces a model once, so the choice by the number of tokens is inside them."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from vllm.utils.torch_utils import direct_register_custom_op

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import REFUSALS, fall_back, passed_on, served
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.projections import linear, project


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, max_tokens: int, gate: str) -> Tensor:
    """Gate and up with their activation. Inductor cannot see in here, so after vLLM's GEMM that is ours too."""
    if x.shape[0] > max_tokens:
        passed_on["gate_up"] += 1
    else:
        try:
            out = project(x, weight, bias, gate)
        except REFUSALS as refusal:
            fall_back("gate_up", refusal)
        else:
            served["gate_up"] += 1
            return out
    width = weight.shape[0] // 2
    out = x.new_empty(x.shape[0], width)
    _activation(gate, width, out.dtype, out.device).execute(functional.linear(x, weight, bias), out=out)
    return out


@cache
def _activation(gate: str, width: int, dtype: torch.dtype, device: torch.device) -> rk.ActivationForward:
    return prepared(rk.ActivationForward, torch.empty(0, dtype=dtype, device=device), name=gate, width=width)


direct_register_custom_op(
    "rope_kernels_linear", linear, fake_impl=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0])
)
direct_register_custom_op(
    "rope_kernels_gated_linear",
    gated_linear,
    fake_impl=lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0] // 2),
)

# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet({})
