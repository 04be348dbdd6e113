"""The kernels that write the cache of `MLAAttention`: alone, and with RoPE where vLLM's pass has fused the two."""

from torch import Tensor

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import STATIC, cache_latent, unit_scale
from rope_kernels.ops.latent.cache import CacheFormat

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
    cache_format, cache_scale = _format(cache_dtype, unit_scale(kv_c.device) if skip_scale else scale)
    cache_latent(kv_c, k_pe, cache, slots, cache_format, cache_scale=cache_scale, short_slots=True)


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
    cache_format, cache_scale = _format(cache_dtype, scale)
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
        is_neox=is_neox,
        q_pe=q_pe,
        q_out=q_pe,
        k_pe_out=k_pe,
    )


def _format(cache_dtype: str, scale: Tensor) -> tuple[CacheFormat, Tensor | None]:
    """The cache's format and scale. vLLM passes a scale with every cache, and only one format reads it."""
    if cache_dtype not in FORMATS:
        raise Unsupported(f"no cache format is {cache_dtype!r}")
    cache_format = FORMATS[cache_dtype]
    return cache_format, scale if cache_format is STATIC else None


HOOKS = HookSet(
    {
        "_C_cache_ops::concat_and_cache_mla(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, "
        "str kv_cache_dtype, Tensor scale, bool skip_scale=False) -> ()": Swap(concat_and_cache_mla),
        "_C_cache_ops::concat_and_cache_mla_rope_fused(Tensor positions, Tensor! q_pe, Tensor! k_pe, Tensor kv_c, "
        "Tensor cos_sin_cache, bool is_neox, Tensor slot_mapping, Tensor! kv_cache, str kv_cache_dtype, "
        "Tensor kv_cache_scale) -> ()": Swap(concat_and_cache_mla_rope_fused),
    }
)
