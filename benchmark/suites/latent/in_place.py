"""The forms that turn `q_pe` where it is, or have no Q. A chain ends in vLLM's cache write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmark import peers
from benchmark.suites.fused import EPS
from benchmark.suites.latent.common import PAGE_SIZE, TABLE, Latent, projected_q_pe
from benchmark.suites.tail import TAIL, angle_table, complex_table
from benchmark.workload import DTYPE, Buffers, Call, Provider, random, returning


class InPlace(Latent):
    def queries(self, tokens: int, device: str) -> dict[str, Tensor | None]:
        q_pe = projected_q_pe(tokens, self.heads, device)
        return {"q_pe": q_pe, "q_nope": None, "q_out": q_pe}

    def peers(self) -> dict[str, Provider]:
        fused: dict[str, Provider] = {"vLLM Triton": self.vllm_triton} if self.norm else {"vLLM": self.vllm}
        return fused | {"vLLM chain": self.vllm_chain, "SGLang chain": self.sglang_chain}

    def vllm(self, b: Buffers) -> Call:
        kernel = peers.vllm_ops("_C_cache_ops").concat_and_cache_mla_rope_fused
        tensors = b.positions, b.q_pe, b.k_pe, b.latent, _narrow_table()
        return returning(self.outputs(b), kernel, *tensors, False, b.slots, b.cache, "auto", b.scale)

    def vllm_triton(self, b: Buffers) -> Call:
        """Its first kernel also normalizes the query's latent, which is not our job, so that gets 32 values."""
        kernels, tiny = peers.module("vllm.models.deepseek_v32.common.kernels"), random(2, 16, device="cuda")
        row = b.positions, tiny, tiny[0], EPS, b.latent, b.weight, EPS, b.k_pe, b.table
        no_indexer = None, None, None, EPS, None, torch.zeros(2, 16, dtype=torch.int32, device="cuda")
        paged = {"slot_mapping": b.slots, "mla_kv_cache": b.cache, "mla_kv_cache_dtype": "fp8_ds_mla"}
        query = b.positions, b.q_pe, b.table, None, None, b.latent[:, None].expand(-1, self.heads, -1), b.scale

        def call() -> Sequence[Tensor]:
            kernels.fused_norm_rope(*row, *no_indexer, **paged, mla_k_scale=b.scale, has_indexer=False)
            return b.cache, kernels.fused_q(*query, None, 1.0, 1.0, has_indexer=False, quantize_mqa=False)[2]

        return call

    def vllm_chain(self, b: Buffers) -> Call:
        rope = peers.vllm_ops().rotary_embedding
        return self._chain(b, partial(rope, b.positions, b.q_pe, b.k_pe[:, None], TAIL, _narrow_table(), False))

    def sglang_chain(self, b: Buffers) -> Call:
        rope = peers.sglang("attention.rope").apply_rope_inplace
        return self._chain(b, partial(rope, b.q_pe, b.k_pe[:, None], b.table, b.positions, is_neox=False))

    def _chain(self, b: Buffers, rope: Callable[[], object]) -> Call:
        """The norm is torch's one kernel, which needs a contiguous latent."""
        write, name = peers.vllm_ops("_C_cache_ops").concat_and_cache_mla, "fp8_ds_mla" if self.cache_format else "auto"
        given = b.latent.contiguous()

        def call() -> Sequence[Tensor]:
            latent = torch.rms_norm(given, [self.latent_dim], b.weight, EPS) if self.norm else b.latent
            rope()
            write(latent, b.k_pe, b.cache, b.slots, name, b.scale)
            return self.outputs(b)

        return call


@dataclass(frozen=True, kw_only=True)
class V4Row(Latent):
    latent_dim: int = 448
    cache_format: Any = "v4"

    def queries(self, tokens: int, device: str) -> dict[str, Tensor | None]:
        return dict.fromkeys(("q_pe", "q_nope", "q_out"))

    def peers(self) -> dict[str, Provider]:
        return {"SGLang": self.sglang} if self.norm else {"vLLM": self.vllm}

    def vllm(self, b: Buffers) -> Call:
        kernel = peers.vllm_ops().fused_deepseek_v4_kv_rope_insert
        return returning([b.cache], kernel, b.x, b.cache, b.slots, b.positions, b.table, PAGE_SIZE)

    def sglang(self, b: Buffers) -> Call:
        kernel = peers.sglang("attention.dsv4.norm_rope").fused_k_norm_rope_flashmla
        tensors = complex_table(TABLE), b.positions, b.slots.int(), b.cache._base
        return returning([b.cache], kernel, b.x, b.weight, EPS, *tensors, PAGE_SIZE)


@cache
def _narrow_table() -> Tensor:
    """vLLM keeps its table in the model's dtype."""
    table: Tensor = angle_table(TABLE, "cuda").to(DTYPE)
    return table
