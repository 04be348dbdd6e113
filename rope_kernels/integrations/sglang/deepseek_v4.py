"""The kernel that quantizes and caches DeepSeek V4's rows once they have been rotated."""

from collections.abc import Callable
from typing import Any

from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from torch import Tensor

from rope_kernels.integrations.engines.latent import cache_latent, v4_pages, v4_parts
from rope_kernels.integrations.engines.seams import Seam, instead

FUNCTION = "sglang.kernels.ops.attention.dsv4.attn.fused_store_cache"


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
        raise ValueError(f"the rows must be V4's, and rotated already, got {layout=}")
    cache_latent(*v4_parts(input), v4_pages(page_size, cache), indices, "v4")


_rows = instead(fused_store_cache)


def _store(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same function writes the indexer's cache, which stays."""
    return _rows(theirs, *args, **kwargs) if kwargs.get("type") == "flashmla" else theirs(*args, **kwargs)


SEAM = Seam({FUNCTION: _store}, sources={FUNCTION: "2d620136"})
