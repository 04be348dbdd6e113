"""Infers each one-call function's op from its tensors, and checks what the op alone would not."""

from math import prod
from typing import Any

import torch

from rope_kernels.checks.options import flag, integer
from rope_kernels.checks.tensors import require_shape, require_tensor
from rope_kernels.functional.dispatch import Binding
from rope_kernels.ops.activation import ActivationForward
from rope_kernels.ops.rope import RoPEForward
from rope_kernels.ops.tail import TailRoPEForward
from rope_kernels.ops.vision import VisionRoPEForward
from rope_kernels.reference.activations import ACTIVATIONS


def bind_rotary_embedding(tensors: Any, head_size: int, is_neox: bool, offset: int, inverse: bool) -> Binding:
    query, _, key, _, positions, table, _ = tensors
    _require_floats(query=query, **({} if key is None else {"key": key}))
    _require_floats(cos_sin_cache=table)
    require_shape("positions", require_tensor("positions", positions), ("tokens",), ("batch", "sequence"))
    require_shape("cos_sin_cache", table, ("max_positions", "rotary_dim"))
    tokens, head_size = positions.numel(), integer("head_size", head_size)
    q_heads = _count_heads("query", query, positions.shape, head_size)
    k_heads = 0 if key is None else _count_heads("key", key, positions.shape, head_size)
    options = {
        "num_heads": q_heads,
        "num_kv_heads": k_heads,
        "head_dim": head_size,
        "rotary_dim": table.shape[1],
        "rotary_offset": integer("rope_dim_offset", offset, minimum=0),
        "interleaved": not flag("is_neox", is_neox),
        "inverse": inverse,
        # The order that vLLM's kernel compiles to, so that a swap changes no bit.
        "fma_order": "cos" if inverse and query.element_size() > table.element_size() else "complex",
        "dtype": query.dtype,
        "table_dtype": table.dtype,
    }
    names = ("query", "query", "key", "key", "positions", "cos_sin_cache", "")
    q_shape, k_shape = (tokens, q_heads, head_size), (tokens, k_heads, head_size)
    return Binding(
        "rotary_embedding", RoPEForward, options, names, (q_shape, q_shape, k_shape, k_shape, (tokens,), None, None)
    )


def bind_vision_rope(tensors: Any) -> Binding:
    q, _, k, _, _, freqs_cis, _ = tensors
    _require_floats(q=q, k=k)
    if q.dim() < 3:
        raise ValueError(f"q must have shape [..., tokens, heads, head_dim], got {list(q.shape)}")
    *leading, heads, head_dim = q.shape
    require_shape("k", k, q.shape)
    require_shape("freqs_cis", require_tensor("freqs_cis", freqs_cis), (*leading, head_dim // 2))
    options, shape = {"num_heads": heads, "head_dim": head_dim, "dtype": q.dtype}, (prod(leading), heads, head_dim)
    names = ("q", "q_out", "k", "k_out", "", "freqs_cis", "")
    return Binding(
        "vision_rope", VisionRoPEForward, options, names, (*[shape] * 4, None, (shape[0], head_dim // 2), None)
    )


def bind_tail_rope(tensors: Any, inverse: bool) -> Binding:
    x, out, _, _, _, cos, sin = tensors
    _require_floats(x=x, out=out)
    _require_floats(cos=cos, sin=sin)
    require_shape("x", x, ("tokens", "heads", "head_dim"), ("tokens", "head_dim"))
    require_shape("out", out, x.shape)
    require_shape("cos", cos, (len(x), "rotary_dim / 2"))
    options = {
        "num_heads": x.shape[1] if x.dim() == 3 else 1,
        "head_dim": x.shape[-1],
        "rotary_dim": 2 * cos.shape[1],
        "inverse": inverse,
        "dtype": x.dtype,
    }
    return Binding("tail_rope", TailRoPEForward, options, ("x", "out", "", "", "", "cos", "sin"), [None] * 7)


def bind_activation(tensors: Any, name: str, round_activation: bool, *values: float | None) -> Binding | None:
    x, out = tensors
    _require_floats(x=x, out=out)
    shape = activation_shape(name, x)
    require_shape("out", out, shape)
    if not shape[-1]:
        return None
    options = {"name": name, "width": shape[-1], "round_activation": round_activation, "dtype": x.dtype}
    parameters = dict(zip(ACTIVATIONS[name].defaults, values, strict=True))
    return Binding(name, ActivationForward, options | parameters, ("x", "out"), (None, None))


def activation_shape(name: str, x: torch.Tensor) -> tuple[int, ...]:
    if not x.dim():
        raise ValueError("x must have at least one axis, got a scalar")
    *leading, inputs = x.shape
    if ACTIVATIONS[name].gating == "plain":
        return (*leading, inputs)
    if inputs % 2:
        raise ValueError(f"x must have an even last axis for {name}, got shape {list(x.shape)}")
    return (*leading, inputs // 2)


def _require_floats(**tensors: object) -> None:
    """They must all have one floating-point dtype."""
    (first, dtype), *others = ((name, require_tensor(name, tensor).dtype) for name, tensor in tensors.items())
    if not dtype.is_floating_point:
        raise TypeError(f"{first} must have a floating-point dtype, got {dtype}")
    for name, other in others:
        if other != dtype:
            raise TypeError(f"{name} must have dtype {dtype}, as {first} has, got {other}")


def _count_heads(name: str, tensor: torch.Tensor, leading: torch.Size, head_size: int) -> int:
    require_shape(name, tensor, (*leading, "heads", head_size), (*leading, f"heads * {head_size}"))
    channels = prod(tensor.shape[len(leading) :])
    return integer(f"the channels of a token of {name}", channels, multiple_of=head_size) // head_size
