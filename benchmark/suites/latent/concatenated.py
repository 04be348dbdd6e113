"""The forms that write Q to a new tensor, with its still channels in front."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmark import peers
from benchmark.suites.fused import EPS
from benchmark.suites.latent.common import FP8, PAGE_SIZE, Latent, projected_q_pe
from benchmark.suites.tail import TAIL
from benchmark.workload import DTYPE, Buffers, Call, Provider, random, returning


@dataclass(frozen=True, kw_only=True)
class Concatenated(Latent):
    """Absorbed decode, where a GEMM has made each head's `q_nope` as wide as the latent."""

    nope_dim: int = 512

    def queries(self, tokens: int, device: str) -> dict[str, Tensor | None]:
        shape, dtype = (tokens, self.heads, self.nope_dim + TAIL), FP8 if self.is_static else DTYPE
        return {
            "q_pe": projected_q_pe(tokens, self.heads, device),
            "q_nope": random(tokens, self.heads, self.nope_dim, device=device),
            "q_out": torch.zeros(shape, dtype=dtype, device=device),
        }

    def peers(self) -> dict[str, Provider]:
        found: dict[str, Provider] = {"vLLM": self.vllm, "SGLang chain": self.sglang_chain}
        return found | ({"FlashInfer": self.flashinfer} if self.is_static else {})

    def vllm(self, b: Buffers) -> Call:
        name = f"fused_kimi_k3_mla_decode_q_concat_kv_cache{'_fp8' * self.is_static}_insert"
        tensors = b.q_nope, b.q_pe, b.latent, b.k_pe, b.q_out, b.cache, b.slots, *[b.scale] * 2 * self.is_static
        return returning(self.outputs(b), getattr(peers.vllm_ops(), name), *tensors, PAGE_SIZE, b.positions, b.table)

    def sglang_chain(self, b: Buffers) -> Call:
        rope = peers.sglang("attention.rope").apply_rope_inplace
        write = getattr(peers.sglang("attention.set_mla_kv_concat_q"), f"set_mla_kv_concat_q{'_fp8' * self.is_static}")
        rows, k_pe = b.cache.flatten(0, 1), b.k_pe[:, None]

        def call() -> Sequence[Tensor]:
            rope(b.q_pe, k_pe, b.table, b.positions, is_neox=False)
            return b.cache, write(rows, b.slots, b.latent, b.k_pe, b.q_nope, b.q_pe)

        return call

    def flashinfer(self, b: Buffers) -> Call:
        """It finds a slot by a sequence's pages, so all the tokens are of one sequence that has every page."""
        integers: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
        pages, bounds = torch.arange(len(b.cache), **integers), torch.tensor([0, len(b.cache)], **integers)
        sequences, (q_nope_out, q_pe_out) = torch.zeros(len(b.x), **integers), b.q_out.split([self.nope_dim, TAIL], 2)
        return returning(
            self.outputs(b),
            peers.module("flashinfer.rope").rope_quantize_fp8_append_paged_kv_cache,
            *(b.q_pe, b.k_pe, b.q_nope, b.latent, None, b.table, b.positions),
            *(b.cache.split([self.latent_dim, TAIL], dim=2), pages, bounds, sequences, b.slots.int()),
            is_neox=False,
            page_size=PAGE_SIZE,
            q_rope_out=q_pe_out,
            q_nope_out=q_nope_out,
            enable_pdl=True,
        )


@dataclass(frozen=True, kw_only=True)
class V4WithQuery(Latent):
    """DeepSeek V4's query is one tensor, which its peer turns into a new one."""

    latent_dim: int = 448
    nope_dim: int = 448
    cache_format: Any = "v4"

    def queries(self, tokens: int, device: str) -> dict[str, Tensor | None]:
        q = random(tokens, self.heads, self.nope_dim + TAIL, device=device)
        return {"q": q, "q_pe": q[..., -TAIL:], "q_nope": q[..., :-TAIL], "q_out": torch.zeros_like(q)}

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm}

    def vllm(self, b: Buffers) -> Call:
        kernel = peers.vllm_ops().fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
        arguments = b.q, b.x, b.cache.flatten(1), b.slots, b.positions, b.table, self.heads, EPS, PAGE_SIZE, False
        return lambda: (b.cache, kernel(*arguments))
