"""The launch that does a layer's norm, RoPE and KV write, and at decode its QKV projection too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.layers import qk_norm
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding
from torch import Tensor

from rope_kernels.integrations.engines.deferred import Deferred, deferred, rotated, unscaled
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.gemms import Gemm, Operand
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.projections import project
from rope_kernels.integrations.engines.prologue import PrologueOps
from rope_kernels.integrations.sglang.pool import known_backend, write_target


class Steps(NamedTuple):
    """What one call's Q, K and V still need."""

    q: Deferred
    k: Deferred
    v: Deferred
    v_multiplier: float

    @classmethod
    def of(cls, q: Any, k: Any, v: Any, positions: Tensor | None = None, rope: Any = None) -> "Steps":
        """From the arguments of attention, which is asked to rotate if it gets `positions`."""
        if positions is not None:
            q, k = rotated(q, positions, rope), rotated(k, positions, rope)
        v, v_multiplier = unscaled(v)
        q, k, v = (x if isinstance(x, Deferred) else deferred(x) for x in (q, k, v))
        return cls(q, k, v, v_multiplier)

    def taken_from(self, product: Tensor) -> "Steps":
        q, k, v = (x.taken_from(product) for x in (self.q, self.k, self.v))
        return Steps(q, k, v, self.v_multiplier)

    def sources(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q.source, self.k.source, self.v.source

    def changes_q(self) -> bool:
        return self.q.norm is not None or self.q.rope is not None

    def changes_v(self) -> bool:
        return self.v.norm is not None or self.v_multiplier != 1

    def is_rope_at_most(self) -> bool:
        return self.q.norm is None and not self.changes_v()

    def gains_with(self, target: dict[str, Tensor]) -> bool:
        """Whether our launch is more than one kernel for another. SGLang has at least three for an FP8 write."""
        return not self.is_rope_at_most() or "k_scale" in target or (bool(target) and self.q.rope is not None)


@dataclass
class Prologue:
    """One layer's ops, with its attention and its QKV projection, whose `gemm` is None if we do not serve it.

    Attributes:
        one: An FP32 1 on the layer's device.
        has_steps: The layer has a norm or RoPE.
        split_gate: With a gated Q, the layer's own code for all its steps, from the product and the positions.
        keeps_table: That code reads the table of angles as it is.
        unwritten: Why SGLang wrote the pool at the last decode step, if it did.
    """

    ops: PrologueOps
    attn: Any
    qkv_proj: Any
    gemm: Gemm | None
    one: Tensor
    has_steps: bool
    split_gate: Any = None
    keeps_table: bool = False
    unwritten: str | None = None

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        positions: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Stands in for `RadixAttention.forward`."""
        attn, batch = self.attn, forward_batch
        if self.has_steps and positions is None and not isinstance(q, Deferred):
            return attn.forward(q, k, v, batch, save_kv_cache, **kwargs)
        steps = Steps.of(q, k, v, positions, attn.rotary_emb)
        target = self._target(batch, steps.q.dtype) if save_kv_cache else {}
        if steps.q.columns is not None:
            # A prefill's backend may read K and V beside the pool, and a projection writes them nowhere else.
            if target and batch.forward_mode.is_decode() and known_backend(batch):
                try:
                    query = self.project(steps, target)
                except REFUSALS as refusal:
                    fall_back("qkv", refusal)
                else:
                    served["qkv"] += 1
                    return attn.forward(query, None, None, batch, False, **kwargs)
            else:
                passed_on["qkv"] += 1
            steps = steps.taken_from(self.qkv_proj(steps.q.source)[0])
        if steps.gains_with(target):
            try:
                heads = self.launch(steps, target)
            except REFUSALS as refusal:
                fall_back("prologue", refusal)
            else:
                served["prologue"] += 1
                return attn.forward(*heads, batch, save_kv_cache and not target, **kwargs)
        else:
            passed_on["prologue"] += 1
        if positions is not None and steps.is_rope_at_most():  # attention may join its RoPE to the write
            return attn.forward(*steps.sources(), batch, save_kv_cache, positions=positions, **kwargs)
        return attn.forward(*self.run_layers(steps), batch, save_kv_cache, **kwargs)

    def project(self, steps: Steps, target: dict[str, Tensor]) -> Tensor:
        assert self.gemm is not None
        x, weights = steps.q.source, self.gemm.weights(self.qkv_proj, self.qkv_proj.bias)
        tensors, query = self._arguments(steps), self._new_query(x)
        project(Operand(x), weights, self._op(steps, tensors, target, False), q_out=query, **tensors, **target)
        return query

    def launch(self, steps: Steps, target: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Run the fused op, in place as SGLang's own kernels are, and return Q, K and V."""
        (query, key, value), tensors, changes_v = steps.sources(), self._arguments(steps), steps.changes_v()
        q_out = query if steps.q.gate is None else self._new_query(query)
        outputs = {"q_out": q_out, "k_out": key, "v_out": value if changes_v else None}
        if steps.changes_q():
            op = self._op(steps, tensors, target, changes_v)
        else:  # reading all of it would cost a long prefill more than the launch saves
            op = self._op(steps, tensors, target, changes_v, num_heads=1)
            query = outputs["q_out"] = query.flatten(1)[:, : self.attn.head_dim]
        op.execute(query, key, value if target or changes_v else None, **outputs, **tensors, **target)
        return q_out, key, value

    def run_layers(self, steps: Steps) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V by SGLang's own code."""
        q, k, v, multiplier = steps
        if q.gate is not None:
            query, key, value, gate = self.split_gate(q.product, q.positions)
            q.gate.view(gate.shape).copy_(gate)
            return query, key, value
        (query, key, value), head_dim = steps.sources(), self.attn.head_dim
        if isinstance(q.norm, RMSNorm):
            query, key = qk_norm.apply_qk_norm(query, key, q.norm, k.norm, head_dim)
        elif q.norm is not None:
            query, key = _by_head(q.norm, query, head_dim), _by_head(k.norm, key, head_dim)
        if q.rope is not None:
            query, key = q.rope(q.positions, query, key)
        if v.norm is not None:
            value = _by_head(v.norm, value, self.attn.v_head_dim)
        return query, key, value if multiplier == 1 else value * multiplier

    def _target(self, batch: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        try:
            target, unwritten = write_target(self.attn, batch, dtype, self.one), None
        except Unsupported as refusal:
            fall_back("kv_write", refusal)
            target, unwritten = {}, str(refusal)
        if batch.forward_mode.is_decode():
            self.unwritten = unwritten
        return target

    def _op(self, steps: Steps, tensors: dict[str, Any], target: dict[str, Tensor], v_out: bool, **options: Any) -> Any:
        if target:
            options["cache_dtype"] = target["k_cache"].dtype
        if target or v_out:
            options |= {"v_head_dim": self.attn.v_head_dim, "v_out": v_out}
            options |= {"v_norm": steps.v.norm is not None, "v_multiplier": steps.v_multiplier}
        return self.ops.fused(tensors["cos_sin"], tensors["q_weight"], bool(target), **options)

    def _arguments(self, steps: Steps) -> dict[str, Any]:
        q, rope = steps.q, steps.q.rope
        # Where SGLang would replace the table by a cast, do so now: a CUDA graph must not capture the old one.
        is_cast = rope is not None and (rope.use_fallback_kernel or isinstance(rope, MRotaryEmbedding))
        if is_cast and not self.keeps_table:
            rope._match_cos_sin_cache_dtype(q.source)
        return {
            "positions": q.positions,
            "cos_sin": None if rope is None else rope.cos_sin_cache,
            "q_weight": None if q.norm is None else q.norm.weight,
            "k_weight": None if q.norm is None else steps.k.norm.weight,
            "gate_out": q.gate,
        }

    def _new_query(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape[0], self.attn.tp_q_head_num * self.attn.head_dim)


def _by_head(norm: Any, x: Tensor, head_dim: int) -> Tensor:
    normalized: Tensor = norm(x.reshape(-1, head_dim))
    return normalized.view(x.shape)


_LAYERS = "sglang.srt.layers"
# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet(
    {},
    relies_on=[
        f"{_LAYERS}.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer",
        f"{_LAYERS}.qk_norm.apply_qk_norm_rope",
        f"{_LAYERS}.radix_attention.RadixAttention.forward",
        "sglang.srt.mem_cache.kv.router.KVLayer.store",
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer",
    ],
)
