"""QK-norm, RoPE and the paged KV write, against vLLM's one kernel and the two-kernel chains."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.workload import (
    DTYPE,
    MAX_DECODE_TOKENS,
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
    unwritten,
)
from rope_kernels.tiling import ceil_div

PAGE_SIZE = 16
EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Fused(Workload):
    """Each provider returns Q and the two caches."""

    suite = "fused"
    tokens: tuple[int, ...] = (1, 8, 32, 128, 512, 1024, 4096, 16384)
    q_heads: int
    k_heads: int
    head_dim: int = 128
    cache_dtype: torch.dtype = DTYPE

    @property
    def fp8(self) -> bool:
        return self.cache_dtype != DTYPE

    def construct(self) -> rk.Forward:
        return rk.FusedRoPEForward(
            num_heads=self.q_heads,
            num_kv_heads=self.k_heads,
            head_dim=self.head_dim,
            eps=EPS,
            cache_dtype=self.cache_dtype,
            frequencies=rk.Frequencies(1e6),
            max_positions=TABLE_ROWS,
            pdl=self.pdl,
        )

    def buffers(self, tokens: int, device: str) -> Buffers:
        slots, pages = shuffled_slots(tokens, PAGE_SIZE, device)
        return Buffers(
            x=random(tokens, (self.q_heads + 2 * self.k_heads) * self.head_dim, device=device),
            cache=torch.zeros(2, pages, PAGE_SIZE, self.k_heads, self.head_dim, dtype=self.cache_dtype, device=device),
            weights=1 + random(2, self.head_dim, device=device) / 8,
            scale=torch.full((1,), 0.5, device=device),
            positions=text_positions(tokens, device),
            slots=slots,
            table=self.op(device).table,
        )

    def bytes_moved(self, tokens: int) -> int:
        per_channel = 4 * self.q_heads + 2 * self.k_heads * (2 + self.cache_dtype.itemsize) + 4
        return tokens * self.head_dim * per_channel

    def split(self, x: Tensor) -> Sequence[Tensor]:
        return split_heads(x, self.head_dim, self.q_heads, self.k_heads, self.k_heads)

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        k_cache, v_cache = buffers.cache.flatten(1, 2)
        return [buffers.positions, buffers.slots, k_cache, v_cache], [buffers.table, buffers.weights, buffers.scale]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        positions, slots, k_cache, v_cache, table, weights, scale = inputs
        q, k, v = self.split(x)
        cos, sin = table[positions].chunk(2, dim=1)
        q, k = (
            rotated(torch.rms_norm(heads.float(), [self.head_dim], weight.float(), EPS), cos, sin, False)
            for heads, weight in ((q, weights[0]), (k, weights[1]))
        )
        for paged, rows in ((k_cache, k), (v_cache, v)):
            paged[slots] = (rows.float() / scale).clamp(-448, 448).to(paged.dtype) if self.fp8 else rows
        return q, k_cache, v_cache

    def ours(self, buffers: Buffers) -> Call:
        (q, k, v), (k_cache, v_cache), (q_weight, k_weight) = self.split(buffers.x), buffers.cache, buffers.weights
        op, positions, slots, scale = (
            self.op(q.device),
            buffers.positions,
            buffers.slots,
            buffers.scale if self.fp8 else None,
        )

        def call() -> Sequence[Tensor]:
            op.execute(
                q, k, v, positions=positions, q_out=q, q_weight=q_weight, k_weight=k_weight,
                k_cache=k_cache, v_cache=v_cache, slots=slots, k_scale=scale, v_scale=scale,
            )  # fmt: skip
            return q, k_cache, v_cache

        return call

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm, "vLLM chain": self.vllm_chain, "SGLang chain": self.sglang_chain}

    def vllm(self, buffers: Buffers) -> Call:
        tokens, (k_cache, v_cache) = len(buffers.x), buffers.cache
        outputs = [
            unwritten(tokens, heads * self.head_dim, device="cuda")
            for heads in (self.q_heads, self.k_heads, self.k_heads)
        ]
        tensors = (
            buffers.x,
            *buffers.weights,
            *buffers.table.chunk(2, dim=1),
            buffers.positions,
            buffers.slots,
            k_cache,
            v_cache,
        )
        geometry = (self.head_dim, self.q_heads, self.k_heads, self.head_dim // 2, EPS, 0.0)
        quantization = ("fp8", 1.0, buffers.scale, buffers.scale) if self.fp8 else ()
        kernel = peers.vllm_ops().fused_qknorm_rope_cache
        return returning((outputs[0], k_cache, v_cache), kernel, *outputs, *tensors, *geometry, *quantization)

    def vllm_chain(self, buffers: Buffers) -> Call:
        geometry = (self.q_heads, self.k_heads, self.k_heads, self.head_dim, EPS)
        arguments = (buffers.x, *geometry, *buffers.weights, buffers.table, True, buffers.positions)
        return self._then_cache(
            buffers, returning(self.split(buffers.x), peers.vllm_ops().fused_qk_norm_rope, *arguments)
        )

    def sglang_chain(self, buffers: Buffers) -> Call:
        q, k, _ = (heads.flatten(1) for heads in self.split(buffers.x))
        kernel = peers.sglang("attention.qk_norm_rope").qk_norm_rope
        arguments = (q, k, *buffers.weights, buffers.table, buffers.positions, self.head_dim, EPS)
        return self._then_cache(buffers, lambda: [kernel(*arguments)])

    def _then_cache(self, buffers: Buffers, norm_and_rope: Call) -> Call:
        (_, k, v), (k_cache, v_cache) = self.split(buffers.x), buffers.cache
        write = peers.vllm_ops("_C_cache_ops").reshape_and_cache_flash
        arguments = (k, v, k_cache, v_cache, buffers.slots, "fp8" if self.fp8 else "auto", buffers.scale, buffers.scale)

        def call() -> Sequence[Tensor]:
            q = norm_and_rope()[0]
            write(*arguments)
            return q, k_cache, v_cache

        return call


@cache
def shuffled_slots(tokens: int, page_size: int, device: str) -> tuple[Tensor, int]:
    """Slots in shuffled pages, and the page count: a page a token at decode, and full pages at prefill."""
    per_page = 1 if tokens <= MAX_DECODE_TOKENS else page_size
    pages, token = ceil_div(tokens, per_page), torch.arange(tokens)
    shuffled = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    return (shuffled[token // per_page] * page_size + token % per_page).to(device), pages


WORKLOADS = [
    Fused(label="Qwen3-8B 32/8x128", q_heads=32, k_heads=8, between_gemms=True),
    Fused(label="Qwen3-8B 32/8x128, FP8 cache", q_heads=32, k_heads=8, cache_dtype=torch.float8_e4m3fn),
    Fused(label="Qwen3-235B 64/4x128", q_heads=64, k_heads=4),
]
