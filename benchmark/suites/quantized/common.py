"""The quantizers as an engine writes them in PyTorch, and the check of any provider's codes and scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark.workload import Buffers, Workload

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, kw_only=True)
class Quantized(Workload):
    """A provider returns its codes, and their scales in any layout if it has some."""

    suite = "quantized"
    tokens: tuple[int, ...] = (1, 16, 64, 256, 1024, 4096, 16384)
    format: Any

    @property
    def is_fp4(self) -> bool:
        return isinstance(self.format, (rk.MXFP4, rk.NVFP4))

    def scale(self, device: torch.device | str) -> Tensor | None:
        return _scale(torch.device(device).type) if isinstance(self.format, rk.StaticFP8 | rk.NVFP4) else None

    def output_bytes(self, width: int) -> int:
        """Of one row, with no padding."""
        scales = self.format.allocate((128, width), "meta")[1]
        return width // (1 + self.is_fp4) + (0 if scales is None else scales.nbytes // 128)

    def quantized(self, y: Tensor, *scale: Tensor) -> Sequence[Tensor]:
        """Scales in bytes would need a second kernel, so FP8's stay FP32 here, and FP4's stay in rows."""
        if self.is_fp4:
            codes, scales = replace(self.format, layout="rows").quantize(y, *scale)
            return codes, scales
        if scale:
            return [(y.float() / scale[0]).clamp(-448, 448).to(FP8)]
        groups = torch.unflatten(y.float(), -1, (-1, self.format.group or y.shape[-1]))
        steps = groups.abs().amax(dim=-1).clamp(min=self.format.floor) / 448
        steps = steps.log2().ceil().exp2() if self.format.power_of_two else steps
        codes = (groups / steps[..., None]).clamp(-448, 448).to(FP8).flatten(-2)
        return codes, steps.mT.contiguous().mT if self.format.layout == "columns" else steps

    def values(self, outputs: Sequence[Tensor], buffers: Buffers) -> Tensor:
        """The `[tokens, width]` values that the outputs stand for."""
        codes, scale = outputs[0].flatten(1), self.scale(outputs[0].device)
        if len(outputs) == 1:
            return codes.float() if scale is None else codes.float() * scale
        scales = outputs[1]
        if scales.dtype is torch.float32:
            return codes.float() * scales.flatten(1).repeat_interleave(codes.numel() // scales.numel(), dim=1)
        if scales.dtype is torch.int32:
            layout, scales = "packed", scales.flatten(1)
        elif buffers.scales.data_ptr() != scales.data_ptr() and self.is_fp4:
            layout = "rows"
        else:
            layout, scales = "tiled", scales.view(torch.uint8).view(buffers.scales.shape)
        dequantized: Tensor = replace(self.format, layout=layout).dequantize(codes, scales, scale)
        return dequantized

    def agrees(self, outputs: Sequence[Tensor], expected: Sequence[Tensor], buffers: Buffers) -> bool:
        """A peer's scale may differ a little, and then so do many codes. So each row must be close as a whole."""
        values, wanted = self.values(outputs, buffers), self.values(expected, buffers)
        return bool(((values - wanted).norm(dim=1) <= (2**-3 if self.is_fp4 else 2**-4) * wanted.norm(dim=1)).all())


@cache
def _scale(device: str) -> Tensor:
    return torch.full((1,), 2**-4, device=device)
