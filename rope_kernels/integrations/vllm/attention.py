"""Decides whether an attention layer can be fused, and swaps it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from rope_kernels.integrations.engines import proxy
from rope_kernels.integrations.engines.calls import mrope_options
from rope_kernels.integrations.engines.deferred import Deferred, computed, normed, rotated, split_gated, unscaled
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import Operand
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import HAS_EPILOGUE, engines_product, is_within
from rope_kernels.integrations.engines.prologue import (
    NORM_NAMES,
    QKV_NAMES,
    PrologueOps,
    describe,
    require_even_heads,
)
from rope_kernels.integrations.engines.proxy import FusedLayer, LayerProxy, Variant
from rope_kernels.integrations.engines.token_limits import gpu_bound_tokens, token_limit
from rope_kernels.integrations.vllm import linears, transformers_backend
from rope_kernels.integrations.vllm.attention_check import require_same_attention
from rope_kernels.integrations.vllm.compile_ranges import is_eager, our_pass
from rope_kernels.integrations.vllm.dry_run import dry_run, is_read_early
from rope_kernels.integrations.vllm.prologue import FP8_CACHES, PLAIN_CACHES, Prologue, attend, has_steps, split
from rope_kernels.integrations.vllm.releases import BACKENDS, SPLIT_GATE
from rope_kernels.runtime.tracing import is_compiling

FORWARDS = ("forward", "forward_native", "forward_cuda")
# What a gated layer uses after attention, for a dry run. Its other branches differ only in a quantizer.
GATE_GLOBALS = {
    "current_platform": SimpleNamespace(is_cuda=lambda: True),
    "fused_sigmoid_gate_mul": lambda x, gate: x * gate,
    "get_input_quant_key": lambda linear: None,
    "kFp8Dynamic128Sym": "groups",
    "kFp8StaticTensorSym": "static",
}


class NoSteps(Unsupported):
    """Attention gets a Q or a K that is not deferred."""


@dataclass
class Steps:
    """The parts of a layer that the fused op can compute, with their stand-ins. Any others run as they did."""

    stand_ins: dict[str, Any] = field(default_factory=dict)
    norm_options: dict[str, Any] = field(default_factory=dict)
    q_norm: Any = None
    k_norm: Any = None
    v_norm: Any = None
    rope: Any = None
    v_multiplier: float = 1.0
    split_gate: Any = None


class FusedAttention(FusedLayer):
    def codes_of(self, x: Any) -> Tensor | None:
        """A variant either calls the QKV projection as it is, or has a GEMM for FP8 codes."""
        attn: Any = self.layer.attn
        is_taken = linears.has_fp8_codes(x) or (
            isinstance(x, QuantizedActivation) and not attn.rope_kernels_prologue.gemm
        )
        return x.data if is_taken and not is_compiling() else None


def is_attention_layer(module: nn.Module) -> bool:
    is_its_own = isinstance(module, AttentionLayerBase) and _find_qkv(module) is not None
    return is_its_own or any(isinstance(part, Attention) for part in module.children())


def fuse(config: Any, model: nn.Module, layer: Any) -> FusedLayer:
    """Have the layer's own `forward` defer its QKV projection, norms and RoPE to attention."""
    attn: Any = getattr(layer, "attn", None)
    _check_attention(config, layer, attn)
    steps, qkv_name = _find_steps(layer, attn.head_size), _find_qkv(layer)
    rotation = transformers_backend.find_rotation(config, model, layer)
    if qkv_name and not getattr(layer, qkv_name).skip_bias_add:
        with suppress(Unsupported):
            _, _, steps.v_multiplier = _dry_run(layer, steps, rotation, qkv_name)
    variants, unprojected = [], None
    try:
        if qkv_name is None:
            raise Unsupported("it has none in one piece")
        gemm = linears.gemm_for_epilogue(config, getattr(layer, qkv_name))
        require_even_heads(attn.head_size, attn.head_size_v)
        max_tokens = token_limit(gemm, getattr(layer, qkv_name).weight.device, "prologue")
        variants.append(_variant(layer, steps, rotation, qkv_name, max_tokens))
    except Unsupported as refusal:
        unprojected, gemm, max_tokens = refusal, None, 0
    # This one also serves when the projection is later replaced or gets a hook. transformers' code branches on the
    # shapes of Q and V, which a dry run knows only if they are deferred from the start.
    try:
        defers = rotation or steps.v_multiplier != 1
        variants.append(_variant(layer, steps, rotation, qkv_name if defers else None, 0, unprojected))
    except Unsupported as refusal:
        if not variants and isinstance(refusal, NoSteps) and not steps.stand_ins:
            found = "it has no norm or RoPE that we serve"
            raise Unsupported(f"{found}, and its QKV projection cannot do the write ({unprojected})") from None
        if not variants:
            raise

    is_neox = rotation.is_neox if rotation else steps.rope is None or steps.rope.is_neox_style
    ops = _ops(config, attn, steps, is_neox)
    gpu_bound = gpu_bound_tokens(linears.input_width(layer) * sum(_widths(attn, steps)), layer.parameters())
    host_bound = range(max_tokens + 1, gpu_bound)
    if not max_tokens and _is_always_host_bound(config, host_bound):
        raise Unsupported(f"an eager step would gain from {gpu_bound} tokens, and none is so long")
    parts = steps.q_norm, steps.k_norm, steps.v_norm, steps.rope, is_neox, steps.v_multiplier, steps.split_gate
    attn.rope_kernels_prologue = Prologue(ops, gemm, *parts, our_pass(config) is not None)
    fusion = (transformers_backend.FusedAttention if rotation else FusedAttention)(layer, variants, host_bound)
    if rotation:
        rotation.install(fusion)
    projected = getattr(layer, qkv_name) if gemm and qkv_name else None
    require_same_attention(layer, config.device_config.device, fusion, projected, rotation)
    if qkv_name and not unprojected:
        setattr(getattr(layer, qkv_name), HAS_EPILOGUE, True)
    return fusion.install()


def _is_always_host_bound(config: Any, host_bound: range) -> bool:
    is_launched = is_eager(config) and proxy.is_launched_by_the_host(torch.empty(0, device=config.device_config.device))
    return is_launched and config.scheduler_config.max_num_batched_tokens in host_bound


def _find_qkv(layer: nn.Module) -> str | None:
    return next((name for name in QKV_NAMES if linears.is_linear(getattr(layer, name, None))), None)


def _check_attention(config: Any, layer: nn.Module, attn: Any) -> None:
    if isinstance(layer, AttentionLayerBase):
        raise Unsupported("it is an attention of its own kind, and writes its caches in its own way")
    if not inherits(attn, Attention, "forward") or attn.attn_type != "decoder":
        raise Unsupported("it has no plain decoder attention")
    impl = type(attn.impl)
    if f"{impl.__module__}.{impl.__qualname__}" not in BACKENDS or attn.attn_backend.forward_includes_kv_cache_update:
        raise Unsupported(f"{impl.__name__} writes its cache in its own way")
    if attn.kv_cache_dtype not in (*PLAIN_CACHES, *FP8_CACHES):
        raise Unsupported(f"its cache is {attn.kv_cache_dtype}")
    if attn.head_size_v > attn.head_size:
        raise Unsupported("its V is wider than its K")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Unsupported("with context parallelism, attention reads K and V beside the cache")
    if config.compilation_config.pass_config.fuse_attn_quant:
        raise Unsupported("vLLM fuses its attention with a quantizer")
    if any(weight.device.type != config.device_config.device.type for weight in layer.parameters()):
        raise Unsupported("its weights are not in the GPU's memory")


def _find_steps(layer: Any, head_dim: int) -> Steps:
    steps = Steps()
    for q_name, k_name in NORM_NAMES:
        q_norm, k_norm = getattr(layer, q_name, None), getattr(layer, k_name, None)
        options = _norm_options(q_norm, head_dim)
        if options and options == _norm_options(k_norm, head_dim):
            steps.q_norm, steps.k_norm, steps.norm_options = q_norm, k_norm, options
            steps.stand_ins |= {q_name: partial(normed, norm=q_norm), k_name: partial(normed, norm=k_norm)}
            break
    v_norm: Any = getattr(layer, "v_norm", None)
    is_weightless = _is_rms_norm(v_norm, head_dim) and not v_norm.has_weight
    if is_weightless and v_norm.variance_epsilon == steps.norm_options.get("eps"):
        steps.v_norm, steps.stand_ins["v_norm"] = v_norm, partial(normed, norm=v_norm)
    if (rope := getattr(layer, "rotary_emb", None)) is not None:
        known = inherits(rope, RotaryEmbedding, *FORWARDS) or inherits(rope, MRotaryEmbedding, *FORWARDS)
        if not known or rope.head_size != head_dim:
            raise Unsupported(f"{type(rope).__name__} rotates in its own way")
        steps.rope, steps.stand_ins["rotary_emb"] = rope, partial(_rotate, rope)
    if hasattr(layer, SPLIT_GATE) and layer.attn_output_gate and steps.q_norm and steps.rope:
        steps.split_gate = getattr(layer, SPLIT_GATE)
        steps.stand_ins[SPLIT_GATE] = partial(split_gated, layer, dtype=layer.attn.dtype)
    return steps


def _is_rms_norm(norm: Any, head_dim: int) -> bool:
    is_plain = inherits(norm, RMSNorm, *FORWARDS) or transformers_backend.is_rms_norm(norm)
    return is_plain and norm.variance_size_override is None and norm.hidden_size == head_dim


def _norm_options(norm: Any, head_dim: int) -> dict[str, Any]:
    if _is_rms_norm(norm, head_dim) and norm.pass_weight:
        offset = 0.0
    elif inherits(norm, GemmaRMSNorm, *FORWARDS):
        offset = 1.0
    else:
        return {}
    return {"eps": norm.variance_epsilon, "weight_offset": offset} if norm.weight.shape == (head_dim,) else {}


def _ops(config: Any, attn: Any, steps: Steps, is_neox: bool) -> PrologueOps:
    like = attn._k_scale.new_empty(0, dtype=attn.dtype, device=config.device_config.device)
    options = {"num_heads": attn.num_heads, "num_kv_heads": attn.num_kv_heads, "head_dim": attn.head_size}
    options |= {"per_head_scales": True, "q_dtype": attn.query_quant and FP8_CACHES["fp8"]}
    options["q_gate"] = steps.split_gate is not None
    rope_options = {"interleaved": not is_neox, **mrope_options(steps.rope)}
    cache_dtype = FP8_CACHES.get(attn.kv_cache_dtype, attn.dtype)
    cache_options = {"cache_dtype": cache_dtype, "short_slots": True, "v_norm": steps.v_norm is not None}
    cache_options |= {"v_head_dim": attn.head_size_v, "v_multiplier": steps.v_multiplier}
    return PrologueOps(like, options, rope_options, steps.norm_options, cache_options)


def _widths(attn: Any, steps: Steps) -> tuple[int, int, int]:
    """Those of Q, K and V in the projection's result."""
    q_heads = attn.num_heads * (2 if steps.split_gate else 1)
    return q_heads * attn.head_size, attn.num_kv_heads * attn.head_size, attn.num_kv_heads * attn.head_size_v


def _dry_run(layer: Any, steps: Steps, rotation: Any, qkv_name: str | None) -> tuple[bool, bool, float]:
    """Whether Q is normed and is rotated, and V's multiplier. Raises unless the steps reach attention alone."""
    stand_ins, seen = dict(steps.stand_ins), []
    if qkv_name:
        stand_ins[qkv_name] = linears.deferring(getattr(layer, qkv_name))

    def check(query: Any, key: Any, value: Any, output_shape: Any = None, output_dtype: Any = None) -> None:
        value, multiplier = unscaled(value)
        _check_steps(layer.attn, steps, qkv_name is not None, query, key, value)
        if query.gate is not None and is_read_early(query.gate):
            raise Unsupported("its gate is read before attention")
        seen.append((query.norm is not None, query.positions is not None, multiplier))

    options = rotation.dry_run_options(layer) if rotation else {}
    if steps.split_gate:
        options = {"scope": GATE_GLOBALS}
    dry_run(layer, stand_ins, "attn", check, **options)
    return seen[0]


def _variant(
    layer: Any, steps: Steps, rotation: Any, qkv_name: str | None, max_tokens: int, unprojected: object = None
) -> Variant:
    """The variant that defers these steps.

    Args:
        qkv_name: The linear layer to defer too. With no `max_tokens` it is called as it is, and its result is deferred.
    """
    is_normed, is_rotated, _ = _dry_run(layer, steps, rotation, qkv_name)
    stand_ins, qkv_proj = dict(steps.stand_ins), getattr(layer, qkv_name) if qkv_name and max_tokens else None
    if qkv_name:
        called = {"forward": partial(_call_projection, layer, qkv_name, sum(_widths(layer.attn, steps)))}
        stand_ins[qkv_name] = (
            linears.deferring(qkv_proj) if max_tokens else LayerProxy(getattr(layer, qkv_name), called)
        )
    stand_ins["attn"] = LayerProxy(layer.attn, {"forward": partial(_attend, layer.attn, steps, qkv_proj, max_tokens)})
    description = describe(is_normed, is_rotated, max_tokens, unprojected)
    return Variant(layer, stand_ins, description, still_called=None if max_tokens else qkv_name)


def _call_projection(layer: Any, qkv_name: str, out_features: int, x: Any) -> Any:
    result = getattr(layer, qkv_name)(x)
    return (
        (computed(result[0], out_features), result[1]) if isinstance(result, tuple) else computed(result, out_features)
    )


def _rotate(rope: Any, positions: Any, query: Any, key: Any) -> tuple[Deferred, Deferred]:
    if key is None:
        raise TypeError("Q is rotated with no K")
    return rotated(query, positions, rope), rotated(key, positions, rope)


def _attend(
    attn: Any,
    steps: Steps,
    qkv_proj: Any,
    max_tokens: int,
    query: Any,
    key: Any,
    value: Any,
    output_shape: Any = None,
    output_dtype: Any = None,
) -> Any:
    value, multiplier = unscaled(value)
    _check_steps(attn, steps, qkv_proj is not None, query, key, value)
    if multiplier != steps.v_multiplier:
        raise RuntimeError(f"V's multiplier was {steps.v_multiplier} when its layer was fused, and is {multiplier}")
    needs_projection = qkv_proj is not None and not has_steps(attn, query) and query.x_scale is None
    if needs_projection and not is_compiling() and not is_within("qkv", Operand(query.source), max_tokens):
        product = engines_product(qkv_proj, query.source, qkv_proj.bias)
        return attn.forward(*split(attn, product), output_shape, output_dtype)
    return attend(attn, qkv_proj, max_tokens, query, key, value, output_shape, output_dtype)


def _check_steps(attn: Any, steps: Steps, is_projected: bool, query: Any, key: Any, value: Any) -> None:
    if not isinstance(query, Deferred) or not isinstance(key, Deferred) or query.heads_first or key.heads_first:
        raise NoSteps("Q and K do not come straight from a norm or RoPE")
    unnormed = query.norm is None and key.norm is None
    if not (unnormed or (query.norm is steps.q_norm and key.norm is steps.k_norm)):
        raise Unsupported("Q and K are not normalized alike")
    if query.positions is not key.positions:
        raise Unsupported("Q and K are not rotated alike")
    if (query.gate is None) != (steps.split_gate is None) or key.gate is not None:
        raise Unsupported("Q is not the one that has the gate")
    is_deferred = isinstance(value, Deferred)
    if (value.norm if is_deferred else None) is not steps.v_norm or (unnormed and steps.v_norm is not None):
        raise Unsupported("V is not normalized as Q and K are")
    if is_deferred and (value.positions is not None or value.heads_first):
        raise Unsupported("V is rotated or reordered")
    if is_projected:
        q_width, k_width, v_width = _widths(attn, steps)
        columns = (0, q_width), (q_width, q_width + k_width), (q_width + k_width, q_width + k_width + v_width)
        is_one_product = is_deferred and key.source is query.source and value.source is query.source
        if not is_one_product or (query.columns, key.columns, value.columns) != columns:
            raise Unsupported("Q, K and V are not the three parts of one product")
