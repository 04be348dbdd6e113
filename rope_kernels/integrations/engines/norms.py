"""An engine's residual add and RMSNorm by `NormForward`."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.token_limits import timed_gpu

# Above this, a norm with no quantizer only matches the engines' own kernels.
MAX_PLAIN_TOKENS = 128


def add_and_normalize(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, quantize: rk.Format | None = None, **outputs: Any
) -> None:
    """The engines' own kernel: the sum overwrites `residual`, and its norm overwrites `x` or goes to the `outputs`."""
    if weight is None or weight.dtype != x.dtype or residual.dtype != x.dtype:
        raise Unsupported("its weight is missing, or the dtypes differ")
    if quantize is None and x.numel() > MAX_PLAIN_TOKENS * x.shape[-1]:
        raise Unsupported("with so many tokens and no quantizer, it gains nothing")
    timed_gpu(x.device)
    op = norm_op(x.dtype, x.device, width=x.shape[-1], eps=eps, residual=True, quantize=quantize)
    op.execute(x, weight=weight, residual=residual, **outputs or {"out": x})


@cache
def norm_op(dtype: torch.dtype, device: torch.device, **options: Any) -> rk.NormForward:
    return prepared(rk.NormForward, torch.empty(0, dtype=dtype, device=device), **options)
