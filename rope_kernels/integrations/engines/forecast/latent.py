"""The hooks of latent attention (MLA), with those of its indexer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, get_args

import torch

import rope_kernels as rk
from rope_kernels.checks.options import flag, positive
from rope_kernels.configs import geometry, latent
from rope_kernels.configs.aliases import EPS
from rope_kernels.configs.family import Norm
from rope_kernels.configs.section import count, list_of
from rope_kernels.integrations.engines.calls import SGLANG_PADDING
from rope_kernels.integrations.engines.forecast.case import Case, Prepare
from rope_kernels.integrations.engines.gemms import FP8
from rope_kernels.integrations.engines.latent import STATIC, latent_op
from rope_kernels.ops.indexer.spec import HEAD_DIM, KeyScales
from rope_kernels.ops.latent.cache import CacheFormat
from rope_kernels.ops.latent.spec import PACKED_ROTARY_DIM

Options = dict[str, Any]
# The heads of Q that V4's attention kernels take: FlashMLA's, and FlashInfer's.
FLASHMLA_HEADS, FLASHINFER_HEADS = (64, 128), (8, 16, 32, 64, 128)
# The formats of V4's output: on Hopper, and on Blackwell for each size of the weight's blocks.
V4_OUTPUTS = [
    rk.FP8(128, power_of_two=True, layout="columns"),
    *(rk.FP8(group, power_of_two=True, layout="packed") for group in (128, 32)),
]


def ops(case: Case) -> Iterator[Prepare]:
    if case.layer.is_deepseek_v4:
        yield from _vllm_v4(case) if case.is_vllm else _sglang_v4(case)
    elif geometry.is_latent(case.layer):
        yield from _vllm(case) if case.is_vllm else _sglang(case)


def _vllm(case: Case) -> Iterator[Prepare]:
    layer = case.layer
    for cache_format in _fp8_formats(case) or [None]:
        row = partial(_row, case, cache_format)
        yield row(short_slots=True)
        if cache_format == "v3.2":  # a model with no `k_pe` may keep zeros in its place
            yield row(short_slots=True, rotary_dim=PACKED_ROTARY_DIM)
        yield from (row(**turning) for turning in _turnings(case))
        if not layer.rotates:  # Kimi K3's decode
            is_static = cache_format is STATIC
            yield row(**_joined_q(case, is_static), reciprocal_q_scale=is_static, reciprocal_cache_scale=is_static)
        elif layer.config.has("index_topk"):
            yield from _vllm_v32(case, cache_format)


def _vllm_v32(case: Case, cache_format: CacheFormat) -> Iterator[Prepare]:
    config, eps = case.layer.config, _eps(case)
    yield case.prepare(rk.NormForward, width=config.size("q_lora_rank"), eps=eps)
    # Some layers have no indexer, and take the keys that an earlier one chose.
    indexers: list[rk.IndexerRoPEForward | None] = [None]
    options: Options = _indexer(case) | {"topk": config.size("index_topk"), "dtype": case.dtype}
    options["interleaved"] = bool(config.get(flag, "indexer_rope_interleave"))
    for scales in get_args(KeyScales):
        with suppress(ValueError):  # the plugin would leave the layer to vLLM
            indexers.append(rk.IndexerRoPEForward(**options, cache_scales=scales))
    queries = [{}, _joined_q(case, True)] if cache_format is STATIC else [{}]
    for turning, indexer, query in product(_turnings(case), indexers, queries):
        yield _row(case, cache_format, **turning | query, norm="latent", eps=eps, indexer=indexer)


def _sglang(case: Case) -> Iterator[Prepare]:
    # The check at start-up has rows in the model's dtype, whatever the pool has.
    for cache_format in [None, *_fp8_formats(case)]:
        for turning in _turnings(case) or [{}]:
            yield _row(case, cache_format, **turning, **SGLANG_PADDING, norm="latent", eps=_eps(case))
        if cache_format != "v3.2":
            yield _row(case, cache_format, **_joined_q(case, cache_format is STATIC))


def _vllm_v4(case: Case) -> Iterator[Prepare]:
    layer, heads = case.layer, geometry.num_heads(case.layer)
    row = partial(_row, case, table_dtype=torch.float32, short_slots=True)
    is_v41 = layer.family.norm is Norm.K_ONLY
    # Its rows are packed by default, and so with any `--kv-cache`.
    formats: list[CacheFormat] = ["v4", "v4.1"] if is_v41 else ["v4"]
    formats.append(STATIC if case.cache_dtype is FP8 else None)
    for cache_format in formats:
        scaling = {"q_format": STATIC, "reciprocal_q_scale": True} if cache_format is STATIC else {}
        yield row(cache_format)
        yield from (
            row(cache_format, **each, **scaling) for each in _v4_queries(case, FLASHMLA_HEADS, FLASHINFER_HEADS)
        )
    if is_v41:
        yield row(None, num_heads=heads)  # in place, where only Q's last channels are touched
        ratios = set(layer.config.get(list_of(partial(count, minimum=0)), "compress_ratios") or ()) - {0}
        yield from (row(each, compress_ratio=ratio) for each in [*formats, "v4.1-fp4"] for ratio in sorted(ratios))
    rotary_dim = latent.rotary_dim(layer)
    yield case.prepare(rk.IndexerRoPEForward, **_indexer(case), rotary_offset=HEAD_DIM - rotary_dim, interleaved=True)
    output = {"num_heads": heads, "head_dim": geometry.head_dim(layer), "rotary_dim": rotary_dim}
    output["out_groups"] = layer.config.size("o_groups") // layer.tp_size
    for quantize in V4_OUTPUTS:
        yield case.prepare(rk.TailRoPEForward, **output, takes_table=True, inverse=True, quantize=quantize)


def _sglang_v4(case: Case) -> Iterator[Prepare]:
    yield _row(case, "v4")
    for query in [{}, *_v4_queries(case, FLASHMLA_HEADS)]:
        yield _row(case, "v4", **query | {"norm": "row", "eps": _eps(case)}, table_dtype=torch.complex64)


def _v4_queries(case: Case, *kernels: tuple[int, ...]) -> Iterator[Options]:
    """Q as it is, and padded to the fewest heads that each of these attention kernels takes."""
    layer, heads = case.layer, geometry.num_heads(case.layer)
    options: Options = {"num_heads": heads, "nope_dim": _widths(case)["latent_dim"]}
    if layer.family.norm is not Norm.K_ONLY:
        options |= {"q_norm": True, "eps": _eps(case)}
    padded = {min((each for each in taken if each >= heads), default=heads) for taken in kernels}
    return (options | {"padded_heads": each} for each in sorted({heads, *padded}))


def _row(case: Case, cache_format: CacheFormat, **options: Any) -> Prepare:
    """By default the write alone, with no Q and no table."""
    defaults: Options = {"num_heads": 0, "table_dtype": None, "cache_format": cache_format}
    return partial(latent_op, case.like, **_widths(case) | defaults | options)


def _widths(case: Case) -> Options:
    rotary_dim = latent.rotary_dim(case.layer)
    return {"latent_dim": latent.latent_dim(case.layer, rotary_dim), "rotary_dim": rotary_dim}


def _fp8_formats(case: Case) -> list[CacheFormat]:
    return [STATIC, "v3.2"] if case.cache_dtype is FP8 else []


def _turnings(case: Case) -> list[Options]:
    """The ways in which Q and `k_pe` may turn. Some of the engines' layers pair neighbours whatever a config says."""
    layer = case.layer
    forms = product(case.table_dtypes, dict.fromkeys([True, geometry.interleaved(layer)])) if layer.rotates else ()
    heads = geometry.num_heads(layer)
    return [{"num_heads": heads, "table_dtype": table, "interleaved": interleaved} for table, interleaved in forms]


def _joined_q(case: Case, in_fp8: bool) -> Options:
    """A Q that is written out whole. By then its first channels have the latent's width."""
    heads, width = geometry.num_heads(case.layer), _widths(case)["latent_dim"]
    return {"num_heads": heads, "nope_dim": width, "q_format": STATIC if in_fp8 else None}


def _indexer(case: Case) -> Options:
    heads = case.layer.config.size("index_n_heads")
    scale = HEAD_DIM**-0.5 * max(heads, 1) ** -0.5
    return {"num_heads": heads, "rotary_dim": latent.rotary_dim(case.layer), "weight_scale": scale}


def _eps(case: Case) -> float:
    return case.layer.config.require(positive, *EPS, override="eps")
