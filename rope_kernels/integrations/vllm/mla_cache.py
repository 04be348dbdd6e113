"""The kernels that write the cache of `MLAAttention`: alone, and with RoPE where vLLM's pass has fused the two."""

from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import STATIC, Served, cache_latent, unit_scale, zero_k_pe
from rope_kernels.ops.latent.cache import CacheFormat
from rope_kernels.ops.latent.spec import PACKED_ROWS

FORMATS: dict[str, CacheFormat] = {
    "auto": None,
    "bfloat16": None,
    "float16": None,
    "fp8": STATIC,
    "fp8_e4m3": STATIC,
    "fp8_ds_mla": "v3.2",
}


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, scale: Tensor, skip_scale: bool = False
) -> None:
    cache_format, cache_scale = format_and_scale(cache_dtype, scale, skip_scale)
    tail: Tensor | None = k_pe
    if not k_pe.shape[-1]:
        tail = zero_k_pe(kv_c) if cache.shape[-1] == PACKED_ROWS["v3.2"].width and cache_format == "v3.2" else None
    cache_latent(kv_c, tail, cache, slots, cache_format, cache_scale=cache_scale, options={"short_slots": True})


def concat_and_cache_mla_rope_fused(
    positions: Tensor,
    q_pe: Tensor,
    k_pe: Tensor,
    kv_c: Tensor,
    table: Tensor,
    is_neox: bool,
    slots: Tensor,
    cache: Tensor,
    cache_dtype: str,
    scale: Tensor,
) -> None:
    """Rotate and cache. A token with a negative slot rotates too, as in the unfused graph but not vLLM's kernel."""
    cache_format, cache_scale = format_and_scale(cache_dtype, scale)
    if len(slots) < len(q_pe):
        positions, q_pe, k_pe, kv_c = (x[: len(slots)] for x in (positions, q_pe, k_pe, kv_c))
    cache_latent(
        kv_c,
        k_pe,
        cache,
        slots,
        cache_format,
        cache_scale=cache_scale,
        positions=positions,
        table=table,
        q_pe=q_pe,
        q_out=q_pe,
        k_pe_out=k_pe,
        options={"interleaved": not is_neox},
    )


def require_format(cache_dtype: str) -> CacheFormat:
    if cache_dtype not in FORMATS:
        raise Unsupported(f"no cache format is {cache_dtype!r}")
    return FORMATS[cache_dtype]


def format_and_scale(cache_dtype: str, scale: Tensor, skip_scale: bool = False) -> tuple[CacheFormat, Tensor | None]:
    """vLLM passes a scale with every cache, and only one format reads it."""
    if (cache_format := require_format(cache_dtype)) is not STATIC:
        return cache_format, None
    return cache_format, unit_scale(scale.device) if skip_scale else scale


def fuse(layer: Any) -> Served:
    require_format(layer.kv_cache_dtype)
    return Served("in CUDA graphs, any KV write that the model leaves to this layer")


HOOKS = HookSet(
    {
        "_C_cache_ops::concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, "
        "str kv_cache_dtype, Tensor scale, bool skip_scale=False) -> ()": Swap(concat_and_cache_mla),
        "_C_cache_ops::concat_and_cache_mla_rope_fused(Tensor positions, Tensor! q_pe, Tensor! k_pe, Tensor kv_c, "
        "Tensor cos_sin_cache, bool is_neox, Tensor slot_mapping, Tensor! kv_cache, str kv_cache_dtype, "
        "Tensor kv_cache_scale) -> ()": Swap(concat_and_cache_mla_rope_fused),
    }
)
