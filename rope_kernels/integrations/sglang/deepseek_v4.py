"""The kernels that quantize and cache DeepSeek V4's rows, with or without their norm and rotation.

Where a layer prepares Q and then the row on one stream, Q's kernel is put off, and the row's launch does its work too.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import is_in_breakable_cuda_graph
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from torch import Tensor, nn

from rope_kernels.integrations.engines.fallbacks import Unsupported, served
from rope_kernels.integrations.engines.hooks import HookSet, Swap, inherits
from rope_kernels.integrations.engines.latent import cache_latent, v4_pages, v4_parts, v4_query
from rope_kernels.integrations.engines.releases import resolve
from rope_kernels.integrations.sglang.releases import RELEASES, V4_LAYER, V4_METHODS
from rope_kernels.runtime.tracing import is_compiling

STORE = "sglang.kernels.ops.attention.dsv4.attn.fused_store_cache"
NORM_ROPE = "sglang.kernels.ops.attention.dsv4.norm_rope.fused_k_norm_rope_flashmla"
Q_NORM_ROPE = "sglang.kernels.ops.attention.dsv4.norm_rope.fused_q_norm_rope"


class Query(NamedTuple):
    """The arguments of SGLang's `fused_q_norm_rope`."""

    q_input: Tensor
    q_output: Tensor
    eps: float | None
    freqs_cis: Tensor
    positions: Tensor


# Inside a fused layer: the Q that waits for the row, with the call of SGLang's kernel that would write it.
_waiting: ContextVar[list[tuple[Query, Callable[[], None]]] | None] = ContextVar("waiting", default=None)


class FusedV4Attention:
    def __init__(self, layer: Any) -> None:
        if not inherits(layer, resolve(V4_LAYER), *V4_METHODS):
            raise Unsupported(f"{type(layer).__name__} prepares Q and its row in its own way")
        for name in (NORM_ROPE, Q_NORM_ROPE, *(f"{V4_LAYER}.{method}" for method in V4_METHODS)):
            RELEASES.require_unchanged(name)
        if layer.use_mega_attention:
            raise Unsupported("its attention kernel rotates Q itself")
        self.layer, self.was_refused = layer, False
        layer._forward_prepare, layer._compute_kv_to_cache = self.prepare, self.write_row

    def describe(self) -> str:
        if self.was_refused:
            raise Unsupported("its pool or its table is of another kind")
        row, layer = "in CUDA graphs, the row's norm + RoPE + KV write in one launch", self.layer
        has_q_kernel = layer.q_head_norm or layer._kernel_num_heads(1) > layer.n_local_heads
        return f"{row}, with Q where SGLang uses one stream" if has_q_kernel else row

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        theirs = partial(type(self.layer)._forward_prepare, self.layer, *args, **kwargs)
        # A breakable graph may write the row between its pieces, where no replay would find Q waiting.
        if is_compiling() or not get_is_capture_mode() or is_in_breakable_cuda_graph():
            return theirs()
        waiting: list[tuple[Query, Callable[[], None]]] = []
        outer = _waiting.set(waiting)
        try:
            prepared = theirs()
        finally:
            _waiting.reset(outer)
        for _, write in waiting:
            self.was_refused = True
            write()
        return prepared

    def write_row(self, *args: Any, **kwargs: Any) -> Any:
        """Only a step shows whether the pool calls a kernel that we serve."""
        theirs = partial(type(self.layer)._compute_kv_to_cache, self.layer, *args, **kwargs)
        if is_compiling() or not get_is_capture_mode():
            return theirs()
        before, result = served[fused_k_norm_rope_flashmla.__name__], theirs()
        self.was_refused = served[fused_k_norm_rope_flashmla.__name__] == before
        return result


def is_v4_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "_compute_kv_to_cache")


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
    more: dict[str, Any] = {"options": {}}
    if waiting := _waiting.get():
        ((query, _),) = waiting
        if query.freqs_cis is not freqs_cis or query.positions is not positions or query.eps not in (None, eps):
            raise Unsupported("Q must have the row's table, positions and eps")
        more = v4_query(query.q_input, query.q_output, query.eps)
    more["options"] |= {"norm": "row", "eps": eps}
    pages = v4_pages(page_size, kvcache)
    cache_latent(*v4_parts(kv), pages, out_loc, "v4", positions=positions, table=freqs_cis, weight=kv_weight, **more)
    if waiting:
        waiting.clear()


def _put_off(theirs: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if is_compiling() or (waiting := _waiting.get()) is None or waiting:
        return theirs(*args, **kwargs)
    waiting.append((Query(*args, **kwargs), partial(theirs, *args, **kwargs)))


_rows = Swap(fused_store_cache, when=get_is_capture_mode)


def _store(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Write the KV cache. SGLang writes the indexer's cache by the same function, and those calls stay its own."""
    return _rows(theirs, *args, **kwargs) if kwargs.get("type") == "flashmla" else theirs(*args, **kwargs)


HOOKS = HookSet(
    {STORE: _store, NORM_ROPE: Swap(fused_k_norm_rope_flashmla, when=get_is_capture_mode), Q_NORM_ROPE: _put_off}
)
