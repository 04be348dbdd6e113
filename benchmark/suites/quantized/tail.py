"""DeepSeek V4's tail RoPE, quantized: the attention output to FP8, and the round trips of KV and the indexer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.quantized.common import Quantized
from benchmark.suites.tail import TABLES, TAIL, angle_table, complex_table
from benchmark.workload import (
    DTYPE,
    TABLE_ROWS,
    Buffers,
    Call,
    Provider,
    as_heads,
    random,
    returning,
    rotated,
    text_positions,
    unwritten,
)

TABLE = "compressed"
# The output projection takes the heads in this many groups.
OUTPUT_GROUPS = 8


@dataclass(frozen=True, kw_only=True)
class QuantizedTail(Quantized):
    heads: int
    head_dim: int

    def op_with(self, **options: Any) -> rk.Forward:
        table: dict[str, Any] = {"frequencies": TABLES[TABLE], "max_positions": TABLE_ROWS}
        return rk.TailRoPEForward(
            num_heads=self.heads, head_dim=self.head_dim, quantize=self.format, pdl=self.pdl, **table, **options
        )

    def inputs(self, tokens: int, device: str) -> dict[str, Tensor]:
        x = random(tokens, self.heads * self.head_dim, device=device)
        return {"x": x, "positions": text_positions(tokens, device), "table": angle_table(TABLE, device)}

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [buffers.positions], [buffers.table]

    def turned(self, x: Tensor, positions: Tensor, table: Tensor, *, inverse: bool) -> Tensor:
        x, (cos, sin) = as_heads(x, self.head_dim), table[positions].chunk(2, dim=1)
        tail = rotated(x[..., -TAIL:], cos, -sin if inverse else sin, True)
        return torch.cat([x[..., :-TAIL], tail], dim=-1).flatten(1)


class InverseTail(QuantizedTail):
    def construct(self) -> rk.Forward:
        return self.op_with(inverse=True)

    def buffers(self, tokens: int, device: str) -> Buffers:
        codes, scales = self.format.allocate((tokens, self.heads * self.head_dim), device)
        return Buffers(**self.inputs(tokens, device), codes=codes, scales=scales)

    def bytes_moved(self, tokens: int) -> int:
        width = self.heads * self.head_dim
        return tokens * (2 * width + self.output_bytes(width) + 4 * TAIL)

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return self.quantized(self.turned(x, *inputs, inverse=True))

    def ours(self, buffers: Buffers) -> Call:
        execute, codes, scales = self.op(buffers.x.device).execute, buffers.codes, buffers.scales
        return returning([codes, scales], execute, buffers.x, out=codes, scales_out=scales, positions=buffers.positions)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM Triton": self.vllm} | ({"SGLang": self.sglang} if self.format.layout == "packed" else {})

    def vllm(self, buffers: Buffers) -> Call:
        """Its bare kernel, launched as its own wrapper does, with a buffer of codes for each group."""
        kernel = peers.module("vllm.models.deepseek_v4.common.ops.fused_inv_rope_fp8_quant").FusedInvRopeFP8QuantKernel
        x, tokens = as_heads(buffers.x, self.head_dim), len(buffers.x)
        codes = buffers.codes.view(OUTPUT_GROUPS, tokens, -1).transpose(0, 1)
        scales = buffers.scales.unflatten(1, (OUTPUT_GROUPS, -1))
        grid = -(-tokens // 4) * 4, self.heads // 4
        return returning(
            [codes, scales],
            kernel.kernel[grid],
            *(x, buffers.positions, buffers.table, codes, scales, tokens),
            heads_per_group=self.heads // OUTPUT_GROUPS,
            o_stride_token=x.stride(0),
            o_stride_head=x.stride(1),
            cache_stride_pos=TAIL,
            out_stride_group=codes.stride(1),
            out_stride_token=codes.stride(0),
            scale_stride_group=scales.stride(1),
            scale_stride_k=scales.stride(2),
            fp8_max=448.0,
            eps=1e-10,
            QUANT_GROUP_SIZE=128,
            CHUNKS_PER_HEAD=self.head_dim // 128,
            NOPE_DIM=self.head_dim - TAIL,
            HALF_ROPE=TAIL // 2,
            QUANTIZE=True,
            TMA_ALIGNED_SCALES=self.format.layout == "packed",
            BLOCK_H=4,
            launch_pdl=True,
            num_stages=1,
            num_warps=4 if grid[0] * grid[1] < 2048 else 1,
        )

    def sglang(self, buffers: Buffers) -> Call:
        module = peers.sglang("quantization.fp8_group_major_quant_ue8m0")
        kernel, x = (
            module.sglang_per_token_group_quant_fp8_dsv4_wo_a_with_rope,
            buffers.x.unflatten(1, (OUTPUT_GROUPS, -1)),
        )
        return lambda: kernel(x, complex_table(TABLE), buffers.positions)


class RoundTrip(QuantizedTail):
    """As its peer does it: FP8 in place, and FP4 into another tensor."""

    def construct(self) -> rk.Forward:
        return self.op_with(round_trip=True)

    def buffers(self, tokens: int, device: str) -> Buffers:
        inputs = self.inputs(tokens, device)
        return Buffers(**inputs, **({"out": unwritten(*inputs["x"].shape, device=device)} if self.is_fp4 else {}))

    def bytes_moved(self, tokens: int) -> int:
        return tokens * 4 * (self.heads * self.head_dim + TAIL)

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        y = self.turned(x, *inputs, inverse=False)
        if not self.is_fp4:
            codes, steps = self.quantized(y)
            return [x.copy_((as_heads(codes.float(), 32) * steps[..., None]).flatten(1))]
        groups = as_heads(y.float(), 32)
        steps = (groups.abs().amax(dim=2, keepdim=True) / 6).clamp(min=2.0**-126).log2().ceil().exp2()
        magnitudes = groups.abs() / steps
        spacing = steps * torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
        return [((groups / spacing).round() * spacing).flatten(1).to(DTYPE)]

    def ours(self, buffers: Buffers) -> Call:
        x, out = buffers.x, getattr(buffers, "out", buffers.x)
        return returning([out], self.op(x.device).execute, x, out=out, positions=buffers.positions)

    def peers(self) -> dict[str, Provider]:
        return {"SGLang Triton": self.sglang} if self.is_fp4 else {"cuDNN": self.cudnn}

    def sglang(self, buffers: Buffers) -> Call:
        kernel = peers.sglang("attention.dsv4.fp4_rope_fake_quant").rope_tail_fake_quant_fp4
        x = as_heads(buffers.x, self.head_dim)
        return lambda: [kernel(x, complex_table(TABLE), TAIL, positions=buffers.positions)]

    def cudnn(self, buffers: Buffers) -> Call:
        """Its bare Triton kernel, whose FP4 form does not assemble for SM90."""
        kernel, x = peers.module("cudnn.rope.frost.kernels").cudnn_frost_rope_qdq_inplace, buffers.x
        options = {"HEADS": 1, "FP4": False, "ROWS": 2, "PACKED_IO": True, "num_warps": 4, "enable_fp_fusion": False}
        return returning([x], kernel[(-(-len(x) // 2),)], x, buffers.table, buffers.positions, len(x), **options)
