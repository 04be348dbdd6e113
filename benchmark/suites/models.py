"""What a plugin launches for a model's attention, against the engine's own kernels for the same steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.fused import EPS, PAGE_SIZE, shuffled_slots
from benchmark.workload import (
    DTYPE,
    EAGER,
    OURS,
    TABLE_ROWS,
    Buffers,
    Call,
    Provider,
    Workload,
    as_heads,
    random,
    rotated,
    text_positions,
    unwritten,
)

FP8 = torch.float8_e4m3fn
MROPE_SECTION = (11, 11, 10)


@dataclass(frozen=True, kw_only=True)
class Attention(Workload):
    """The steps between the QKV projection and attention. Each provider returns Q, the two caches and any gate.

    Attributes:
        norm_offset: What is added to the weights of the QK-norm, or None with no norm.
    """

    suite = "models"
    tokens: tuple[int, ...] = (1, 32, 4096)
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    v_head_dim: int | None = None
    norm_offset: float | None = None
    v_norm: bool = False
    v_multiplier: float = 1.0
    q_gate: bool = False
    mrope: bool = False
    fp8_cache: bool = False

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def widths(self) -> list[int]:
        return [
            self.q_heads * self.head_dim * (1 + self.q_gate),
            self.k_heads * self.head_dim,
            self.k_heads * self.v_dim,
        ]

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else DTYPE

    @property
    def read_q_heads(self) -> int:
        return self.q_heads

    def construct_with(self, **options: Any) -> rk.Forward:
        return rk.FusedRoPEForward(
            num_heads=self.read_q_heads, num_kv_heads=self.k_heads, head_dim=self.head_dim, rotary_dim=self.rotary_dim,
            v_head_dim=self.v_dim, qk_norm=self.norm_offset is not None, weight_offset=self.norm_offset or 0.0, eps=EPS,
            v_norm=self.v_norm, v_multiplier=self.v_multiplier, q_gate=self.q_gate, cache_dtype=self.cache_dtype,
            mrope_section=MROPE_SECTION if self.mrope else None, mrope_interleaved=self.mrope, short_slots=True,
            pdl=self.pdl, **options,
        )  # fmt: skip

    def buffers_with(self, tokens: int, device: str, table_dtype: torch.dtype, **own: Any) -> Buffers:
        positions = text_positions(tokens, device)
        return Buffers(
            x=random(tokens, sum(self.widths), device=device),
            weights=1 - (self.norm_offset or 0) + random(2, self.head_dim, device=device) / 8,
            positions=positions.repeat(3, 1) if self.mrope else positions,
            table=_table(self.rotary_dim, table_dtype, device),
            **own,
        )

    def bytes_moved(self, tokens: int) -> int:
        q, k, v = self.widths
        return tokens * (4 * q + (k + v) * (2 + self.cache_dtype.itemsize) + 2 * self.rotary_dim)

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [buffers.positions, buffers.slots], [buffers.table, buffers.weights, buffers.scale, *buffers.caches]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        positions, slots, table, weights, scale, *caches = inputs
        q, k, v, *gate = self.steps(x, positions, table, weights, scale)
        for paged, rows in zip(caches, (k, v), strict=True):
            paged[slots // paged.shape[1], slots % paged.shape[1]] = _quantized(rows, scale) if self.fp8_cache else rows
        return q, *caches, *gate

    def steps(self, x: Tensor, positions: Tensor, table: Tensor, weights: Tensor, scale: Tensor) -> list[Tensor]:
        """The heads of Q, K, V and any gate, as attention and the cache's write take them."""
        q, k, v = x.split(self.widths, dim=1)
        q, k, v, gate = as_heads(q, self.head_dim), as_heads(k, self.head_dim), as_heads(v, self.v_dim), []
        if self.q_gate:
            q, gate = q[:, ::2], [q[:, 1::2]]
        if self.norm_offset is not None:
            q, k = (
                torch.rms_norm(heads.float(), [self.head_dim], weight.float() + self.norm_offset, EPS)
                for heads, weight in zip((q, k), weights, strict=True)
            )
        if self.rotary_dim:
            angles, dim = table[positions[0] if self.mrope else positions].float().chunk(2, dim=1), self.rotary_dim
            q, k = (
                torch.cat([rotated(h[..., :dim], angles[0], angles[1], False), h[..., dim:].to(DTYPE)], -1)
                for h in (q, k)
            )
        if self.v_norm:
            v = torch.rms_norm(v.float(), [self.v_dim], None, EPS).to(DTYPE)
        return [q, k, v if self.v_multiplier == 1 else v * self.v_multiplier, *gate]

    def launch(self, buffers: Buffers, **outputs: Tensor) -> Call:
        arguments = {"positions": buffers.positions, "cos_sin": buffers.table, "slots": buffers.slots, **outputs}
        arguments |= dict(zip(("k_cache", "v_cache"), buffers.caches, strict=True))
        if self.norm_offset is not None:
            arguments |= dict(zip(("q_weight", "k_weight"), buffers.weights, strict=True))
        if self.fp8_cache:
            arguments |= {"k_scale": buffers.scale, "v_scale": buffers.scale}
        gate = [self.new_q(buffers, DTYPE)] * self.q_gate
        op, inputs = self.op(buffers.x.device), list(buffers.x.split(self.widths, dim=1))
        if self.read_q_heads < self.q_heads:
            inputs[0] = arguments["q_out"] = inputs[0][:, : self.head_dim]
        arguments |= dict(zip(["gate_out"], gate, strict=False))

        def call() -> Sequence[Tensor]:
            op.execute(*inputs, **arguments)
            return outputs["q_out"], *buffers.caches, *gate

        return call

    def new_q(self, buffers: Buffers, dtype: torch.dtype) -> Tensor:
        return unwritten(len(buffers.x), self.q_heads * self.head_dim, device=buffers.x.device.type).to(dtype)

    def providers(self) -> dict[str, Provider]:
        return {OURS: self.ours, **self.peers(), EAGER: self.eager}


@dataclass(frozen=True, kw_only=True)
class InVllm(Attention):
    """By default Inductor writes vLLM's steps, but for a gated Q. With an FP8 cache, Q is quantized too."""

    def construct(self) -> rk.Forward:
        return self.construct_with(table_dtype=DTYPE, per_head_scales=True, q_dtype=self.cache_dtype)

    def buffers(self, tokens: int, device: str) -> Buffers:
        slots, pages = shuffled_slots(tokens, PAGE_SIZE, device)
        shape = pages, PAGE_SIZE, self.k_heads, self.head_dim + self.v_dim
        cache = torch.zeros(shape, dtype=self.cache_dtype, device=device)
        own = {"slots": slots, "cache": cache, "caches": cache.split(self.head_dim, -1)}
        return self.buffers_with(tokens, device, DTYPE, scale=torch.full((1,), 0.5, device=device), **own)

    def steps(self, x: Tensor, positions: Tensor, table: Tensor, weights: Tensor, scale: Tensor) -> list[Tensor]:
        q, *others = super().steps(x, positions, table, weights, scale)
        return [_quantized(q, scale) if self.fp8_cache else q, *others]

    def ours(self, buffers: Buffers) -> Call:
        scale = {"q_scale": buffers.scale} if self.fp8_cache else {}
        return self.launch(buffers, q_out=self.new_q(buffers, self.cache_dtype), **scale)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm}

    def vllm(self, buffers: Buffers) -> Call:
        steps = self._gated_kernel(buffers) if self.q_gate else self._inductor(buffers)
        others = buffers.slots, "fp8" if self.fp8_cache else "auto", buffers.scale, buffers.scale
        if self.v_head_dim:
            writers = peers.module("vllm.v1.attention.ops.triton_reshape_and_cache_flash")
            write, caches = writers.triton_reshape_and_cache_flash_diffkv, [buffers.cache]
        else:
            write, caches = peers.vllm_ops("_C_cache_ops").reshape_and_cache_flash, buffers.caches

        def call() -> Sequence[Tensor]:
            q, k, v, *gate = steps()
            write(k, v, *caches, *others)
            return q, *buffers.caches, *gate

        return call

    def _inductor(self, buffers: Buffers) -> Call:
        for tensor in (buffers.x, buffers.positions):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        steps = _compiled_steps(self)
        return lambda: steps(buffers.x, buffers.positions, buffers.table, buffers.weights, buffers.scale)

    def _gated_kernel(self, buffers: Buffers) -> Call:
        kernel = peers.module("vllm.model_executor.layers.fused_qk_norm_rope").fused_qk_rmsnorm_rope_gate
        q_gate, k, v = buffers.x.split(self.widths, dim=1)
        sizes = self.q_heads, self.k_heads, self.head_dim, self.rotary_dim
        arguments = q_gate, k, *buffers.weights, buffers.table, buffers.positions, EPS, *sizes

        def call() -> Sequence[Tensor]:
            q, key, gate = kernel(*arguments, MROPE_SECTION if self.mrope else None, norm_beta=1.0)
            if self.fp8_cache:
                q, values = torch.empty_like(q, dtype=FP8), q
                peers.vllm_ops().static_scaled_fp8_quant(q, values, buffers.scale)
            return q, as_heads(key, self.head_dim), as_heads(v, self.head_dim), gate

        return call


@dataclass(frozen=True, kw_only=True)
class InSglang(Attention):
    """SGLang works in place. Its FP8 pool has no scales here, which would each be one more launch of its own."""

    @property
    def changes_v(self) -> bool:
        return self.v_norm or self.v_multiplier != 1

    @property
    def read_q_heads(self) -> int:
        """The plugin passes one head of a Q that stays as it is."""
        return self.q_heads if self.rotary_dim or self.norm_offset is not None else 1

    @property
    def has_fast_rope(self) -> bool:
        """Any other head has another kernel, with a 16-bit table."""
        return self.head_dim in (64, 128, 256, 512)

    @property
    def table_dtype(self) -> torch.dtype:
        return torch.float32 if self.has_fast_rope else DTYPE

    def construct(self) -> rk.Forward:
        return self.construct_with(table_dtype=self.table_dtype, padding_slot=0, v_out=self.changes_v)

    def buffers(self, tokens: int, device: str) -> Buffers:
        shapes = [(tokens + 1, 1, self.k_heads, width) for width in (self.head_dim, self.v_dim)]
        caches = [torch.zeros(shape, dtype=self.cache_dtype, device=device) for shape in shapes]
        own = {"slots": shuffled_slots(tokens, 1, device)[0] + 1, "caches": caches}
        return self.buffers_with(tokens, device, self.table_dtype, scale=torch.ones(1, device=device), **own)

    def ours(self, buffers: Buffers) -> Call:
        q, k, v = buffers.x.split(self.widths, dim=1)
        v_out = {"v_out": v} if self.changes_v else {}
        return self.launch(buffers, q_out=self.new_q(buffers, DTYPE) if self.q_gate else q, k_out=k, **v_out)

    def peers(self) -> dict[str, Provider]:
        return {"SGLang": self.sglang}

    def sglang(self, buffers: Buffers) -> Call:
        store = peers.sglang("kvcache.kvcache").store_cache
        rows = [each.flatten(1).view(torch.uint8) if self.fp8_cache else each.flatten(1) for each in buffers.caches]
        axes = torch.arange(self.rotary_dim // 2, device=buffers.x.device) % 3 if self.mrope else None

        def call() -> Sequence[Tensor]:
            q, k, v = buffers.x.split(self.widths, dim=1)
            q, k, *gate = self._gated_kernel(buffers, q, k, axes) if self.q_gate else self._in_place(buffers, q, k, v)
            v = v if self.v_multiplier == 1 else v * self.v_multiplier
            if self.fp8_cache:
                k, v = (each.to(FP8).view(torch.uint8) for each in (k, v))
            store(k, v, *rows, buffers.slots)
            return q, *buffers.caches, *gate

        return call

    def _gated_kernel(self, buffers: Buffers, q_gate: Tensor, k: Tensor, axes: Tensor | None) -> Any:
        kernel = peers.sglang("attention.fused_qk_rmsnorm_rope_gate").fused_qk_gemma_rmsnorm_rope_gate
        sizes = self.q_heads, self.k_heads, self.head_dim, self.rotary_dim
        return kernel(q_gate, k, *buffers.weights, buffers.table, buffers.positions, EPS, *sizes, mrope_axis_map=axes)

    def _in_place(self, buffers: Buffers, q: Tensor, k: Tensor, v: Tensor) -> Any:
        heads, rope = (as_heads(q, self.head_dim), as_heads(k, self.head_dim)), peers.sglang("attention.rope")
        if self.v_norm:
            sizes = {"num_q_heads": self.q_heads, "num_kv_heads": self.k_heads, "head_dim": self.head_dim}
            peers.sglang("layernorm.gemma4_fused_ops").gemma_qkv_rmsnorm(q, k, v, *buffers.weights, **sizes, eps=EPS)
        elif self.norm_offset is not None:
            peers.sglang("layernorm.norm").fused_inplace_qknorm(*heads, *buffers.weights, EPS)
        if not self.has_fast_rope:
            rope.rotary_embedding(buffers.positions, q, k, self.head_dim, buffers.table)
        elif self.rotary_dim:
            rope.apply_rope_inplace(*heads, buffers.table, buffers.positions, is_neox=True)
        return q, k


def _quantized(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(FP8)


@cache
def _table(rotary_dim: int, dtype: torch.dtype, device: str) -> Tensor:
    angles = torch.arange(TABLE_ROWS)[:, None] * 1e6 ** -(torch.arange(0, rotary_dim, 2) / max(rotary_dim, 1))
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(device, dtype)


@cache
def _compiled_steps(workload: InVllm) -> Callable[..., Sequence[Tensor]]:
    """With the option by which vLLM has Inductor join the kernels of Q and K."""
    return torch.compile(workload.steps, fullgraph=True, options={"combo_kernels": True})


_GATED = {"head_dim": 256, "rotary_dim": 64, "norm_offset": 1.0, "q_gate": True}
# The heads of one GPU. MiMo V2 and Hy3 are split over four, and the others are whole.
MODELS: dict[str, dict[str, Any]] = {
    "MiMo V2": {
        "q_heads": 16,
        "k_heads": 2,
        "head_dim": 192,
        "rotary_dim": 64,
        "v_head_dim": 128,
        "v_multiplier": 0.707,
    },
    "Hy3": {"q_heads": 16, "k_heads": 2, "head_dim": 128, "rotary_dim": 128, "norm_offset": 0.0},
    "Qwen3.5": {"q_heads": 24, "k_heads": 4, "mrope": True, **_GATED},
    "Qwen3-Next": {"q_heads": 16, "k_heads": 2, **_GATED},
    "Nemotron 3": {"q_heads": 32, "k_heads": 2, "head_dim": 128, "rotary_dim": 0},
    "gpt-oss": {"q_heads": 64, "k_heads": 8, "head_dim": 64, "rotary_dim": 64},
    "Gemma 4": {"q_heads": 32, "k_heads": 16, "head_dim": 256, "rotary_dim": 256, "norm_offset": 0.0, "v_norm": True},
}


def label(model: str, engine: str, fp8_cache: bool) -> str:
    return f"{model} in {engine}, {'FP8' if fp8_cache else 'BF16'} cache"


WORKLOADS = [
    kind(label=label(model, engine, fp8_cache), fp8_cache=fp8_cache, **geometry)
    for engine, kind in (("vLLM", InVllm), ("SGLang", InSglang))
    for model, geometry in MODELS.items()
    for fp8_cache in (False, True)
    if fp8_cache or geometry["rotary_dim"]  # a write alone stays the engine's
]
