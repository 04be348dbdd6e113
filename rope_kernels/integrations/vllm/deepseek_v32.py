"""DeepSeek V3.2 and GLM-5, whose layer has one Triton kernel before Q's projection and one after.

The projection needs only the norm of Q's latent. So that is all that runs before it, and the rest of both kernels is
one launch after it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.gemms import FP8
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.latent import cache_latent
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.vllm import plugin
from rope_kernels.integrations.vllm.mla_cache import format_and_scale, require_format
from rope_kernels.integrations.vllm.releases import V32_KERNELS, V32_LAYER
from rope_kernels.ops.indexer.spec import HEAD_DIM, KeyScales
from rope_kernels.runtime.tracing import is_compiling

NAME = "deepseek_v32_prologue"


class Row(NamedTuple):
    """The arguments of vLLM's `fused_norm_rope`."""

    positions: Tensor
    q_c: Tensor
    q_weight: Tensor
    q_eps: float
    kv_c: Tensor
    kv_weight: Tensor
    kv_eps: float
    k_pe: Tensor
    table: Tensor
    index_k: Tensor | None
    index_k_weight: Tensor | None
    index_k_bias: Tensor | None
    index_eps: float
    index_table: Tensor | None
    topk: Tensor
    slot_mapping: Any = None
    indexer_slot_mapping: Tensor | None = None
    indexer_k_cache: Tensor | None = None
    indexer_cache_shuffled: bool = False
    mla_kv_cache: Any = None
    mla_kv_cache_dtype: str = "auto"
    mla_k_scale: Any = None
    has_indexer: bool = True
    index_rope_interleave: bool = False
    q_c_out: Tensor | None = None
    kv_c_out: Tensor | None = None
    k_pe_out: Tensor | None = None
    index_k_out: Tensor | None = None
    skip_scale: bool = False


class Query(NamedTuple):
    """The arguments of vLLM's `fused_q`."""

    positions: Tensor
    q_pe: Tensor
    table: Tensor
    index_q: Any
    index_table: Tensor | None
    q_nope: Tensor
    q_scale: Tensor
    index_weights: Any
    softmax_scale: float
    head_scale: float
    has_indexer: bool = True
    index_rope_interleave: bool = False
    quantize_mqa: bool = True


def normalize_q(row: Row) -> Tensor:
    norm = prepared(rk.NormForward, row.q_c, width=row.q_c.shape[1], eps=row.q_eps)
    out = row.q_c.new_empty(row.q_c.shape) if row.q_c_out is None else row.q_c_out
    norm.execute(row.q_c, weight=row.q_weight, out=out)
    return out


def launch(row: Row, query: Query, key_scales: KeyScales = "fp32") -> tuple[Tensor | None, Tensor | None, Tensor]:
    """All else that both kernels do. Returns the indexer's Q and weights, and Q, as the second does."""
    tokens, heads, width = query.q_pe.shape
    cache_format, cache_scale = format_and_scale(row.mla_kv_cache_dtype, row.mla_k_scale, row.skip_scale)
    options: dict[str, Any] = {"norm": "latent", "eps": row.kv_eps}
    if query.quantize_mqa:
        q_out = query.q_pe.new_empty(tokens, heads, query.q_nope.shape[2] + width, dtype=FP8)
        tensors: dict[str, Any] = {"q_out": q_out, "q_nope": query.q_nope, "q_scale": query.q_scale}
    else:
        tensors = {"q_out": query.q_pe.new_empty(tokens, heads, width)}
    if row.has_indexer:
        options["indexer"] = _indexer(
            num_heads=query.index_q.shape[1],
            rotary_dim=width,
            interleaved=bool(row.index_rope_interleave),
            weight_scale=query.softmax_scale * query.head_scale,
            cache_scales=key_scales,
            eps=row.index_eps,
            topk=row.topk.shape[1],
            dtype=row.kv_c.dtype,
        )
        tensors |= _indexer_tensors(row, query)
    cache_latent(
        row.kv_c,
        row.k_pe,
        row.mla_kv_cache,
        row.slot_mapping[:tokens],
        cache_format,
        positions=row.positions,
        table=row.table,
        q_pe=query.q_pe,
        weight=row.kv_weight,
        cache_scale=cache_scale,
        latent_out=row.kv_c_out,
        k_pe_out=row.k_pe_out,
        options=options,
        **tensors,
    )
    return tensors.get("index_q_out"), tensors.get("index_weights_out"), tensors["q_out"]


def _indexer_tensors(row: Row, query: Query) -> dict[str, Tensor | None]:
    q, weights = query.index_q, query.index_weights
    slots = row.slot_mapping if row.indexer_slot_mapping is None else row.indexer_slot_mapping
    return {
        "index_q": q,
        "index_weights": weights,
        "index_k": row.index_k,
        "index_q_out": q.new_empty(q.shape, dtype=FP8),
        "index_weights_out": weights.new_empty(weights.shape, dtype=torch.float32),
        "index_k_weight": row.index_k_weight,
        "index_k_bias": row.index_k_bias,
        "index_cache": row.indexer_k_cache,
        "index_slots": slots[: len(q)],
        "index_topk_out": row.topk[: len(q)],
    }


@cache
def _indexer(**options: Any) -> rk.IndexerRoPEForward:
    """One for each geometry, since the latent op is found by its options."""
    try:
        return rk.IndexerRoPEForward(**options)
    except ValueError as geometry:
        raise Unsupported(str(geometry)) from None


@dataclass
class FusedSparseLayer:
    """After a `refusal` it keeps vLLM's two kernels, since our norm would be a third."""

    has_indexer: bool
    refusal: str | None = None

    def describe(self) -> str:
        if self.refusal:
            raise Unsupported(self.refusal)
        return f"norm + RoPE + KV write in one launch{', with the indexer' * self.has_indexer}"

    def give_up(self, refusal: Exception) -> None:
        fall_back(NAME, refusal)
        self.refusal = str(refusal)


def fuse(layer: Any) -> FusedSparseLayer:
    """Mark the layer for the hooks, or say why it keeps vLLM's kernels."""
    require_format(layer.kv_cache_dtype)
    if layer.use_pcp or layer.use_sp_shardq:
        raise Unsupported("its rows are gathered from other ranks")
    if layer.hisparse_cache is not None:
        raise Unsupported("HiSparse writes its cache")
    if indexer := layer.indexer:
        if indexer.head_dim != HEAD_DIM or indexer.k_cache.uses_shuffled_layout:
            raise Unsupported(f"its indexer must have heads of {HEAD_DIM}, and a cache that is not shuffled")
        if not torch.equal(layer.rotary_emb.cos_sin_cache, layer.indexer_rope_emb.cos_sin_cache):
            raise Unsupported("its indexer has other angles than its attention")
    if not _install():
        raise Unsupported("vLLM has changed its kernels")
    return FusedSparseLayer(bool(indexer))


@cache
def _install() -> bool:
    first, second, *kernels = V32_KERNELS
    hooks = {f"{V32_LAYER}.forward": _forward, first: _before_projection, second: _after_projection}
    return plugin.install_late("deepseek_v32", HookSet(hooks, kernels, all_or_none=True))


@cache
def _key_scales() -> KeyScales:
    from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

    return "ue8m0" if mqa_logits_use_mx_scales() else "fp32"


@dataclass
class Step:
    """A fused layer's call. `waiting` is the row that waits for Q, with the call of vLLM's kernel that writes it."""

    fusion: FusedSparseLayer
    waiting: tuple[Row, Callable[[], Tensor]] | None = None


_step: ContextVar[Step | None] = ContextVar("step", default=None)


def _forward(theirs: Callable[..., Tensor], layer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if is_compiling() or FUSION not in vars(layer):
        return theirs(layer, *args, **kwargs)
    outer = _step.set(Step(vars(layer)[FUSION]))
    try:
        return theirs(layer, *args, **kwargs)
    finally:
        _step.reset(outer)


def _before_projection(theirs: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if is_compiling() or (step := _step.get()) is None:
        return theirs(*args, **kwargs)
    row, write = Row(*args, **kwargs), partial(theirs, *args, **kwargs)
    is_measuring_memory = row.mla_kv_cache is None or not row.mla_kv_cache.numel()
    if is_measuring_memory or step.fusion.refusal:
        passed_on[NAME] += 1
        return write()
    try:
        q_c = normalize_q(row)
    except REFUSALS as refusal:
        step.fusion.give_up(refusal)
        return write()
    step.waiting = row, write
    return q_c


def _after_projection(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or (step := _step.get()) is None or step.waiting is None:
        return theirs(*args, **kwargs)
    (row, write), step.waiting = step.waiting, None
    try:
        results = launch(row, Query(*args, **kwargs), _key_scales())
    except REFUSALS as refusal:
        step.fusion.give_up(refusal)
        write()
        return theirs(*args, **kwargs)
    served[NAME] += 1
    return results


# Its hooks are installed with its first layer, since their targets import the whole model.
HOOKS = HookSet({})
