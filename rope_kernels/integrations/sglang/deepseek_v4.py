"""The kernels that quantize and cache DeepSeek V4's rows, with or without their norm and rotation."""

from collections.abc import Callable
from typing import Any

from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor

from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.latent import cache_latent, v4_pages, v4_parts

STORE = "sglang.kernels.ops.attention.dsv4.attn.fused_store_cache"
NORM_ROPE = "sglang.kernels.ops.attention.dsv4.norm_rope.fused_k_norm_rope_flashmla"


def fused_store_cache(
    input: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    page_size: int,
    type: str,
    layout: Any = KVLayout.V4,
    freqs_cis: Tensor | None = None,
) -> None:
    if KVLayout.parse(layout) is not KVLayout.V4 or freqs_cis is not None:
        raise Unsupported(f"the rows must be V4's, and rotated already, got {layout=}")
    cache_latent(*v4_parts(input), v4_pages(page_size, cache), indices, "v4")


def fused_k_norm_rope_flashmla(
    kv: Tensor,
    kv_weight: Tensor,
    eps: float,
    freqs_cis: Tensor,
    positions: Tensor,
    out_loc: Tensor,
    kvcache: Tensor,
    page_size: int,
    layout: Any = KVLayout.V4,
    q: Tensor | None = None,
) -> None:
    if KVLayout.parse(layout) is not KVLayout.V4:
        raise Unsupported(f"the rows must be V4's, got {layout=}")
    if q is not None:
        raise Unsupported(f"q must be None, as it is on CUDA, got shape {list(q.shape)}")
    if not freqs_cis.is_complex():  # the op would read a real one as cos and then sin
        raise Unsupported(f"freqs_cis must be complex, got {freqs_cis.dtype}")
    pages, norm = v4_pages(page_size, kvcache), {"norm": "row", "eps": eps}
    cache_latent(
        *v4_parts(kv), pages, out_loc, "v4", positions=positions, table=freqs_cis, weight=kv_weight, options=norm
    )


_rows = Swap(fused_store_cache, when=get_is_capture_mode)


def _store(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Write the KV cache. SGLang writes the indexer's cache by the same function, and those calls stay its own."""
    return _rows(theirs, *args, **kwargs) if kwargs.get("type") == "flashmla" else theirs(*args, **kwargs)


HOOKS = HookSet({STORE: _store, NORM_ROPE: Swap(fused_k_norm_rope_flashmla, when=get_is_capture_mode)})
