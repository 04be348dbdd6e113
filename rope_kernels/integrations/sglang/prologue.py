"""In the layers that `layers.fuse` marks, defers the norm and RoPE to attention, where one launch also writes KV."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.rotary_embedding import MRotaryEmbedding
from torch import Tensor
from torch.compiler import is_compiling

from rope_kernels.integrations.engines.calls import fused, mrope_options
from rope_kernels.integrations.engines.deferred import Deferred, normed, rotated
from rope_kernels.integrations.engines.seams import REFUSALS, Seam, report_refusal
from rope_kernels.integrations.sglang.pool import write_target

# The attribute of a marked layer's Q norm that holds its `CheckedParts`.
MARK = "rope_kernels_defers"


def _defer_norm(
    apply_qk_norm: Callable[..., Any], q: Any, k: Any, q_norm: Any, k_norm: Any, *args: Any, **kwargs: Any
) -> Any:
    if is_compiling() or MARK not in vars(q_norm) or not vars(q_norm)[MARK].unchanged() or not len(q):
        return apply_qk_norm(q, k, q_norm, k_norm, *args, **kwargs)
    return normed(q, q_norm), normed(k, k_norm)


def _defer_rope(forward: Callable[..., Any], rope: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not isinstance(args[1], Deferred):
        return forward(rope, *args, **kwargs)
    positions, q, k = args
    return rotated(q, rope, positions), rotated(k, rope, positions)


def _attend(forward: Callable[..., Any], attn: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or not isinstance(args[0], Deferred):
        return forward(attn, *args, **kwargs)
    return _attend_deferred(forward, attn, *args, **kwargs)


def _attend_deferred(
    forward: Callable[..., Any],
    attn: Any,
    q: Deferred,
    k: Deferred,
    v: Tensor,
    batch: Any,
    save_kv_cache: bool = True,
    positions: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if positions is not None:  # attention is asked to rotate
        q, k = rotated(q, attn.rotary_emb, positions), rotated(k, attn.rotary_emb, positions)
    target = write_target(attn, batch) if save_kv_cache else {}
    try:
        _launch(q, k, v, attn.head_dim, target)
    except REFUSALS as refusal:
        report_refusal("norm + RoPE + KV write", refusal)
        return forward(attn, *_run_layers(q, k, attn.head_dim), v, batch, save_kv_cache, **kwargs)
    return forward(attn, q.source, k.source, v, batch, save_kv_cache and not target, **kwargs)


def _launch(q: Deferred, k: Deferred, v: Tensor, head_dim: int, target: dict[str, Tensor]) -> None:
    """In place, as SGLang's own kernels are."""
    rope, query, key = q.rope, q.source, k.source
    # Where SGLang would replace the table by a cast, do so now: a CUDA graph must not capture the old one.
    if rope is not None and (rope.use_fallback_kernel or isinstance(rope, MRotaryEmbedding)):
        rope._match_cos_sin_cache_dtype(query)
    table = None if rope is None else rope.cos_sin_cache
    options = {"cache_dtype": key.dtype, "short_slots": True} if target else {}
    is_neox = rope is None or rope.is_neox_style
    op = fused(query, key, head_dim, table, is_neox, eps=q.norm.variance_epsilon, **options, **mrope_options(rope))
    op.execute(
        query,
        key,
        v if target else None,
        positions=q.positions,
        cos_sin=table,
        q_out=query,
        k_out=key,
        q_weight=q.norm.weight,
        k_weight=k.norm.weight,
        **target,
    )


def _run_layers(q: Deferred, k: Deferred, head_dim: int) -> Any:
    query, key = (x.norm(x.source.reshape(-1, head_dim)).view(x.source.shape) for x in (q, k))
    return (query, key) if q.rope is None else q.rope(q.positions, query, key)


_LAYERS = "sglang.srt.layers"
SEAM = Seam(
    {
        f"{_LAYERS}.qk_norm.apply_qk_norm": _defer_norm,
        f"{_LAYERS}.rotary_embedding.base.RotaryEmbedding.forward": _defer_rope,
        f"{_LAYERS}.radix_attention.RadixAttention.forward": _attend,
    },
    sources={
        f"{_LAYERS}.qk_norm.apply_qk_norm": "5b0146dc",
        f"{_LAYERS}.qk_norm.apply_qk_norm_rope": "1c3488b9",
        f"{_LAYERS}.layernorm.RMSNorm.forward_native": "a0add358",
        f"{_LAYERS}.rotary_embedding.base.RotaryEmbedding.forward_cuda": "14ca20f4",
        f"{_LAYERS}.rotary_embedding.mrope.MRotaryEmbedding.forward_cuda": "f58cd7b4",
        f"{_LAYERS}.radix_attention.RadixAttention.forward": "42029965",
        f"{_LAYERS}.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer": "26ad24ce",
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer": "7424c8ec",
    },
)
