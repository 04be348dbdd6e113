"""The launch that does a layer's norm, RoPE and KV write, and at decode its QKV projection too.

vLLM keeps its own write out of its piecewise graphs only so that Inductor can reuse one graph for all layers. It
hoists the layer's name, so ours can stay inside, where a replay costs no Python. The runner keeps each step's slots
in one buffer, and has none only while it measures memory, which no graph does.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from rope_kernels.integrations.engines.calls import mrope_options
from rope_kernels.integrations.engines.deferred import Deferred
from rope_kernels.integrations.engines.fallbacks import REFUSALS, fall_back, served
from rope_kernels.integrations.engines.gemms import Gemm, Weights
from rope_kernels.integrations.engines.hooks import HookSet
from rope_kernels.integrations.engines.projections import engines_product, is_within, multiply, try_to_project
from rope_kernels.integrations.engines.prologue import PrologueOps
from rope_kernels.integrations.vllm.compile_ranges import FEW_TOKENS, PREFILLS
from rope_kernels.runtime.tracing import is_compiling

FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
PLAIN_CACHES = ("auto", "bfloat16", "float16")


@dataclass(frozen=True)
class Prologue:
    """What an `Attention` keeps as `rope_kernels_prologue`: our ops, and the layers that they stand for, or `None`.

    Attributes:
        gemm: That of the QKV projection, if it is part of our launch.
        split_gate: With a gated Q, the layer's method that does all its steps, from the product and the positions.
        traces_both: A traced call runs those layers too, and `compile_ranges` keeps one way in each graph.
    """

    ops: PrologueOps
    gemm: Gemm | None
    q_norm: Any
    k_norm: Any
    v_norm: Any
    rope: Any
    is_neox: bool
    v_multiplier: float
    split_gate: Any
    traces_both: bool


def attend(
    attn: Any, qkv_proj: Any, max_tokens: int, q: Deferred, k: Deferred, v: Any, output_shape: Any, output_dtype: Any
) -> Tensor:
    """Launch what Q, K and V still need, and return what `Attention.forward` does for a cache that is written.

    Weights and the table enter a traced graph here, since vLLM may replace them.
    """
    x, prologue, positions, gate = q.source, attn.rope_kernels_prologue, q.positions, q.gate
    if gate is not None and positions is not None and positions.dim() == 2 and not mrope_options(q.rope):
        positions = positions[0]  # as the layer's own kernel does
    launch: Any
    if q.columns is None:
        value = v.source if isinstance(v, Deferred) else v
        inputs: list[Any] = [
            x.reshape(-1, attn.num_heads * (1 if gate is None else 2), attn.head_size),
            k.source.reshape(-1, attn.num_kv_heads, attn.head_size),
            value.reshape(-1, attn.num_kv_heads, attn.head_size_v),
        ]
        op, launch = torch.ops.vllm.rope_kernels_norm_rope_cache, _norm_rope_cache
    else:
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        inputs = [rows, q.x_scale, *prologue.gemm.weights(qkv_proj, qkv_proj.bias), max_tokens]
        op, launch = torch.ops.vllm.rope_kernels_qkv, _qkv
    dtype = x.dtype if q.x_scale is None else attn.dtype
    q_dtype = dtype if attn.query_quant is None else torch.float8_e4m3fn
    q_out = x.new_empty((inputs[0].shape[0], attn.num_heads * attn.head_size), dtype=q_dtype)
    weights = (None, None) if q.norm is None else (q.norm.weight, k.norm.weight)
    table = q.table if q.rope is None else q.rope.cos_sin_cache
    # Attention reads q_out, so it runs second. An eager call skips the dispatcher, for the host's sake.
    if is_compiling():
        name = _encode_layer_name(attn.layer_name)
        # A gate of its own, since the way that the pass drops must leave nothing behind.
        our_gate = torch.empty_like(gate) if gate is not None and prologue.traces_both else gate
        op(*inputs, q_out, our_gate, *weights, positions, table, name)
        if prologue.traces_both:
            product: Any = q.product if q.columns is None else engines_product(qkv_proj, rows, qkv_proj.bias)
            reach = PREFILLS if has_steps(attn, q) else FEW_TOKENS
            if gate is None:
                query, key, value = inputs if q.columns is None else split(attn, product)
                theirs, key, value = _run_layers(attn, query, key, value, q.norm is not None, positions, table)
            else:
                theirs, key, value, their_gate = _run_gated(attn, product, positions)
                gate.copy_(torch.ops.vllm.rope_kernels_either(our_gate, their_gate, max_tokens, reach))
            torch.ops.vllm.rope_kernels_write_cache(theirs, key, value, name)
            q_out = torch.ops.vllm.rope_kernels_either(q_out, theirs, max_tokens, reach)
    else:
        launch(*inputs, q_out, gate, *weights, positions, table, attn.layer_name)
    result: Tensor = attn.forward(q_out, None, None, output_shape, output_dtype or dtype)
    return result


def has_steps(attn: Any, q: Deferred) -> bool:
    """Whether vLLM has more to launch than its write. If not, we gain only with the projection, and would copy Q."""
    is_scaled = attn.rope_kernels_prologue.v_multiplier != 1
    return q.norm is not None or q.positions is not None or attn.query_quant is not None or is_scaled


def split(attn: Any, product: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kv_widths = attn.num_kv_heads * attn.head_size, attn.num_kv_heads * attn.head_size_v
    q, k, v = product.split_with_sizes((product.shape[-1] - sum(kv_widths), *kv_widths), -1)
    return q, k, v


def _qkv(
    x: Tensor,
    x_scale: Tensor | None,
    gemm: str,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    max_tokens: int,
    q_out: Tensor,
    gate_out: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
    layer_name: LayerNameType,
) -> None:
    attn, cache, slots = _context(layer_name)
    tensors = _arguments(attn, cache, slots, q_out, gate_out, q_weight, k_weight, positions, table)
    weights = Weights(gemm, weight, bias, weight_scale, input_scale)
    operand = weights.operand(x, x_scale)
    if is_within("qkv", operand, -1 if slots is None else max_tokens):
        then = attn.rope_kernels_prologue.ops.fused(table, q_weight, True)
        if try_to_project("qkv", operand, weights, then, **tensors):
            return
    _launch(attn, *split(attn, multiply(operand, weights)), tensors)


def _norm_rope_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_out: Tensor,
    gate_out: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
    layer_name: LayerNameType,
) -> None:
    attn, cache, slots = _context(layer_name)
    _launch(attn, q, k, v, _arguments(attn, cache, slots, q_out, gate_out, q_weight, k_weight, positions, table))


def _write_cache(q: Tensor, k: Tensor, v: Tensor, layer_name: LayerNameType) -> None:
    """vLLM's own write. It claims to write Q too, so that it stays before attention, and goes if that Q does."""
    attn, cache, slots = _context(layer_name)
    if slots is not None:
        attn.impl.do_kv_cache_update(attn, k, v, cache, slots)


def _context(layer_name: LayerNameType) -> tuple[Any, Tensor, Tensor | None]:
    """The layer, its cache, and its slots if it is to write them."""
    _, attn, cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    return attn, cache, slots if attn.kv_sharing_target_layer_name is None else None


def _arguments(
    attn: Any,
    cache: Tensor,
    slots: Tensor | None,
    q_out: Tensor,
    gate_out: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
) -> dict[str, Any]:
    """The arguments of `FusedRoPEForward.execute`, less its inputs."""
    tensors = {"q_out": q_out, "q_weight": q_weight, "k_weight": k_weight, "positions": positions, "cos_sin": table}
    if gate_out is not None:
        tensors["gate_out"] = gate_out
    if q_out.dtype is torch.float8_e4m3fn:
        tensors["q_scale"] = attn._q_scale
    if slots is not None:
        tensors["k_cache"], tensors["v_cache"] = cache.transpose(1, 2).split(attn.head_size, -1)
        tensors["slots"] = slots
        if attn.kv_cache_dtype in FP8_CACHES:
            tensors["k_scale"], tensors["v_scale"] = attn._k_scale, attn._v_scale
    return tensors


def _launch(attn: Any, q: Tensor, k: Tensor, v: Tensor, tensors: dict[str, Any]) -> None:
    caches = "slots" in tensors
    try:
        op = attn.rope_kernels_prologue.ops.fused(tensors["cos_sin"], tensors["q_weight"], caches)
        op.execute(q, k, v if caches else None, k_out=None if caches else k.new_empty(k.shape), **tensors)
    except REFUSALS as refusal:
        fall_back("prologue", refusal)
        positions, is_normed = tensors["positions"], tensors["q_weight"] is not None
        if "gate_out" in tensors:
            q, k, v, gate = _run_gated(attn, torch.cat([each.flatten(1) for each in (q, k, v)], 1), positions)
            tensors["gate_out"].copy_(gate)
        else:
            q, k, v = _run_layers(attn, q, k, v, is_normed, positions, tensors["cos_sin"])
        tensors["q_out"].copy_(q)
        _write_cache(q, k, v, attn.layer_name)
    else:
        served["prologue"] += 1


def _run_layers(
    attn: Any, q: Tensor, k: Tensor, v: Tensor, is_normed: bool, positions: Tensor | None, table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Q as attention takes it, and the heads of K and V, by vLLM's own layers."""
    layers: Prologue = attn.rope_kernels_prologue
    head_dim = attn.head_size
    q, k = [x.reshape(x.shape[0], -1, head_dim) for x in (q, k)]
    # RoPE may work in place, and our ops must not write their inputs.
    q, k = (layers.q_norm(q), layers.k_norm(k)) if is_normed else (q.clone(), k.clone())
    q, k = q.flatten(1), k.flatten(1)
    if table is not None and layers.rope is not None:
        q, k = layers.rope(positions, q, k)
    elif table is not None:
        q, k = RotaryEmbedding.forward_static(positions, q, k, head_dim, table.shape[-1], table, layers.is_neox)
    q, k, v = _as_attention_takes(attn, q, k, v)
    v = v if layers.v_norm is None else layers.v_norm(v)
    return q, k, v if layers.v_multiplier == 1 else v * layers.v_multiplier


def _run_gated(attn: Any, product: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same with the gate, by the layer's own method."""
    q, k, v, gate = attn.rope_kernels_prologue.split_gate(product, positions)
    return *_as_attention_takes(attn, q, k, v), gate


def _as_attention_takes(attn: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if attn.query_quant is not None:
        q, _ = attn.query_quant(q, attn._q_scale)
    return q, k.view(-1, attn.num_kv_heads, attn.head_size), v.reshape(-1, attn.num_kv_heads, attn.head_size_v)


direct_register_custom_op("rope_kernels_qkv", _qkv, ["q_out", "gate_out"], lambda *_: None)
direct_register_custom_op("rope_kernels_norm_rope_cache", _norm_rope_cache, ["q_out", "gate_out"], lambda *_: None)
direct_register_custom_op("rope_kernels_write_cache", _write_cache, ["q"], lambda *_: None)

# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet({})
