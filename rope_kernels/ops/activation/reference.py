"""The activations in plain PyTorch."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.rope.reference import widen
from rope_kernels.quantization.reference import quantize_into


class TorchMath:
    """The primitives of a formula, on tensors like `values`."""

    abs, sqrt, log, tanh = torch.abs, torch.sqrt, torch.log, torch.tanh
    minimum, maximum, where = torch.minimum, torch.maximum, torch.where

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def constant(self, number: float) -> Tensor:
        return self._values.new_full((), number)

    def fma(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a * b + c

    def exp2(self, x: Tensor) -> Tensor:
        return _flush(torch.exp2(x))

    def exp(self, x: Tensor) -> Tensor:
        return _flush(torch.exp(x))

    def reciprocal(self, x: Tensor) -> Tensor:
        return _flush(torch.reciprocal(_flush(x)))

    def sigmoid(self, x: Tensor, slope: float) -> Tensor:
        return _flush(torch.sigmoid(slope * x))

    def normal_cdf(self, x: Tensor) -> Tensor:
        return _flush(torch.erfc(x * -math.sqrt(0.5)) * 0.5)


def run(spec: ActivationSpec, tensors: Any) -> None:
    if not spec.masked:
        return _run_rows(spec, tensors)
    for expert, count in enumerate(tensors.counts.tolist()):
        if count > 0:
            _run_rows(spec, _live_rows(tensors, expert, count))
    return None


def _live_rows(tensors: Any, expert: int, count: int) -> Any:
    """One expert's tensors. Its scales stay whole, since not every layout can be cut by rows."""
    x, up, out = (None if rows is None else rows[expert, :count] for rows in (tensors.x, tensors.up, tensors.out))
    scales_out, scale = tensors.scales_out, tensors.scale
    return SimpleNamespace(
        x=x,
        up=up,
        out=out,
        scales_out=None if scales_out is None else scales_out[expert],
        scale=scale if scale is None or scale.numel() == 1 else scale[expert],
    )


def _run_rows(spec: ActivationSpec, tensors: Any) -> None:
    x = widen(tensors.x)
    if tensors.up is not None:
        inputs = [x, widen(tensors.up)]
    elif spec.gating == "alternating":
        inputs = [x[..., ::2], x[..., 1::2]]
    else:
        inputs = list(x.chunk(1 if spec.gating == "plain" else 2, dim=-1))
    result, *multiplier = spec.formula.evaluate(TorchMath(x), *inputs)
    if multiplier:
        result = (widen(result.to(tensors.x.dtype)) if spec.round_activation else result) * multiplier[0]
    if spec.quantizer:
        y = result.to(tensors.x.dtype).expand(len(x), spec.width)
        quantize_into(spec.quantizer, y, tensors.out, tensors.scales_out, tensors.scale, padding=not spec.masked)
    else:
        tensors.out.copy_(result)


def _flush(x: Tensor) -> Tensor:
    """Flush subnormals to zero, as the GPU's fast functions do, so that both backends agree on inf * 0."""
    return x * (x.abs() >= torch.finfo(x.dtype).tiny)
