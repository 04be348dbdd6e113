"""vLLM's DeepSeek V3.2, GLM-5 and Kimi K3."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmark import peers
from benchmark.suites.fused import EPS
from benchmark.suites.latent.common import FP8, PAGE_SIZE, TABLE, projected_q_pe
from benchmark.suites.mla.common import Hook, norm_weight, normed, turned
from benchmark.suites.tail import TAIL, angle_table
from benchmark.workload import DTYPE, Buffers, Call, Provider, random, returning
from rope_kernels.integrations.vllm import deepseek_v32, kimi_mla, mla_cache

TOPK = 2048


def cache_dtype(hook: Hook) -> str:
    return next(name for name, each in mla_cache.FORMATS.items() if each == hook.cache_format)


@dataclass(frozen=True, kw_only=True)
class SparsePrologue(Hook):
    """Both sides have two launches, and the projection of Q that comes between them is left out."""

    q_rank: int = 1536
    index_heads: int = 64
    interleaved: bool = False

    def buffers(self, tokens: int, device: str) -> Buffers:
        b, index = self.step(tokens, 576, device), random(tokens, 128 + self.index_heads, device=device)
        b.x, b.table = random(tokens, self.q_rank + 576, device=device), _narrow_table(device)
        q_c, kv_c, k_pe = b.x.split([self.q_rank, 512, TAIL], dim=1)
        b.row = deepseek_v32.Row(
            *(b.positions, q_c, norm_weight(self.q_rank, device), EPS, kv_c, norm_weight(512, device), EPS, k_pe),
            *(b.table, index[:, :128], 1 + torch.randn(128, device=device) / 8, torch.randn(128, device=device), EPS),
            *(b.table, torch.zeros(tokens, TOPK, dtype=torch.int32, device=device), b.slots, b.slots),
            indexer_k_cache=b.cache.new_zeros(len(b.cache), PAGE_SIZE, 132, dtype=torch.uint8),
            mla_kv_cache=b.cache,
            mla_kv_cache_dtype=cache_dtype(self),
            mla_k_scale=b.scale,
            has_indexer=bool(self.index_heads),
            index_rope_interleave=self.interleaved,
            kv_c_out=torch.empty_like(kv_c),
            k_pe_out=torch.empty_like(k_pe),
        )
        index_q = random(tokens, self.index_heads, 128, device=device)
        q_nope = random(self.heads, tokens, 512, device=device).transpose(0, 1)
        b.query = deepseek_v32.Query(
            *(b.positions, projected_q_pe(tokens, self.heads, device), b.table, index_q, b.table, q_nope, b.scale),
            *(index[:, 128:], 128**-0.5, 0.125, bool(self.index_heads), self.interleaved, self.is_static),
        )
        return b

    def bytes_a_token(self) -> int:
        q, index = self.heads * (3 * 576 if self.is_static else 4 * TAIL), 390 * (self.index_heads + 1) + 4 * TOPK
        return 4 * self.q_rank + self.row_bytes(576) + 2 * 576 + q + index * bool(self.index_heads)

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, deepseek_v32.normalize_q, deepseek_v32.launch)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm}

    def vllm(self, b: Buffers) -> Call:
        kernels = peers.module("vllm.models.deepseek_v32.common.kernels")
        return self._call(b, lambda row: kernels.fused_norm_rope(*row), lambda _, query: kernels.fused_q(*query))

    def _call(self, b: Buffers, first: Callable[..., Tensor], second: Callable[..., Any]) -> Call:
        def call() -> Sequence[Tensor]:
            q_c, (index_q, weights, q) = first(row := b.row), second(b.row, b.query)
            of_indexer = [index_q, weights, row.indexer_k_cache, row.topk] if self.index_heads else []
            return [q_c, q, b.cache, row.kv_c_out, row.k_pe_out, *of_indexer]

        return call

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        row, query = b.row, b.query
        latent, k_pe = normed(row.kv_c, row.kv_weight), turned(row.k_pe[:, None], b)[:, 0]
        q = turned(torch.cat([query.q_nope, query.q_pe], dim=2) if self.is_static else query.q_pe, b)
        values = [normed(row.q_c, row.q_weight), q, torch.cat([latent, k_pe], dim=1), latent, k_pe]
        if not self.index_heads:
            return values
        k = torch.layer_norm(row.index_k.float(), [128], row.index_k_weight, row.index_k_bias, EPS)[:, None]
        weights = query.index_weights.float()[..., None] * query.softmax_scale * query.head_scale
        index_q, k = (turned(x, b, 0, self.interleaved) for x in (query.index_q, k))
        return [*values, index_q * weights, k, torch.full_like(row.topk, -1)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        q_c, q, cache, latent, k_pe, *of_indexer = outputs
        values = [q_c, self.unscaled(q), self.rows(cache, b.slots), latent, k_pe]
        if not of_indexer:
            return values
        index_q, weights, keys, topk = of_indexer
        codes, scales = keys.flatten(1).split([128 * PAGE_SIZE, 4 * PAGE_SIZE], dim=1)
        k = codes.view(FP8).float().view(-1, 128) * scales.view(torch.float32).reshape(-1, 1)
        return [*values, index_q.float() * weights[..., None], k[b.slots], topk]


class RowAlone(Hook):
    """A model with no `k_pe`. Its packed rows keep room for one."""

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 576 if self.cache_format else 512, device)
        b.x = random(tokens, 512, device=device)
        return b

    def bytes_a_token(self) -> int:
        return self.row_bytes(512)

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, mla_cache.concat_and_cache_mla)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": lambda b: self._call(b, peers.vllm_ops("_C_cache_ops").concat_and_cache_mla)}

    def _call(self, b: Buffers, write: Callable[..., None]) -> Call:
        return returning([b.cache], write, b.x, b.x[:, :0], b.cache, b.slots, cache_dtype(self), b.scale)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [torch.nn.functional.pad(b.x, (0, TAIL * bool(self.cache_format)))]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self.rows(outputs[0], b.slots)]


class KimiDecode(Hook):
    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 576, device)
        b.q = random(self.heads, tokens, 512, device=device).transpose(0, 1), projected_q_pe(tokens, self.heads, device)
        b.row = random(tokens, 512, device=device), random(tokens, 576, device=device)[:, 512:]
        b.q_out = torch.zeros(tokens, self.heads, 576, dtype=FP8 if self.is_static else DTYPE, device=device)
        return b

    def bytes_a_token(self) -> int:
        return (3 if self.is_static else 4) * 576 * self.heads + self.row_bytes(576)

    def ours(self, buffers: Buffers) -> Call:
        unscaled = partial(kimi_mla.kimi_k3_decode_insert, self.cache_format)
        return self._call(buffers, kimi_mla.kimi_k3_decode_fp8_insert if self.is_static else unscaled)

    def peers(self) -> dict[str, Provider]:
        kind = "kv_cache_fp8" if self.is_static else "ds_mla" if self.cache_format else "kv_cache"
        name = f"fused_kimi_k3_mla_decode_q_concat_{kind}_insert"
        return {"vLLM": lambda b: self._call(b, getattr(peers.vllm_ops(), name))}

    def _call(self, b: Buffers, kernel: Callable[..., None]) -> Call:
        outputs, scales = [b.q_out, b.cache], [b.reciprocal] * 2 * self.is_static
        return returning(outputs, kernel, *b.q, *b.row, *outputs, b.slots, *scales, PAGE_SIZE, None, None)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [torch.cat(b.q, dim=2), torch.cat(b.row, dim=1)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self.unscaled(outputs[0]), self.rows(outputs[1], b.slots)]


@cache
def _narrow_table(device: str) -> Tensor:
    """These models keep their table in their own dtype."""
    table: Tensor = angle_table(TABLE, device).to(DTYPE)
    return table
