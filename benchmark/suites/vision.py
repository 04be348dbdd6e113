"""Vision RoPE on the Q and K views of packed QKV."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import isqrt
from typing import Any, Literal

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.workload import (
    Buffers,
    Call,
    Provider,
    Workload,
    random,
    returning,
    rotated,
    split_heads,
    unwritten,
)


@dataclass(frozen=True, kw_only=True)
class Vision(Workload):
    suite = "vision"
    tokens: tuple[int, ...] = (256, 1024, 4096, 16384)
    heads: int
    head_dim: int
    in_place: bool
    by_position: bool
    layout: Literal["moonvit", "qwen_vl"] = "moonvit"

    def construct(self) -> rk.Forward:
        table: dict[str, Any] = {"frequencies": rk.Frequencies(), "max_positions": 512} if self.by_position else {}
        return rk.VisionRoPEForward(
            num_heads=self.heads, head_dim=self.head_dim, layout=self.layout, pdl=self.pdl, **table
        )

    def buffers(self, tokens: int, device: str) -> Buffers:
        positions, freqs_cis = _square_image(tokens, self.head_dim, self.layout, device)
        x = random(tokens, 3 * self.heads * self.head_dim, device=device)
        buffers = Buffers(x=x, positions=positions, freqs_cis=freqs_cis.clone())
        if not self.in_place:
            buffers.out = unwritten(2, tokens, self.heads, self.head_dim, device=device)
        return buffers

    def bytes_moved(self, tokens: int) -> int:
        return tokens * (8 * self.heads * self.head_dim + (16 if self.by_position else 4 * self.head_dim))

    def split(self, x: Tensor) -> Sequence[Tensor]:
        return split_heads(x, self.head_dim, self.heads, self.heads, self.heads)[:2]

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [torch.view_as_real(buffers.freqs_cis)], []

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """Two calls, each of which splits the complex table again, as model code does in every layer."""
        (freqs,) = inputs
        interleaved = self.layout == "moonvit"
        return [
            rotated(part, freqs[..., 0].contiguous(), freqs[..., 1].contiguous(), interleaved) for part in self.split(x)
        ]

    def ours(self, buffers: Buffers) -> Call:
        q, k = self.split(buffers.x)
        q_out, k_out = (q, k) if self.in_place else buffers.out
        angles = {"positions": buffers.positions} if self.by_position else {"freqs_cis": buffers.freqs_cis}
        return returning((q_out, k_out), self.op(q.device).execute, q, k, q_out=q_out, k_out=k_out, **angles)

    def peers(self) -> dict[str, Provider]:
        if self.layout != "moonvit":
            return {}
        return {"vLLM": self.vllm, "SGLang": self.sglang_in_place} if self.in_place else {"SGLang": self.sglang}

    def vllm(self, buffers: Buffers) -> Call:
        rope = peers.module("vllm.model_executor.layers.rotary_embedding.packed_qk_rope").packed_qk_rope_
        packed = buffers.x.unflatten(1, (3, self.heads, self.head_dim))
        return returning(self.split(buffers.x), rope, packed, buffers.freqs_cis)

    def sglang(self, buffers: Buffers) -> Call:
        rope = peers.sglang("attention.vision_rope").apply_fused_qk_complex_rope
        return partial(rope, *self.split(buffers.x), buffers.freqs_cis)

    def sglang_in_place(self, buffers: Buffers) -> Call:
        vision = peers.sglang("attention.vision_rope")
        prepared = vision.prepare_fused_qk_complex_rope_inplace(buffers.freqs_cis)
        return partial(vision.apply_fused_qk_complex_rope_inplace, *self.split(buffers.x), prepared)


@cache
def _square_image(tokens: int, head_dim: int, layout: str, device: str) -> tuple[Tensor, Tensor]:
    side = isqrt(tokens)
    positions = rk.grid_positions([(1, side, side)], merge_size=1 if layout == "moonvit" else 2)
    by_row, by_column = (positions[:, :, None] / 10000.0 ** (torch.arange(0, head_dim, 4) / head_dim)).unbind(1)
    angles = (
        torch.stack([by_column, by_row], dim=-1).flatten(1)
        if layout == "moonvit"
        else torch.cat([by_row, by_column], dim=1)
    )
    return positions.to(device), torch.polar(torch.ones_like(angles), angles).to(device)


WORKLOADS = [
    Vision(
        label=f"MoonViT {heads}x{head_dim}, {place}, {source}",
        heads=heads,
        head_dim=head_dim,
        in_place=place == "in place",
        by_position=source == "positions",
        between_gemms=heads == 12,
    )
    for (heads, head_dim), place, source in product(
        [(12, 128), (16, 72)], ["out of place", "in place"], ["freqs_cis", "positions"]
    )
] + [
    Vision(
        label=f"Qwen-VL 16x{head_dim}, in place, positions",
        heads=16,
        head_dim=head_dim,
        in_place=True,
        by_position=True,
        layout="qwen_vl",
    )
    for head_dim in (72, 80)
]
