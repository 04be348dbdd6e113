"""Decides whether an attention layer can be fused, and swaps it."""

from functools import partial
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from rope_kernels.integrations.engines.calls import mrope_options
from rope_kernels.integrations.engines.deferred import CheckedParts, Deferred, normed, rotated
from rope_kernels.integrations.engines.seams import inherits, require_sources
from rope_kernels.integrations.vllm.prologue import FP8_CACHES, PLAIN_CACHES, Prologue, attend
from rope_kernels.integrations.vllm.rehearsal import Recast, rehearse

FORWARDS = ("forward", "forward_native", "forward_cuda")
NORM_NAMES = [("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"), ("query_layernorm", "key_layernorm")]
# The backends whose caches are [pages, heads, page size, K and V]. Each is imported only if a model uses it.
KV_WRITES = {
    "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl.do_kv_cache_update": "63f8560e",
    "vllm.v1.attention.backends.flashinfer.FlashInferImpl.do_kv_cache_update": "a471fdf7",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionImpl.do_kv_cache_update": "e7e2cba6",
}


def fuse(layer: Any) -> None:
    """Have the layer's own `forward` defer its norms and RoPE to attention, or raise and change nothing."""
    attn = getattr(layer, "attn", None)
    _check_attention(attn)
    if "forward" in vars(layer):
        if hasattr(attn, "rope_kernels_prologue"):
            return
        raise ValueError("its forward has been replaced")
    prologue, stand_ins = _find_steps(layer, layer.attn.head_size)
    rehearse(layer, stand_ins, partial(_check_steps, prologue))
    layer.attn.rope_kernels_prologue = prologue
    recast = Recast(layer, {**stand_ins, "attn": partial(_attend, attn)})
    layer.forward = partial(_forward, layer, recast, CheckedParts(layer, "attn", "rotary_emb", *stand_ins))


def _forward(layer: Any, recast: Recast, parts: CheckedParts, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(recast if parts.unchanged() else layer, *args, **kwargs)


def _check_attention(attn: Any) -> None:
    if not inherits(attn, Attention, "forward") or attn.attn_type != "decoder":
        raise ValueError("it has no plain decoder attention")
    write = getattr(attn.impl, "do_kv_cache_update", None)
    name = write and f"{write.__module__}.{write.__qualname__}"
    if name not in KV_WRITES or attn.attn_backend.forward_includes_kv_cache_update:
        raise ValueError(f"{type(attn.impl).__name__} writes its cache in its own way")
    require_sources({name: KV_WRITES[name]})
    if attn.kv_cache_dtype not in (*PLAIN_CACHES, *FP8_CACHES):
        raise ValueError(f"its cache is {attn.kv_cache_dtype}")
    if attn.head_size_v != attn.head_size:
        raise ValueError("its K and V differ in width")


def _find_steps(layer: Any, head_dim: int) -> tuple[Prologue, dict[str, Any]]:
    """The norms and the RoPE that the fused op computes, and their stand-ins. Any others run as they did."""
    stand_ins: dict[str, Any] = {}
    q_norm = k_norm = None
    for q_name, k_name in NORM_NAMES:
        options = _norm_options(getattr(layer, q_name, None), head_dim)
        if options and options == _norm_options(getattr(layer, k_name, None), head_dim):
            q_norm, k_norm = getattr(layer, q_name), getattr(layer, k_name)
            stand_ins |= {q_name: partial(normed, norm=q_norm), k_name: partial(normed, norm=k_norm)}
            break
    rope: Any = getattr(layer, "rotary_emb", None)
    if rope is not None:
        known = inherits(rope, RotaryEmbedding, *FORWARDS) or inherits(rope, MRotaryEmbedding, *FORWARDS)
        if not known or rope.head_size != head_dim:
            raise ValueError(f"{type(rope).__name__} rotates in its own way")
        stand_ins["rotary_emb"] = partial(_rotate, rope)
    return Prologue(q_norm, k_norm, rope, _norm_options(q_norm, head_dim), mrope_options(rope)), stand_ins


def _norm_options(norm: Any, head_dim: int) -> dict[str, Any]:
    if inherits(norm, RMSNorm, *FORWARDS) and norm.pass_weight and norm.variance_size_override is None:
        offset = 0.0
    elif inherits(norm, GemmaRMSNorm, *FORWARDS):
        offset = 1.0
    else:
        return {}
    return {"eps": norm.variance_epsilon, "weight_offset": offset} if norm.weight.shape == (head_dim,) else {}


def _rotate(rope: Any, positions: Any, query: Any, key: Any) -> tuple[Deferred, Deferred]:
    return rotated(query, rope, positions), rotated(key, rope, positions)


def _attend(attn: Any, query: Any, key: Any, value: Any) -> Any:
    _check_steps(attn.rope_kernels_prologue, query, key, value)
    return attend(attn, query, key, value)


def _check_steps(prologue: Prologue, query: Any, key: Any, value: Any) -> None:
    if not isinstance(query, Deferred) or not isinstance(key, Deferred) or isinstance(value, Deferred):
        raise ValueError("Q and K do not come straight from a norm or RoPE")
    unnormed = query.norm is None and key.norm is None
    if not (unnormed or (query.norm is prologue.q_norm and key.norm is prologue.k_norm)):
        raise ValueError("Q and K are not normalized alike")
    if query.positions is not key.positions:
        raise ValueError("Q and K are not rotated alike")
