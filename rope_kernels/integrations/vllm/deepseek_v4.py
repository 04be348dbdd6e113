"""DeepSeek V4 and V4.1: the kernels that prepare Q and cache a row, the indexer's Q, and the output's inverse RoPE."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import FP8
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import (
    STATIC,
    Served,
    cache_latent,
    pages_of,
    v4_pages,
    v4_parts,
    v4_query,
)
from rope_kernels.integrations.vllm import plugin
from rope_kernels.integrations.vllm.releases import V4_INDEXER_Q, V4_OUTPUT, V41_COMPRESSED_ROWS
from rope_kernels.integrations.vllm.wrapping import are_kernels_swapped
from rope_kernels.ops.indexer.spec import HEAD_DIM
from rope_kernels.ops.latent.cache import CacheFormat, PackedFormat
from rope_kernels.quantization import layouts

BY_WIDTH: dict[int, PackedFormat] = {584: "v4", 528: "v4.1", 288: "v4.1-fp4"}

_fp8 = cache(rk.FP8)


def deepseek_v4_kv_rope_insert(
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    page_size: int,
    scale: Tensor | None = None,
    mxfp8: bool = False,
) -> None:
    """Rotate the KV row and cache it, in the format that the cache's dtype gives."""
    _insert(kv, cache, slots, positions, table, page_size, "v4.1" if mxfp8 else "v4", scale)


def deepseek_v4_quant_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    padded_heads: int,
    eps: float,
    page_size: int,
    q_norm: bool = True,
    mxfp8: bool = False,
    q_turns: bool = True,
    q_in_chunks: bool = False,
) -> Tensor:
    """Returns a new Q, or with `padded_heads=0` an empty tensor, whatever the other options of Q are."""
    if padded_heads and (not q_turns or q_in_chunks):
        raise Unsupported(f"Q must turn, and lie head by head, got {q_turns=} and {q_in_chunks=}")
    q_out = q.new_empty((len(q), padded_heads, q.shape[2]) if padded_heads else 0)
    of_q = v4_query(q, q_out, eps if q_norm else None) if padded_heads else {}
    _insert(kv, cache, slots, positions, table, page_size, "v4.1" if mxfp8 else "v4", **of_q)
    return q_out


def deepseek_v4_bf16_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    eps: float,
    page_size: int,
    q_norm: bool = True,
) -> None:
    _, q_pe = v4_parts(q)
    of_q = v4_query(q, q, eps) if q_norm else {"q_pe": q_pe, "q_out": q_pe}
    _insert(kv, cache, slots, positions, table, page_size, **of_q)


def deepseek_v4_fp8_insert(
    q: Tensor,
    kv: Tensor,
    q_out: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    scale: Tensor,
    reciprocal_q_scale: Tensor,
    eps: float,
    page_size: int,
    q_norm: bool = True,
) -> None:
    of_q = v4_query(q, q_out, eps if q_norm else None, reciprocal_q_scale=True)
    _insert(kv, cache.view(FP8), slots, positions, table, page_size, scale=scale, q_scale=reciprocal_q_scale, **of_q)


def rope_quant_insert(
    latent: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    compress_ratio: int,
    fp8_scale: Tensor | None = None,
) -> None:
    """V4.1's compressed rows."""
    if kv_cache.dtype is torch.uint8 and kv_cache.shape[-1] not in BY_WIDTH:
        raise Unsupported(f"no cache format has rows of {kv_cache.shape[-1]} bytes")
    tokens, packed = len(slot_mapping), BY_WIDTH.get(kv_cache.shape[-1], "v4")
    places = slot_mapping, positions[:tokens], cos_sin_cache, kv_cache.shape[1]
    _insert(latent[:tokens], kv_cache, *places, packed, fp8_scale, options={"compress_ratio": compress_ratio})


def fused_indexer_q_rope_quant(
    positions: Tensor,
    index_q: Tensor,
    index_q_cos_sin_cache: Tensor,
    index_weights: Tensor,
    index_weights_softmax_scale: float,
    index_weights_head_scale: float,
    use_fp4: bool = False,
    weights_out_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    q, table, weights = index_q, index_q_cos_sin_cache, index_weights
    if use_fp4 or weights_out_dtype is not torch.float32 or q.shape[2] != HEAD_DIM or weights.dtype is not q.dtype:
        raise Unsupported(f"the indexer must be FP8, with heads of {HEAD_DIM} and weights in Q's dtype")
    op = prepared(
        rk.IndexerRoPEForward,
        q,
        num_heads=q.shape[1],
        rotary_dim=table.shape[1],
        rotary_offset=HEAD_DIM - table.shape[1],
        interleaved=True,
        weight_scale=index_weights_softmax_scale * index_weights_head_scale,
        table_dtype=table.dtype,
    )
    codes, scaled = q.new_empty(q.shape, dtype=FP8), weights.new_empty(weights.shape, dtype=torch.float32)
    op.execute(q, weights, positions=positions, cos_sin=table, q_out=codes, weights_out=scaled)
    return codes, scaled


def fused_inv_rope_fp8_quant(
    o: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    n_groups: int,
    heads_per_group: int,
    nope_dim: int = 448,
    rope_dim: int = 64,
    quant_group_size: int = 128,
    tma_aligned_scales: bool = False,
    quantize: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns `[tokens, groups, ·]` views, with each group's codes together and its scales by column."""
    if not quantize:
        raise Unsupported("wo_a is not in FP8")
    tokens, heads, head_dim = len(o), n_groups * heads_per_group, nope_dim + rope_dim
    fmt = _fp8(quant_group_size, power_of_two=True, layout="packed" if tma_aligned_scales else "columns")
    geometry = {"num_heads": heads, "head_dim": head_dim, "rotary_dim": rope_dim, "out_groups": n_groups}
    op = prepared(rk.TailRoPEForward, o, **geometry, takes_table=True, inverse=True, quantize=fmt)
    codes = o.new_empty(n_groups, tokens, heads_per_group * head_dim, dtype=FP8).transpose(0, 1)
    scales = layouts.new_scales(fmt._quantizer(), (tokens, heads * head_dim), o.device, zeroed=False)
    assert scales is not None
    op.execute(o, out=codes, scales_out=scales, positions=positions[:tokens], cos_sin=cos_sin_cache)
    # One token must keep its stride of 1, or DeepGEMM would copy the scales.
    return codes, scales.T.unflatten(0, (n_groups, scales.shape[1] // n_groups)).permute(2, 0, 1)


def _insert(
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    page_size: int,
    packed: PackedFormat = "v4",
    scale: Tensor | None = None,
    **more: Any,
) -> None:
    """A cache of bytes has the `packed` format, and only one in FP8 reads the `scale`."""
    is_packed = cache.dtype is torch.uint8
    cache_format: CacheFormat = packed if is_packed else STATIC if cache.dtype is FP8 else None
    pages = v4_pages(page_size, cache, packed) if is_packed else pages_of(page_size, cache)
    more |= {"cache_scale": scale if cache_format is STATIC else None}
    more["options"] = more.get("options", {}) | {"short_slots": True}
    cache_latent(*v4_parts(kv), pages, slots, cache_format, positions=positions, table=table, **more)


def fuse(layer: Any) -> Served:
    """Hook the functions that the layer calls, and say which of its kernels are ours."""
    is_v41, indexer = hasattr(layer, "kv_mxfp8"), layer.indexer
    is_mega = getattr(layer, "accepts_unnormed_unroped_query", False)
    if is_mega and layer.n_local_heads != layer.padded_heads:
        raise Unsupported("its attention kernel takes Q in chunks, and rotates it and its output itself")
    ours, theirs = ["RoPE + KV write in one launch" if is_v41 else "Q's norm + RoPE + KV write in one launch"], []
    if is_mega or getattr(layer, "_fuse_rope_quant", False):
        theirs.append("the output's inverse RoPE, which its attention kernel does")
    elif layer.wo_a.weight.dtype is not FP8:
        theirs.append("the output's inverse RoPE, as wo_a is not in FP8")
    elif _hook(fused_inv_rope_fp8_quant, *V4_OUTPUT):
        ours.append("the output's inverse RoPE to FP8")
    if indexer is not None and indexer.use_fp4_kv:
        theirs.append("the indexer, which is in FP4")
    elif indexer is not None and _hook(fused_indexer_q_rope_quant, *V4_INDEXER_Q):
        ours.append("the indexer's Q")
    if is_v41 and layer.compressor is not None and _hook(rope_quant_insert, *V41_COMPRESSED_ROWS):
        ours.append("the compressed rows")
    return Served(f"in CUDA graphs, {', '.join(ours)}{''.join(f'; not {each}' for each in theirs)}")


@cache
def _hook(ours: Any, target: str, *kernels: str) -> bool:
    """Its target imports the whole model, so a hook waits for the first layer that needs it."""
    return plugin.install_late("deepseek_v4", HookSet({target: Swap(ours, when=are_kernels_swapped)}, kernels))


_PLACES = "Tensor! k_cache, Tensor slot_mapping, Tensor position_ids, Tensor cos_sin_cache"
_WITH_Q = "_C::fused_deepseek_v4_qnorm_rope_kv_rope"
HOOKS = HookSet(
    {
        f"_C::fused_deepseek_v4_kv_rope_insert(Tensor kv, {_PLACES}, int cache_block_size, Tensor? fp8_scale=None, "
        "bool kv_mxfp8=False) -> ()": Swap(deepseek_v4_kv_rope_insert),
        f"{_WITH_Q}_quant_insert(Tensor q_in, Tensor kv, {_PLACES}, int q_head_padded, float eps, "
        "int cache_block_size, bool apply_q_norm=True, bool kv_mxfp8=False, bool apply_q_rope=True, "
        "bool is_q_interleaved=False) -> Tensor": Swap(deepseek_v4_quant_insert),
        f"{_WITH_Q}_full_cache_bf16_insert(Tensor! q, Tensor kv, {_PLACES}, float eps, int cache_block_size, "
        "bool apply_q_norm=True) -> ()": Swap(deepseek_v4_bf16_insert),
        f"{_WITH_Q}_full_cache_fp8_insert(Tensor q, Tensor kv, Tensor! q_fp8, {_PLACES}, Tensor fp8_scale, "
        "Tensor q_fp8_scale_inv, float eps, int cache_block_size, bool apply_q_norm=True) -> ()": Swap(
            deepseek_v4_fp8_insert
        ),
    }
)
