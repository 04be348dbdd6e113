"""What vLLM's MLA kernels do. For a form that we do not serve they do nothing, since only the call is counted."""

import torch

from tests.integrations.engines import formulas
from tests.integrations.engines.latent_caches import (
    FP8,
    quantize_index,
    tail_turned,
    write_index,
    write_plain,
    write_v4,
    write_v32,
    write_v41,
    write_v41_fp4,
)
from tests.support import oracle


def concat_and_cache_mla(kv_c, k_pe, cache, slots, cache_dtype, scale, skip_scale=False):
    rows = torch.cat([kv_c, k_pe], dim=1)
    if cache_dtype == "fp8_ds_mla":
        write_v32(cache, slots, rows)
    elif cache_dtype in ("fp8", "fp8_e4m3"):
        write_plain(cache, slots, rows, torch.ones_like(scale) if skip_scale else scale)
    elif cache_dtype in ("auto", "float16", "bfloat16"):
        write_plain(cache, slots, rows)


def concat_and_cache_mla_rope_fused(positions, q_pe, k_pe, kv_c, table, is_neox, slots, cache, cache_dtype, scale):
    """But for its roundings, of which it has one for each product."""
    live = (slots >= 0).nonzero()[:, 0]
    for x in (q_pe, k_pe):
        x[live] = formulas.rope(x[live], positions[live], table, x.shape[-1], is_neox).to(x.dtype)
    concat_and_cache_mla(kv_c, k_pe, cache, slots, cache_dtype, scale)


def _kimi_decode(write):
    def kernel(q_nope, q_pe, kv_c, k_pe, q_out, cache, slots, page_size, positions=None, table=None):
        q_out.copy_(tail_turned(torch.cat([q_nope, q_pe], dim=2), positions, table))
        write(cache, slots, tail_turned(torch.cat([kv_c, k_pe], dim=1), positions, table))

    return kernel


def kimi_fp8_decode(q_nope, q_pe, kv_c, k_pe, q_out, cache, slots, q_factor, factor, page_size, *angles):
    angles = angles or (None, None)
    q_out.copy_(_times(tail_turned(torch.cat([q_nope, q_pe], dim=2), *angles), q_factor))
    write_plain(cache, slots, _times(tail_turned(torch.cat([kv_c, k_pe], dim=1), *angles), factor))


def _times(x, factor):
    return (x.float() * factor).clamp(-448, 448).to(FP8)


def _v4_query(q, positions, table, eps, q_norm):
    return tail_turned(oracle.rms_norm(q, eps) if q_norm else q, positions, table).to(q.dtype)


def v4_kv_insert(kv, cache, slots, positions, table, page_size, scale=None, mxfp8=False):
    rows = tail_turned(kv, positions, table)
    if cache.dtype is not torch.uint8:
        write_plain(cache, slots, rows, scale if cache.dtype is FP8 else None)
    else:
        (write_v41 if mxfp8 else write_v4)(cache, slots, rows, page_size)


def v4_quant_insert(
    q, kv, cache, slots, positions, table, heads, eps, page_size, q_norm=True, mxfp8=False, q_turns=True, chunks=False
):
    """Q is right only where it turns, and lies head by head."""
    v4_kv_insert(kv, cache, slots, positions, table, page_size, None, mxfp8)
    padding = 0, 0, 0, heads - q.shape[1]
    return torch.nn.functional.pad(_v4_query(q, positions, table, eps, q_norm), padding) if heads else q.new_empty(0)


def v4_bf16_insert(q, kv, cache, slots, positions, table, eps, page_size, q_norm=True):
    q.copy_(_v4_query(q, positions, table, eps, q_norm))
    v4_kv_insert(kv, cache, slots, positions, table, page_size)


def v4_fp8_insert(q, kv, q_out, cache, slots, positions, table, scale, q_factor, eps, page_size, q_norm=True):
    q_out.copy_(_times(_v4_query(q, positions, table, eps, q_norm), q_factor))
    v4_kv_insert(kv, cache, slots, positions, table, page_size, scale)


def rope_quant_insert(latent, positions, table, cache, slots, ratio, fp8_scale=None):
    positions = positions[: len(slots)]
    slots, angles = slots.where((positions + 1) % ratio == 0, -1), (positions // ratio * ratio, table)
    if cache.shape[2] == 288:
        write_v41_fp4(cache, slots, tail_turned(latent[: len(slots)], *angles))
    else:
        v4_kv_insert(latent[: len(slots)], cache, slots, *angles, cache.shape[1], fp8_scale, cache.shape[2] == 528)


def fused_indexer_q_rope_quant(positions, q, table, weights, softmax_scale, head_scale, use_fp4=False, **_):
    codes, scales = quantize_index(tail_turned(q, positions, table))
    return codes, weights.float() * scales * (softmax_scale * head_scale)


def fused_inv_rope_fp8_quant(
    o, positions, table, n_groups, heads_per_group, quant_group_size=128, tma_aligned_scales=False, quantize=True, **_
):
    y = torch.cat([o[..., :-64], formulas.rope(o[..., -64:], positions, table, 64, False, inverse=True).to(o.dtype)], 2)
    y = y.view(len(o), n_groups, -1).transpose(0, 1).contiguous()
    if not quantize:
        return y.transpose(0, 1), torch.empty(0)
    groups = y.double().unflatten(2, (-1, quant_group_size))
    exponents = (groups.abs().amax(dim=3).clamp(min=1e-10) / 448).log2().ceil()
    codes = (groups / exponents.exp2()[..., None]).to(FP8).flatten(2)
    stored = (exponents + 127).byte().view(torch.int32) if tma_aligned_scales else exponents.exp2().float()
    scales = stored.new_zeros(n_groups, stored.shape[2], -(-len(o) // 4) * 4).permute(2, 0, 1)[: len(o)]
    return codes.transpose(0, 1), scales.copy_(stored.transpose(0, 1))


def fused_q_kv_rmsnorm(q, kv, q_weight, kv_weight, eps):
    return tuple(oracle.rms_norm(x, eps, weight).to(x.dtype) for x, weight in ((q, q_weight), (kv, kv_weight)))


def _index_turned(x, positions, table, interleaved):
    return formulas.rope(x, positions, table, 128, not interleaved)


def fused_norm_rope(
    positions,
    q_c,
    q_weight,
    q_eps,
    kv_c,
    kv_weight,
    kv_eps,
    k_pe,
    table,
    k,
    k_weight,
    k_bias,
    k_eps,
    k_table,
    topk,
    **more,
):
    latent = more["kv_c_out"].copy_(oracle.rms_norm(kv_c, kv_eps, kv_weight))
    k_pe = more["k_pe_out"].copy_(tail_turned(k_pe, positions, table))
    if more["mla_kv_cache"] is not None:
        cache = more["mla_kv_cache"], more["slot_mapping"], more["mla_kv_cache_dtype"], more["mla_k_scale"]
        concat_and_cache_mla(latent, k_pe, *cache, more["skip_scale"])
    if more["has_indexer"]:
        topk[: len(positions)] = -1
    if more["indexer_k_cache"] is not None:
        normed = torch.layer_norm(k.double(), [128], k_weight.double(), k_bias.double(), k_eps)
        rows = _index_turned(normed, positions, k_table, more["index_rope_interleave"]).to(k.dtype)
        write_index(more["indexer_k_cache"], more["indexer_slot_mapping"], rows)
    return oracle.rms_norm(q_c, q_eps, q_weight).to(q_c.dtype)


def fused_q(positions, q_pe, table, index_q, index_table, q_nope, q_scale, weights, softmax_scale, head_scale, **more):
    q = tail_turned(q_pe, positions, table)
    if more["quantize_mqa"]:
        q = formulas.quantize(torch.cat([q_nope, q], dim=2), q_scale, FP8)
    if not more["has_indexer"]:
        return None, None, q
    turned = _index_turned(index_q, positions, index_table, more["index_rope_interleave"])
    codes, scales = quantize_index(turned.to(index_q.dtype))
    return codes, weights.float() * scales * (softmax_scale * head_scale), q


CACHE_KERNELS = {kernel.__name__: kernel for kernel in (concat_and_cache_mla, concat_and_cache_mla_rope_fused)}
KERNELS = {
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_insert": _kimi_decode(write_plain),
    "fused_kimi_k3_mla_decode_q_concat_ds_mla_insert": _kimi_decode(write_v32),
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert": kimi_fp8_decode,
    "fused_deepseek_v4_kv_rope_insert": v4_kv_insert,
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": v4_quant_insert,
    "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert": v4_bf16_insert,
    "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_fp8_insert": v4_fp8_insert,
}
# Those that launch a Triton kernel, by their modules under `vllm.models`.
FUNCTIONS = {
    "common.ops.fused_qk_rmsnorm": [fused_q_kv_rmsnorm],
    "deepseek_v32.common.kernels": [fused_norm_rope, fused_q],
    "deepseek_v4.common.ops.fused_indexer_q": [fused_indexer_q_rope_quant],
    "deepseek_v4.common.ops.fused_inv_rope_fp8_quant": [fused_inv_rope_fp8_quant],
    "deepseek_v41.common.ops.fused_compress_quant_cache": [rope_quant_insert],
}
