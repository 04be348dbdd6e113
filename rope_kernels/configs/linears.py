"""Reads the shapes of a model's dense linear layers, as vLLM and SGLang join them and divide them among ranks."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rope_kernels.checks.options import flag
from rope_kernels.configs import geometry
from rope_kernels.configs.aliases import HIDDEN_SIZE
from rope_kernels.configs.layers import Layer
from rope_kernels.configs.section import Section, count, list_of, text

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts")


class Linear(NamedTuple):
    """One rank's weight of `[rows, columns]`."""

    role: Literal["qkv", "gate_up", "down", "other"]
    rows: int
    columns: int
    has_bias: bool = False


def hidden_size(config: Section) -> int:
    if (size := config.get(count, *HIDDEN_SIZE)) is None:
        raise ValueError(f"config has no {config.path(HIDDEN_SIZE[0])}")
    return size


def gate_name(config: Section) -> str:
    """Our name for the MLP's gated activation."""
    stated = config.get(text, "hidden_activation") or config.get(text, "hidden_act") or "silu"
    return "gelu_and_mul" if stated == "gelu" else "gelu_tanh_and_mul" if "gelu" in stated else "silu_and_mul"


def linears(layer: Layer) -> list[Linear]:
    """Those of one layer type. Where a config does not tell whether a linear has a bias, it is listed both ways."""
    attention = _latent_attention if geometry.is_latent(layer) else _attention
    return list(dict.fromkeys([*attention(layer), *_mlps(layer)]))


def expert_widths(layer: Layer) -> set[int]:
    """The width of a routed expert, whole and divided among the ranks."""
    width = _first(layer.config, *EXPERTS) and _first(layer.config, "moe_intermediate_size", "intermediate_size")
    return {width, width // layer.tp_size} - {0}


def _attention(layer: Layer) -> Iterator[Linear]:
    hidden, heads, kv_heads = hidden_size(layer.config), geometry.num_heads(layer), geometry.num_kv_heads(layer, {})
    head_dim = geometry.head_dim(layer)
    v_dim = geometry.v_head_dim(layer) or head_dim
    is_unbiased = layer.config.get(flag, "attention_bias") is False
    for has_bias in [False] if is_unbiased else [False, True]:
        yield Linear("qkv", (heads + kv_heads) * head_dim + kv_heads * v_dim, hidden, has_bias)
        yield Linear("other", hidden, heads * v_dim, has_bias)


def _latent_attention(layer: Layer) -> Iterator[Linear]:
    config, heads = layer.config, geometry.num_heads(layer)
    keys = "q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
    hidden, (q_rank, kv_rank, rotary, nope, v_dim) = hidden_size(config), (_first(config, key) for key in keys)
    yield Linear("other", q_rank + kv_rank + rotary, hidden)
    yield Linear("other", heads * (nope + rotary), q_rank or hidden)
    yield Linear("other", heads * (nope + v_dim), kv_rank)
    yield Linear("other", hidden, heads * v_dim)


def _mlps(layer: Layer) -> Iterator[Linear]:
    config, hidden = layer.config, hidden_size(layer.config)
    shared = _first(config, "moe_intermediate_size") * _first(config, *SHARED_EXPERTS)
    has_bias = bool(config.get(flag, "mlp_bias"))
    for width in (*_mlp_widths(config), shared, _first(config, "shared_expert_intermediate_size")):
        if share := width // layer.tp_size:
            yield Linear("gate_up", 2 * share, hidden, has_bias)
            yield Linear("down", hidden, share, has_bias)
    if experts := _first(config, *EXPERTS):
        yield Linear("other", experts, hidden)


def _mlp_widths(config: Section) -> tuple[int, ...]:
    if isinstance(config.values.get("intermediate_size"), list):  # one for each layer
        return config.get(list_of(count), "intermediate_size") or ()
    return (_first(config, "intermediate_size"),)


def _first(config: Section, *keys: str) -> int:
    """The size under the first of these keys that the config has, or 0."""
    key = next(filter(config.has, keys), None)
    return count(config.path(key), config.values[key], minimum=0) if key else 0
