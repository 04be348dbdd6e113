"""The launch that does a layer's norm, RoPE and KV write, and at decode its QKV projection too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers import qk_norm
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from rope_kernels.integrations.engines.deferred import Deferred, normed, rotated
from rope_kernels.integrations.engines.fallbacks import REFUSALS, fall_back, passed_on, served
from rope_kernels.integrations.engines.gemms import Gemm, Operand
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.projections import project
from rope_kernels.integrations.engines.prologue import PrologueOps
from rope_kernels.integrations.engines.proxy import LayerProxy
from rope_kernels.integrations.sglang.pool import write_target
from rope_kernels.integrations.sglang.releases import BACKENDS


@dataclass(frozen=True)
class Prologue:
    """One layer's ops, with its attention and its QKV projection, whose `gemm` is None if we do not serve it."""

    ops: PrologueOps
    attn: Any
    qkv_proj: Any
    gemm: Gemm | None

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
        if not isinstance(q, Deferred):
            return attn.forward(q, k, v, batch, save_kv_cache, positions=positions, **kwargs)
        if positions is not None:  # attention is asked to rotate
            q, k = rotated(q, positions, attn.rotary_emb), rotated(k, positions, attn.rotary_emb)
        target = write_target(attn, batch) if save_kv_cache else {}
        if q.columns is None:
            query, key, value = q.source, k.source, v
        else:
            # A prefill's backend may read K and V beside the pool, and a projection writes them nowhere else.
            if target and batch.forward_mode.is_decode() and type(get_attn_backend()).__name__ in BACKENDS:
                try:
                    query = self.project(q, k, target)
                except REFUSALS as refusal:
                    fall_back("qkv", refusal)
                else:
                    served["qkv"] += 1
                    return attn.forward(query, None, None, batch, False, **kwargs)
            else:
                passed_on["qkv"] += 1
            query, key, value = self.qkv_proj(q.source)[0].split_with_sizes([x.shape[-1] for x in (q, k, v)], -1)
        if target or q.norm is not None:
            try:
                self.launch(q, k, query, key, value, target)
            except REFUSALS as refusal:
                fall_back("prologue", refusal)
            else:
                served["prologue"] += 1
                return attn.forward(query, key, value, batch, save_kv_cache and not target, **kwargs)
        else:  # RoPE alone would be one kernel for another
            passed_on["prologue"] += 1
        return attn.forward(*self.run_layers(q, k, query, key), value, batch, save_kv_cache, **kwargs)

    def project(self, q: Deferred, k: Deferred, target: dict[str, Tensor]) -> Tensor:
        assert self.gemm is not None
        x, weights = q.source, self.gemm.weights(self.qkv_proj, self.qkv_proj.bias)
        tensors, query = _arguments(q, k), x.new_empty(x.shape[0], self.attn.tp_q_head_num * self.attn.head_dim)
        then = self.ops.fused(tensors["cos_sin"], tensors["q_weight"], True)
        project(Operand(x), weights, then, q_out=query, **tensors, **target)
        return query

    def launch(
        self, q: Deferred, k: Deferred, query: Tensor, key: Tensor, value: Tensor, target: dict[str, Any]
    ) -> None:
        """Run the fused op, in place as SGLang's own kernels are."""
        tensors = _arguments(q, k)
        op = self.ops.fused(tensors["cos_sin"], tensors["q_weight"], bool(target))
        op.execute(query, key, value if target else None, q_out=query, k_out=key, **tensors, **target)

    def run_layers(self, q: Deferred, k: Deferred, query: Tensor, key: Tensor) -> Any:
        if q.norm is not None:
            query, key = qk_norm.apply_qk_norm(query, key, q.norm, k.norm, self.attn.head_dim)
        return (query, key) if q.rope is None else q.rope(q.positions, query, key)


def _arguments(q: Deferred, k: Deferred) -> dict[str, Any]:
    rope, is_normed = q.rope, q.norm is not None
    # Where SGLang would replace the table by a cast, do so now: a CUDA graph must not capture the old one.
    if rope is not None and (rope.use_fallback_kernel or isinstance(rope, MRotaryEmbedding)):
        rope._match_cos_sin_cache_dtype(q.source)
    return {
        "positions": q.positions,
        "cos_sin": None if rope is None else rope.cos_sin_cache,
        "q_weight": q.norm.weight if is_normed else None,
        "k_weight": k.norm.weight if is_normed else None,
    }


def _defer_norm(theirs: Callable[..., Any], q: Any, k: Any, q_norm: Any, k_norm: Any, *args: Any, **kwargs: Any) -> Any:
    """Our hook on the function to which SGLang's layers hand their norms. A fused layer passes stand-ins."""
    if isinstance(q_norm, LayerProxy):
        return normed(q, q_norm.layer), normed(k, k_norm.layer)
    return theirs(q, k, q_norm, k_norm, *args, **kwargs)


_LAYERS = "sglang.srt.layers"
HOOKS = HookSet(
    {f"{_LAYERS}.qk_norm.apply_qk_norm": _defer_norm},
    relies_on=[
        f"{_LAYERS}.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer",
        f"{_LAYERS}.qk_norm.apply_qk_norm_rope",
        f"{_LAYERS}.radix_attention.RadixAttention.forward",
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer",
    ],
    all_or_none=True,
)
