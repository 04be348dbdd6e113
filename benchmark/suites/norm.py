"""The residual add and RMSNorm, plain and straight to FP8. Each provider returns the residual last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.fused import EPS
from benchmark.suites.quantized.common import Quantized
from benchmark.workload import DTYPE, Buffers, Call, Provider, Workload, random, returning, unwritten


@dataclass(frozen=True, kw_only=True)
class Norm(Quantized):
    suite = "norm"
    tokens: tuple[int, ...] = (1, 8, 32, 128, 1024, 4096, 16384)
    format: Any = None
    width: int

    def construct(self) -> rk.Forward:
        return rk.NormForward(width=self.width, eps=EPS, residual=True, quantize=self.format, pdl=self.pdl)

    def buffers(self, tokens: int, device: str) -> Buffers:
        shape = tokens, self.width
        result, scales = (
            self.format.allocate(shape, device) if self.format else (unwritten(*shape, device=device), None)
        )
        x, residual, weight = (random(*each, device=device) for each in (shape, shape, shape[1:]))
        return Buffers(x=x, residual=residual, weight=1 + weight / 8, result=result, scales=scales)

    def bytes_moved(self, tokens: int) -> int:
        return tokens * (6 * self.width + (self.output_bytes(self.width) if self.format else 2 * self.width))

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        scale = self.scale(buffers.x.device)
        return [buffers.residual], [buffers.weight, *([] if scale is None else [scale])]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        residual, weight, *scale = inputs
        total = x.float() + residual
        y = (total * torch.rsqrt(total.square().mean(dim=-1, keepdim=True) + EPS) * weight).to(DTYPE)
        return [*(self.quantized(y, *scale) if self.format else [y]), total.to(DTYPE)]

    def agrees(self, outputs: Sequence[Tensor], expected: Sequence[Tensor], buffers: Buffers) -> bool:
        if not self.format:
            return Workload.agrees(self, outputs, expected, buffers)
        return super().agrees(outputs[:-1], expected[:-1], buffers) and torch.equal(outputs[-1], expected[-1])

    def ours(self, buffers: Buffers) -> Call:
        x = buffers.x
        more = {"residual": buffers.residual, "scales_out": buffers.scales, "scale": self.scale(x.device)}
        # Without a quantizer the peers work in place, which takes a third less of L2.
        outputs = _outputs(buffers) if self.format else [x, buffers.residual]
        return returning(outputs, self.op(x.device).execute, x, weight=buffers.weight, out=outputs[0], **more)

    def peers(self) -> dict[str, Provider]:
        has_flashinfer = not isinstance(self.format, rk.FP8)
        return {"vLLM": self.vllm, **({"FlashInfer": self.flashinfer} if has_flashinfer else {})}

    def vllm(self, buffers: Buffers) -> Call:
        ops, x, residual, weight = peers.vllm_ops(), buffers.x, buffers.residual, buffers.weight
        if not self.format:
            return returning([x, residual], ops.fused_add_rms_norm, x, residual, weight, EPS)
        if (scale := self.scale(x.device)) is not None:
            kernel = ops.fused_add_rms_norm_static_fp8_quant
            return returning(_outputs(buffers), kernel, buffers.result, x, residual, weight, scale, EPS)
        kernel, groups = ops.rms_norm_dynamic_per_token_quant, ()
        if self.format.group:
            kernel, groups = ops.rms_norm_per_block_quant, (self.format.group, True)  # type: ignore[assignment]
        return returning(
            _outputs(buffers), kernel, buffers.result, x, weight, buffers.scales, EPS, None, residual, *groups
        )

    def flashinfer(self, buffers: Buffers) -> Call:
        kernels, x, residual, weight = peers.module("flashinfer.norm"), buffers.x, buffers.residual, buffers.weight
        if not self.format:
            return returning([x, residual], kernels.fused_add_rmsnorm, x, residual, weight, EPS)
        scale = self.scale(x.device)
        return returning(
            _outputs(buffers), kernels.fused_add_rmsnorm_quant, buffers.result, x, residual, weight, scale, EPS
        )


def _outputs(buffers: Buffers) -> list[Tensor]:
    return [each for each in (buffers.result, buffers.scales, buffers.residual) if each is not None]


_FORMATS = {"static FP8": rk.StaticFP8(), "FP8 per token": rk.FP8(None), "FP8/128, columns": rk.FP8(layout="columns")}
WORKLOADS = [
    *(Norm(label=f"Add and norm, {width}", width=width, quick=width == 4096) for width in (1024, 2880, 4096, 7168)),
    *(
        Norm(label=f"Add and norm to {name}, {width}", width=width, format=each)
        for name, each in _FORMATS.items()
        for width in (4096, 7168)
    ),
]
