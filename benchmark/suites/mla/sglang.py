"""SGLang's MLA models. Its hooks import the engine, so these make the hooks' calls of our ops themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.activation import FORMULAS
from benchmark.suites.fused import EPS
from benchmark.suites.latent.common import PAGE_SIZE, TABLE, projected_q_pe
from benchmark.suites.mla.common import Hook, norm_weight, normed, turned
from benchmark.suites.mla.v4 import PADDED_HEADS
from benchmark.suites.tail import TAIL, complex_table
from benchmark.workload import DTYPE, Buffers, Call, Provider, random, returning
from rope_kernels.integrations.engines.calls import activate_quantized
from rope_kernels.integrations.engines.latent import cache_latent, v4_parts, v4_query
from rope_kernels.tiling import ceil_div


class Prologue(Hook):
    """With no heads it has no RoPE. SGLang's norm is in line here, where a layer may run it on a second stream."""

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 576, device)
        b.cache = rk.latent_cache(len(b.cache) + 1, PAGE_SIZE, cache_format=self.cache_format, device=device)
        b.slots, b.pool = b.slots + PAGE_SIZE, b.cache.flatten(0, 1)[:, None]  # its first page is for padding
        b.latent, b.k_pe = random(tokens, 1, 1536 + 576, device=device).split([1536, 512, TAIL], dim=2)[1:]
        b.q_pe, b.weight = projected_q_pe(tokens, self.heads, device), norm_weight(512, device)
        return b

    def bytes_a_token(self) -> int:
        return self.row_bytes(576) + 2 * 576 + 4 * TAIL * self.heads

    def ours(self, buffers: Buffers) -> Call:
        b, options = buffers, {"norm": "latent", "eps": EPS, "padding_slot": 0}
        turning = {"positions": b.positions, "table": b.table, "k_pe_out": b.k_pe, "q_pe": b.q_pe, "q_out": b.q_pe}
        more = {"weight": b.weight, "latent_out": b.latent, "options": options, **(turning if self.heads else {})}
        return returning([b.cache, b.q_pe], cache_latent, b.latent, b.k_pe, b.pool, b.slots, self.cache_format, **more)

    def peers(self) -> dict[str, Provider]:
        return {"SGLang": self.sglang}

    def sglang(self, b: Buffers) -> Call:
        norm, rope = peers.module("sgl_kernel").rmsnorm, peers.sglang("attention.rope").apply_rope_inplace
        pool = peers.module("sglang.srt.mem_cache.memory_pool")

        def call() -> Sequence[Tensor]:
            row = norm(b.latent[:, 0], b.weight, EPS)[:, None], b.k_pe
            if self.heads:
                rope(b.q_pe, b.k_pe, b.table, b.positions, is_neox=False)
            pool.set_mla_kv_buffer_triton(
                b.pool, b.slots, *(pool.quantize_k_cache_separate(*row) if self.cache_format else row)
            )
            return b.cache, b.q_pe

        return call

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        row = torch.cat([normed(b.latent, b.weight), b.k_pe], dim=2)
        return [turned(row, b) if self.heads else row, turned(b.q_pe, b)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self.rows(outputs[0], b.slots), outputs[1]]


@dataclass(frozen=True, kw_only=True)
class V4QueryAndRow(Hook):
    """Q goes to the first heads of a padded buffer."""

    q_eps: float | None = EPS
    cache_format: Any = "v4"

    def buffers(self, tokens: int, device: str) -> Buffers:
        b = self.step(tokens, 512, device)
        b.x, b.q = random(tokens, 1536, device=device)[:, -512:], random(tokens, self.heads, 512, device=device)
        b.q_out, b.weight = b.q.new_zeros(tokens, PADDED_HEADS, 512)[:, : self.heads], norm_weight(512, device)
        b.narrow_slots, b.angles = b.slots.int(), complex_table(TABLE, device)
        return b

    def bytes_a_token(self) -> int:
        return self.row_bytes(512) + 4 * 512 * self.heads

    def ours(self, buffers: Buffers) -> Call:
        b, more = buffers, v4_query(buffers.q, buffers.q_out, self.q_eps)
        more["options"] |= {"norm": "row", "eps": EPS}
        more |= {"positions": b.positions, "table": b.angles, "weight": b.weight}
        return returning([b.q_out, b.cache], cache_latent, *v4_parts(b.x), b.cache, b.narrow_slots, "v4", **more)

    def peers(self) -> dict[str, Provider]:
        return {"SGLang": self.sglang}

    def sglang(self, b: Buffers) -> Call:
        kernels, turning = peers.sglang("attention.dsv4.norm_rope"), (b.angles, b.positions)

        def call() -> Sequence[Tensor]:
            kernels.fused_q_norm_rope(b.q, b.q_out, self.q_eps, *turning)
            kernels.fused_k_norm_rope_flashmla(b.x, b.weight, EPS, *turning, b.narrow_slots, b.cache._base, PAGE_SIZE)
            return b.q_out, b.cache

        return call

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [turned(normed(b.q) if self.q_eps else b.q, b), turned(normed(b.x, b.weight)[:, None], b)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [outputs[0], self.rows(outputs[1], b.slots)]


class MaskedSitu(Hook):
    """The tokens are the live rows of all the experts, which take them in turn."""

    experts, room, width, betas = 8, 512, 3072, (4.0, 25.0)

    def buffers(self, tokens: int, device: str) -> Buffers:
        counts = (tokens + torch.arange(self.experts, dtype=torch.int32, device=device)) // self.experts
        codes, scales = rk.FP8().allocate((self.experts, self.room, self.width), device)
        x = torch.zeros(self.experts, self.room, 2 * self.width, dtype=DTYPE, device=device)
        x[:, : ceil_div(tokens, self.experts)].normal_()
        return Buffers(x=x, codes=codes, scales=scales, counts=counts)

    def bytes_a_token(self) -> int:
        return 5 * self.width + self.width // 32

    def ours(self, buffers: Buffers) -> Call:
        b, (beta, linear_beta) = buffers, self.betas
        arguments = "situ_and_mul", rk.FP8(), b.x, b.codes, b.scales
        return returning(
            arguments[3:], activate_quantized, *arguments, counts=b.counts, beta=beta, linear_beta=linear_beta
        )

    def peers(self) -> dict[str, Provider]:
        return {"SGLang": self.sglang}

    def sglang(self, b: Buffers) -> Call:
        kernel: Any = peers.sglang("moe.kimi_k3_situ_and_mul_quant").situ_and_mul_masked_post_quant
        outputs = b.codes, b.scales
        return returning(outputs, kernel, b.x, *outputs, 128, b.counts, *self.betas, topk=self.experts)

    def exact(self, b: Buffers) -> Sequence[Tensor]:
        return [FORMULAS["situ_and_mul"](*self._live(b.x, b).float().chunk(2, dim=1), *self.betas)]

    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        return [self._live(outputs[0].float(), b) * self._live(outputs[1], b).repeat_interleave(128, dim=1)]

    def _live(self, x: Tensor, b: Buffers) -> Tensor:
        return x[torch.arange(self.room, device=x.device) < b.counts[:, None]]
