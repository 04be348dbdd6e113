"""vLLM's DeepSeek V4 and V4.1."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmark import peers
from benchmark.suites.fused import EPS
from benchmark.suites.latent.common import FP8, PAGE_SIZE
from benchmark.suites.mla.common import Hook, normed, turned
from benchmark.workload import Buffers, Call, Provider, random, returning
from rope_kernels.integrations.vllm import deepseek_v4

# FlashMLA's Q has this many heads, and the output projection takes them in groups of eight.
PADDED_HEADS, HEADS_PER_GROUP = 64, 8


@dataclass(frozen=True, kw_only=True)
class V4Prologue(Hook):
    q_norm: bool = True

    @property
    def is_packed(self) -> bool:
        return isinstance(self.cache_format, str)

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 512, device)
        b.x, b.q = random(tokens, 512, device=device), random(tokens, self.heads, 512, device=device)
        b.q_out = torch.zeros_like(b.q, dtype=FP8) if self.is_static else b.q
        return b

    def bytes_a_token(self) -> int:
        written = 2 * PADDED_HEADS if self.is_packed else self.heads * (1 if self.is_static else 2)
        return 512 * (2 * self.heads + written) + self.row_bytes(512)

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, lambda kind: getattr(deepseek_v4, f"deepseek_v4_{kind.split('_')[-1]}_insert"))

    def peers(self) -> dict[str, Provider]:
        name = "fused_deepseek_v4_qnorm_rope_kv_rope_{}_insert"
        return {"vLLM": lambda b: self._call(b, lambda kind: getattr(peers.vllm_ops(), name.format(kind)))}

    def _call(self, b: Buffers, find: Callable[[str], Any]) -> Call:
        places, options = (b.slots, b.positions, b.table), (EPS, PAGE_SIZE, self.q_norm)
        if self.is_packed:
            arguments = b.q, b.x, b.cache.flatten(1), *places, PADDED_HEADS, *options, self.cache_format == "v4.1"
            kernel = partial(find("quant"), *arguments)
            return lambda: (kernel(), b.cache)
        if self.is_static:
            tensors = b.q, b.x, b.q_out, b.cache, *places, b.scale, b.reciprocal
            return returning([b.q_out, b.cache], find("full_cache_fp8"), *tensors, *options)
        return returning([b.q, b.cache], find("full_cache_bf16"), b.q, b.x, b.cache, *places, *options)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        padding = 0, 0, 0, (PADDED_HEADS - self.heads) * self.is_packed
        q = torch.nn.functional.pad(turned(normed(b.q) if self.q_norm else b.q, b), padding)
        return [q, turned(b.x[:, None], b)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self.unscaled(outputs[0]), self.rows(outputs[1], b.slots)]


class CompressedRow(Hook):
    """A row stands for two tokens, and every token here is the second."""

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 512, device)
        b.x, b.seconds, b.positions = random(tokens, 512, device=device), b.positions | 1, b.positions & -2
        return b

    def bytes_a_token(self) -> int:
        return self.row_bytes(512)

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, deepseek_v4)

    def peers(self) -> dict[str, Provider]:
        name = "vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache"
        return {"vLLM": lambda b: self._call(b, peers.module(name))}

    def _call(self, b: Buffers, module: Any) -> Call:
        return returning([b.cache], module.rope_quant_insert, b.x, b.seconds, b.table, b.cache, b.slots, 2)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [turned(b.x[:, None], b)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self.rows(outputs[0], b.slots)]


class IndexerQuery(Hook):
    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 1, device)
        b.x, b.weights = random(tokens, self.heads, 128, device=device), random(tokens, self.heads, device=device)
        return b

    def bytes_a_token(self) -> int:
        return 390 * self.heads

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, deepseek_v4)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": lambda b: self._call(b, peers.module("vllm.models.deepseek_v4.common.ops.fused_indexer_q"))}

    def _call(self, b: Buffers, module: Any) -> Call:
        return partial(module.fused_indexer_q_rope_quant, b.positions, b.x, b.table, b.weights, 128**-0.5, 0.125)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [turned(b.x, b) * b.weights[..., None] * 128**-0.5 * 0.125]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [outputs[0].float() * outputs[1][..., None]]


class Output(Hook):
    """The real heads of attention's padded output."""

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 1, device)
        b.x = random(tokens, PADDED_HEADS, 512, device=device)[:, : self.heads]
        return b

    def bytes_a_token(self) -> int:
        return self.heads * (3 * 512 + 16)

    def ours(self, buffers: Buffers) -> Call:
        return self._call(buffers, deepseek_v4)

    def peers(self) -> dict[str, Provider]:
        name = "vllm.models.deepseek_v4.common.ops.fused_inv_rope_fp8_quant"
        return {"vLLM": lambda b: self._call(b, peers.module(name))}

    def _call(self, b: Buffers, module: Any) -> Call:
        groups = self.heads // HEADS_PER_GROUP, HEADS_PER_GROUP
        return partial(module.fused_inv_rope_fp8_quant, b.x, b.positions, b.table, *groups)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [turned(b.x, b, sign=-1)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [outputs[0].float() * outputs[1].repeat_interleave(128, dim=2)]
