"""Text RoPE, in place on the Q and K views of packed QKV."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.workload import (
    TABLE_ROWS,
    Buffers,
    Call,
    Provider,
    Workload,
    random,
    returning,
    rotated,
    split_heads,
    text_positions,
)


@dataclass(frozen=True, kw_only=True)
class Rope(Workload):
    suite = "rope"
    tokens: tuple[int, ...] = (1, 8, 32, 128, 512, 1024, 4096, 16384)
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    frequencies: rk.Frequencies
    interleaved: bool = False
    mrope_section: tuple[int, int, int] | None = None

    def construct(self) -> rk.Forward:
        return rk.RoPEForward(
            num_heads=self.q_heads,
            num_kv_heads=self.k_heads,
            head_dim=self.head_dim,
            rotary_dim=self.rotary_dim,
            interleaved=self.interleaved,
            mrope_section=self.mrope_section,
            mrope_interleaved=self.mrope_section is not None,
            frequencies=self.frequencies,
            max_positions=TABLE_ROWS,
            pdl=self.pdl,
        )

    def buffers(self, tokens: int, device: str) -> Buffers:
        positions = text_positions(tokens, device)
        if self.mrope_section:  # a row of the table for each axis of each token, which is the hardest case
            positions = torch.stack([(positions + axis * (TABLE_ROWS // 3)) % TABLE_ROWS for axis in range(3)])
        return Buffers(x=random(tokens, self.width, device=device), positions=positions, table=self.op(device).table)

    @property
    def width(self) -> int:
        return (self.q_heads + 2 * self.k_heads) * self.head_dim

    def bytes_moved(self, tokens: int) -> int:
        return tokens * 4 * self.rotary_dim * (self.q_heads + self.k_heads + 1)

    def split(self, x: Tensor) -> Sequence[Tensor]:
        return split_heads(x, self.head_dim, self.q_heads, self.k_heads, self.k_heads)[:2]

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [buffers.positions.T.contiguous() if self.mrope_section else buffers.positions], [buffers.table]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        positions, table = inputs
        if self.mrope_section:
            pair = torch.arange(self.rotary_dim, device=x.device) % (self.rotary_dim // 2)
            by_height = (pair % 3 == 1) & (pair < 3 * self.mrope_section[1])
            by_width = (pair % 3 == 2) & (pair < 3 * self.mrope_section[2])
            time, height, width = table[positions].unbind(1)
            rows = torch.where(by_height, height, torch.where(by_width, width, time))
        else:
            rows = table[positions]
        cos, sin = rows.chunk(2, dim=-1)
        windows = [heads[..., : self.rotary_dim] for heads in self.split(x)]
        turned = [rotated(window, cos, sin, self.interleaved) for window in windows]
        if self.rotary_dim == self.head_dim:
            return turned  # new outputs are the faster form
        for window, values in zip(windows, turned, strict=True):
            window.copy_(values)
        return self.split(x)

    def ours(self, buffers: Buffers) -> Call:
        q, k = self.split(buffers.x)
        op, positions = self.op(q.device), buffers.positions
        return lambda: op.execute(q, k, positions=positions, q_out=q, k_out=k) or (q, k)

    def host_calls(self) -> dict[str, Provider]:
        return {"rk.rotary_embedding": self.one_call}

    def one_call(self, buffers: Buffers) -> Call:
        q, k = self.split(buffers.x)
        arguments = (buffers.positions, q, k, self.head_dim, buffers.table, not self.interleaved)
        return returning((q, k), rk.rotary_embedding, *arguments)

    def peers(self) -> dict[str, Provider]:
        return {} if self.mrope_section else {"vLLM": self.vllm, "SGLang": self.sglang, "FlashInfer": self.flashinfer}

    def vllm(self, buffers: Buffers) -> Call:
        q, k = self.split(buffers.x)
        rope = peers.vllm_ops().rotary_embedding
        return returning((q, k), rope, buffers.positions, q, k, self.head_dim, buffers.table, not self.interleaved)

    def sglang(self, buffers: Buffers) -> Call:
        outputs = self.split(buffers.x)
        q, k = (heads[..., : self.rotary_dim] for heads in outputs)
        rope = peers.sglang("attention.rope").apply_rope_inplace
        return returning(outputs, rope, q, k, buffers.table, buffers.positions, is_neox=not self.interleaved)

    def flashinfer(self, buffers: Buffers) -> Call:
        outputs = self.split(buffers.x)
        q, k = (heads.flatten(1) for heads in outputs)
        rope = peers.module("flashinfer.rope").apply_rope_with_cos_sin_cache_inplace
        return returning(outputs, rope, buffers.positions, q, k, self.head_dim, buffers.table, not self.interleaved)


@dataclass(frozen=True, kw_only=True)
class LatentRope(Rope):
    """MLA: the last 64 of each Q head's 192 channels, and one K head after the 512 latent channels."""

    @property
    def width(self) -> int:
        return self.q_heads * 192 + 512 + self.head_dim

    def split(self, x: Tensor) -> Sequence[Tensor]:
        q = x[:, : self.q_heads * 192].unflatten(1, (-1, 192))
        return q[..., -self.head_dim :], x[:, None, -self.head_dim :]

    def peers(self) -> dict[str, Provider]:
        # vLLM reads K with Q's head stride, which one K head makes harmless. FlashInfer's call has no head stride.
        return {"vLLM": self.vllm, "SGLang": self.sglang}


def _model(name: str, heads: tuple[int, int], dims: tuple[int, int], frequencies: rk.Frequencies, **more: Any) -> Rope:
    kind = LatentRope if heads[1] == 1 else Rope
    width = str(dims[0]) if dims[0] == dims[1] else f"{dims[0]}/{dims[1]}"
    return kind(
        label=f"{name} {heads[0]}/{heads[1]}x{width}",
        q_heads=heads[0],
        k_heads=heads[1],
        head_dim=dims[0],
        rotary_dim=dims[1],
        frequencies=frequencies,
        **more,
    )


_LLAMA = rk.Frequencies(5e5, rk.Llama3(factor=8, original_max_positions=8192))
_GPT_OSS = rk.Frequencies(1.5e5, rk.YaRN(factor=32, original_max_positions=4096, truncate=False, amplitude=1.0))
_DEEPSEEK = rk.Frequencies(1e4, rk.YaRN(factor=40, original_max_positions=4096, amplitude=1.0))

# Amplitudes are 1, since the same buffer is rotated thousands of times.
WORKLOADS = [
    _model("Llama-3.1-8B", (32, 8), (128, 128), _LLAMA, between_gemms=True),
    _model("Llama-3.1-70B, Qwen3-32B", (64, 8), (128, 128), _LLAMA),
    _model("Qwen3-235B", (64, 4), (128, 128), rk.Frequencies(1e6)),
    _model("Qwen3-VL-8B MRoPE", (32, 8), (128, 128), rk.Frequencies(5e6), mrope_section=(24, 20, 20)),
    _model("Qwen3.5-27B MRoPE", (24, 4), (256, 64), rk.Frequencies(1e7), mrope_section=(11, 11, 10)),
    _model("gpt-oss-120b", (64, 8), (64, 64), _GPT_OSS, between_gemms=True),
    _model("Gemma-4-31B local", (32, 16), (256, 256), rk.Frequencies(1e4)),
    _model("Gemma-4-31B global", (32, 4), (512, 512), rk.Frequencies(1e6, rk.Proportional(fraction=0.25))),
    _model("DeepSeek-V3.2", (128, 1), (64, 64), _DEEPSEEK, interleaved=True),
    _model("MiniMax M3", (64, 4), (128, 64), rk.Frequencies(5e6)),
]
