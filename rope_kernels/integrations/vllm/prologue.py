"""Attention whose Q and K are still owed their norm and rotation: one launch does those and the KV write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from rope_kernels.integrations.engines.calls import fused
from rope_kernels.integrations.engines.deferred import Deferred
from rope_kernels.integrations.engines.seams import REFUSALS, Seam, report_refusal

FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
PLAIN_CACHES = ("auto", "bfloat16", "float16")


@dataclass(frozen=True)
class Prologue:
    """The layers that the launch stands for, any of which may be `None`, and the fused op's options for them."""

    q_norm: Any
    k_norm: Any
    rope: Any
    norm_options: dict[str, Any]
    rope_options: dict[str, Any]


def attend(attn: Any, q: Deferred, k: Deferred, v: Tensor) -> Tensor:
    """What `Attention.forward` returns. Weights and the table enter the graph here, since vLLM may replace them."""
    query = q.source.reshape(-1, attn.num_heads, attn.head_size)
    key, value = (x.reshape(-1, attn.num_kv_heads, attn.head_size) for x in (k.source, v))
    q_out = query.new_empty(query.shape, dtype=query.dtype if attn.query_quant is None else torch.float8_e4m3fn)
    k_out, output = key.new_empty(key.shape), query.new_empty(query.shape)
    weights = (None, None) if q.norm is None else (q.norm.weight, k.norm.weight)
    table = None if q.rope is None else q.rope.cos_sin_cache
    name = _encode_layer_name(attn.layer_name)
    # With nothing between these two, vLLM makes no graph of its own there. Attention reads q_out, so it runs second.
    torch.ops.vllm.rope_kernels_prologue(query, key, value, q_out, k_out, *weights, q.positions, table, name)
    torch.ops.vllm.unified_attention_with_output(q_out, k_out, value, output, name)
    return output.view(-1, attn.num_heads * attn.head_size)


def _prologue(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
    layer_name: LayerNameType,
) -> None:
    _, attn, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    layers: Prologue = attn.rope_kernels_prologue
    if attn.kv_sharing_target_layer_name is not None:
        slots = None
    options: dict[str, Any] = {"qk_norm": False, "per_head_scales": True}
    tensors: dict[str, Any] = {"positions": positions, "cos_sin": table, "q_out": q_out, "k_out": k_out}
    if table is not None:
        options |= layers.rope_options
    if q_weight is not None:
        options |= {"qk_norm": True, "weight_dtype": q_weight.dtype, **layers.norm_options}
        tensors |= {"q_weight": q_weight, "k_weight": k_weight}
    if q_out.dtype != q.dtype:
        options["q_dtype"], tensors["q_scale"] = q_out.dtype, attn._q_scale
    if slots is not None:  # there are none while vLLM measures its memory
        options |= {"cache_dtype": FP8_CACHES.get(attn.kv_cache_dtype, q.dtype), "short_slots": True}
        tensors["k_cache"], tensors["v_cache"] = cache.transpose(1, 2).chunk(2, dim=-1)
        tensors |= {"v": v, "slots": slots}
        if attn.kv_cache_dtype in FP8_CACHES:
            tensors |= {"k_scale": attn._k_scale, "v_scale": attn._v_scale}
    try:
        op = fused(q, k, attn.head_size, table, table is None or layers.rope.is_neox_style, **options)
        op.execute(q, k, **tensors)
    except REFUSALS as refusal:
        report_refusal("norm + RoPE + KV write", refusal)
        _run_layers(attn, q, k, q_out, k_out, positions, q_weight is not None)
        if slots is not None:
            attn.impl.do_kv_cache_update(attn, k_out, v, cache, slots)


def _run_layers(
    attn: Any, q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, positions: Tensor | None, normed: bool
) -> None:
    layers: Prologue = attn.rope_kernels_prologue
    # RoPE may work in place, and this op must not write its inputs.
    q, k = (layers.q_norm(q), layers.k_norm(k)) if normed else (q.clone(), k.clone())
    q, k = q.flatten(1), k.flatten(1)
    if positions is not None:
        q, k = layers.rope(positions, q, k)
    if attn.query_quant is not None:
        q, _ = attn.query_quant(q, attn._q_scale)
    q_out.copy_(q.view(q_out.shape))
    k_out.copy_(k.view(k_out.shape))


def _split_like_the_kv_write(set_splitting_ops: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """Where vLLM keeps its own write out of the piecewise graphs, keep ours out."""
    set_splitting_ops(config, *args, **kwargs)
    ours, splitting_ops = "vllm::rope_kernels_prologue", config.splitting_ops
    if "vllm::unified_kv_cache_update" in splitting_ops and ours not in splitting_ops:
        splitting_ops.append(ours)


direct_register_custom_op("rope_kernels_prologue", _prologue, ["q_out", "k_out"], lambda *_: None)

_LAYERS = "vllm.model_executor.layers"
SEAM = Seam(
    {"vllm.config.compilation.CompilationConfig.set_splitting_ops_for_v1": _split_like_the_kv_write},
    sources={
        f"{_LAYERS}.attention.attention.Attention.forward": "65656a7e",
        f"{_LAYERS}.attention.attention.unified_kv_cache_update": "7607d491",
        f"{_LAYERS}.layernorm.RMSNorm.forward_native": "b2a90b87",
        f"{_LAYERS}.layernorm.GemmaRMSNorm.forward_native": "a8da89bf",
        f"{_LAYERS}.rotary_embedding.base.RotaryEmbedding.forward_native": "468211d7",
        f"{_LAYERS}.rotary_embedding.mrope.MRotaryEmbedding.forward_native": "23f89f64",
    },
)
