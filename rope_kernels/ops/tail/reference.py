"""The tail op in plain PyTorch."""

from types import SimpleNamespace
from typing import Any

import torch

from rope_kernels.ops.rope import reference
from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.ops.tail.spec import QuantizedTailSpec
from rope_kernels.quantization.reference import quantize_into, round_trip


def run(spec: RopeSpec, tensors: Any) -> None:
    if not isinstance(spec, QuantizedTailSpec):
        reference.run(spec, tensors)
        return
    y, out = torch.empty_like(tensors.q, memory_format=torch.contiguous_format), tensors.q_out
    reference.run(spec, SimpleNamespace(**vars(tensors) | {"q_out": y}))
    if spec.round_trip:
        out.copy_(round_trip(spec.quantizer, y.flatten(1), tensors.scale).view(out.shape))
    else:
        quantize_into(spec.quantizer, y.flatten(1), out, tensors.scales_out, tensors.scale, padding=True)
