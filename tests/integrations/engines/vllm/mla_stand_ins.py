"""What vLLM's MLA kernels do. For a format that we do not serve they do nothing, since only the call is counted."""

import torch

from tests.integrations.engines import formulas
from tests.integrations.engines.latent_caches import FP8, tail_turned, write_plain, write_v4, write_v32


def concat_and_cache_mla(kv_c, k_pe, cache, slots, cache_dtype, scale, skip_scale=False):
    rows = torch.cat([kv_c, k_pe], dim=1)
    if cache_dtype == "fp8_ds_mla" and k_pe.numel():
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


def v4_kv_insert(kv, cache, slots, positions, table, page_size, scale=None, mxfp8=False):
    rows = tail_turned(kv, positions, table)
    if cache.dtype is not torch.uint8:
        write_plain(cache, slots, rows, scale if cache.dtype is FP8 else None)
    elif not mxfp8:
        write_v4(cache, slots, rows, page_size)


def v4_quant_insert(
    q, kv, cache, slots, positions, table, heads, eps, page_size, q_norm=True, mxfp8=False, q_turns=True, chunks=False
):
    """Q is right only where it needs its rotation alone."""
    v4_kv_insert(kv, cache, slots, positions, table, page_size, None, mxfp8)
    return tail_turned(q, positions, table) if heads else q.new_empty(0)


def v4_bf16_insert(q, kv, cache, slots, positions, table, eps, page_size, q_norm=True):
    """Likewise."""
    q.copy_(tail_turned(q, positions, table))
    v4_kv_insert(kv, cache, slots, positions, table, page_size)


CACHE_KERNELS = {kernel.__name__: kernel for kernel in (concat_and_cache_mla, concat_and_cache_mla_rope_fused)}
KERNELS = {
    "fused_kimi_k3_mla_decode_q_concat_kv_cache_insert": _kimi_decode(write_plain),
    "fused_kimi_k3_mla_decode_q_concat_ds_mla_insert": _kimi_decode(write_v32),
    "fused_deepseek_v4_kv_rope_insert": v4_kv_insert,
    "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": v4_quant_insert,
    "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert": v4_bf16_insert,
}
