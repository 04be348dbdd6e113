"""RoPE, and the prologue of attention that has heads of K and V."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

import rope_kernels as rk
from rope_kernels.checks.options import finite
from rope_kernels.configs import fused_options, geometry, rope_options
from rope_kernels.configs.norm import OtherNormError
from rope_kernels.integrations.engines.calls import SGLANG_PADDING
from rope_kernels.integrations.engines.forecast.case import Case, Prepare
from rope_kernels.integrations.engines.gemms import FP8

Options = dict[str, Any]
NO_ROPE = {"rotary_dim": 0, "interleaved": False, "table_dtype": torch.float32}


def ops(case: Case) -> Iterator[Prepare]:
    for options in _prologues(case, None):
        yield from _launches(case, options)
    for options in _caching_prologues(case):
        yield from _launches(case, options)
    if case.is_vllm and case.layer.rotates:
        yield from _rotations(case)


def epilogues(case: Case) -> list[Prepare]:
    """Those of the QKV projection, which takes none if V is narrower than K."""
    if geometry.v_head_dim(case.layer):
        return []
    return [
        case.prepare(rk.FusedRoPEForward, **options | of_v)
        for options in _caching_prologues(case)
        for of_v in _steps_of_v(case)
    ]


def _rotations(case: Case) -> Iterator[Prepare]:
    """In the place of vLLM's own kernel, where a layer is not fused."""
    layer = case.layer
    options = rope_options(case.config, layer.name, {"frequencies": None}, layer.tp_size) | {"fma_order": "complex"}
    forms = [options, *[options | {"num_kv_heads": 0}] * bool(layer.config.size("num_kv_shared_layers"))]
    for form, table_dtype in product(forms, case.table_dtypes):
        yield case.prepare(rk.RoPEForward, **form, table_dtype=table_dtype)


def _launches(case: Case, options: Options) -> Iterator[Prepare]:
    """One prologue by itself. Where it changes V, SGLang has it write V back, as its backends may read that."""
    caches = options["cache_dtype"] is not None
    changes_q = options["qk_norm"] or options.get("rotary_dim") != 0
    if not (changes_q or case.is_vllm):
        options = options | {"num_heads": 1}
    if not caches:
        yield case.prepare(rk.FusedRoPEForward, **options)
    for of_v in _steps_of_v(case):
        v_out = not case.is_vllm and (of_v["v_norm"] or of_v["v_multiplier"] != 1)
        if caches or v_out:
            yield case.prepare(rk.FusedRoPEForward, **options | of_v, v_out=v_out)


def _steps_of_v(case: Case) -> Iterator[Options]:
    """With and without MiMo's multiplier, which an engine may apply in another place."""
    layer = case.layer
    for multiplier in dict.fromkeys([1.0, layer.config.get(finite, "attention_value_scale") or 1.0]):
        yield {"v_head_dim": geometry.v_head_dim(layer), "v_norm": layer.family.v_norm, "v_multiplier": multiplier}


def _caching_prologues(case: Case) -> Iterator[Options]:
    """In SGLang the check at start-up has a cache in the model's dtype, whatever the pool has."""
    for cache_dtype in dict.fromkeys([case.cache_dtype] if case.is_vllm else [case.cache_dtype, case.dtype]):
        for options in _prologues(case, cache_dtype):
            yield options | {"short_slots": True} | ({} if case.is_vllm else SGLANG_PADDING)


def _prologues(case: Case, cache_dtype: torch.dtype | None) -> Iterator[Options]:
    """The options of the fused op but for V's, for each table and each dtype of Q that a backend may want."""
    layer = case.layer
    if geometry.rotates_last_channels(layer):
        return
    options = _heads_and_norm(case) | {"cache_dtype": cache_dtype, "per_head_scales": case.is_vllm}
    rotations: list[Options] = [{"table_dtype": each} for each in case.table_dtypes if layer.rotates]
    rotations += [NO_ROPE] if layer.nope or not layer.rotates else []
    quantizes_q = case.is_vllm and case.cache_dtype != case.dtype
    for rotation, q_dtype in product(rotations, [None, FP8] if quantizes_q else [None]):
        yield options | rotation | {"q_dtype": q_dtype, "q_gate": geometry.has_gated_q(layer)}


def _heads_and_norm(case: Case) -> Options:
    layer = case.layer
    if not layer.has_rope:  # `from_config` refuses such a model, and the plugins still fuse its KV write
        heads = {"num_heads": geometry.num_heads(layer), "num_kv_heads": geometry.num_kv_heads(layer, {})}
        return heads | {"head_dim": geometry.head_dim(layer), "qk_norm": False}
    try:
        return fused_options(case.config, layer.name, {"frequencies": None}, layer.tp_size)
    except OtherNormError:  # the model's own code applies it
        return fused_options(case.config, layer.name, {"frequencies": None, "qk_norm": False}, layer.tp_size)
