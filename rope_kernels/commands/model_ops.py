"""Every op that a model's config leads to: by the ops' `from_config`, and in the plugins."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

import rope_kernels as rk
from rope_kernels.configs import ConfigSource, geometry
from rope_kernels.configs.layers import Layer, all_layer_types, read_layer
from rope_kernels.configs.model import Model, read_model
from rope_kernels.configs.norm import OtherNormError
from rope_kernels.configs.section import Section, text
from rope_kernels.integrations.engines.forecast import Case, plugin_ops
from rope_kernels.ops.latent.spec import PACKED_ROTARY_DIM, PACKED_ROWS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPE_KEYS = ("dtype", "torch_dtype")
CACHES = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Serving(NamedTuple):
    """How a model is served. A `dtype` or `weights` of None is read from its config. See `Case` for `projects`."""

    engines: Sequence[str]
    tp_size: int = 1
    dtype: str | None = None
    cache: str = "auto"
    weights: Sequence[str] | None = None
    projects: bool = True


def model_ops(config: ConfigSource, serving: Serving) -> list[rk.Forward]:
    try:
        return list(_ops(config, serving))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{config}: {error}") from error


def _ops(config: ConfigSource, serving: Serving) -> Iterator[rk.Forward]:
    model = replace(read_model(config), tp_size=serving.tp_size)
    # The engines serve a checkpoint of any other dtype in BF16.
    stated = _stating(model, *DTYPE_KEYS).get(text, *DTYPE_KEYS)
    dtype = DTYPES.get(serving.dtype or stated or "", torch.bfloat16)
    quantization = _stating(model, "quantization_config").child("quantization_config")
    caches = _stated_caches(quantization) if serving.cache == "auto" else [serving.cache]
    weights = serving.weights or _stated_weights(quantization)
    for name, cache in product(all_layer_types(model), caches):
        layer, cache_dtype = read_layer(model, name), CACHES[cache] or dtype
        yield from _from_config(config, layer, dtype, cache_dtype)
        for engine, form in product(serving.engines, weights):
            yield from plugin_ops(Case(engine, config, layer, dtype, cache_dtype, form, serving.projects))


def _from_config(
    config: ConfigSource, layer: Layer, dtype: torch.dtype, cache_dtype: torch.dtype
) -> Iterator[rk.Forward]:
    def build(kind: Any, **overrides: Any) -> Any:
        return kind.from_config(config, layer_type=layer.name, tp_size=layer.tp_size, dtype=dtype, **overrides)

    if layer.rotates:
        yield build(rk.RoPEForward)
    if layer.rotates and layer.is_deepseek_v4:
        yield build(rk.TailRoPEForward)
    with suppress(OtherNormError):  # which would refuse the op's user too
        if geometry.rotates_last_channels(layer):
            yield (latent := build(rk.LatentRoPEForward))
            yield from (build(rk.LatentRoPEForward, cache_format=each) for each in _fp8_rows(latent, cache_dtype))
        elif layer.has_rope:
            yield from (build(rk.FusedRoPEForward, cache_dtype=each) for each in (None, cache_dtype))


def _fp8_rows(latent: rk.Forward, cache_dtype: torch.dtype) -> list[Any]:
    """The formats that an FP8 cache of this op's rows can have."""
    sizes = tuple(latent.options[name] for name in ("latent_dim", "rotary_dim", "dtype"))
    packed = [name for name, row in PACKED_ROWS.items() if sizes == (row.latent_dim, PACKED_ROTARY_DIM, torch.bfloat16)]
    return [rk.StaticFP8(), *packed] if cache_dtype == CACHES["fp8"] else []


def _stating(model: Model, *keys: str) -> Section:
    """The outermost level of the config that has one of these keys."""
    return next((level for level in model.wrappers if any(map(level.has, keys))), model.config)


def _stated_caches(stated: Section) -> list[str]:
    """With no flag, an engine may take the FP8 cache that a checkpoint has scales for."""
    levels = stated.values, stated.child("quantization").values
    has_scales = any(level.get(key) for level in levels for key in ("kv_cache_scheme", "kv_cache_quant_algo"))
    return ["auto", "fp8"] if has_scales else ["auto"]


def _stated_weights(stated: Section) -> list[str]:
    """A quantized checkpoint may leave any of its layers plain. Its other formats keep the engine's GEMM."""
    forms, values = ["plain"], stated.values
    if values.get("quant_method") == "fp8" or values.get("quant_algo") == "FP8":
        is_static = values.get("activation_scheme") == "static" or stated.has("quant_algo")
        forms.append("fp8_block" if stated.has("weight_block_size") else "fp8_static" if is_static else "fp8")
    groups = stated.child("config_groups")  # of compressed-tensors
    for group in map(groups.child, groups.values):
        weight, x = group.child("weights").values, group.child("input_activations").values
        if x and (weight.get("type"), weight.get("num_bits")) == ("float", 8):
            by_row = "fp8" if x.get("dynamic") else "fp8_static"
            forms.append("fp8_block" if weight.get("strategy") == "block" else by_row)
    return list(dict.fromkeys(forms))
