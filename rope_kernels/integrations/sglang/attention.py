"""Decides whether an attention layer can be fused, and swaps it."""

from functools import partial
from typing import Any

import torch
from sglang.kernels.fused_op import get_fused_op_backend
from sglang.srt.layers.layernorm import Gemma4RMSNorm, GemmaRMSNorm, RMSNorm
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from torch import Tensor, nn

from rope_kernels.integrations.engines.calls import SGLANG_PADDING, mrope_options
from rope_kernels.integrations.engines.deferred import Deferred, computed, multiplied, normed, rotated
from rope_kernels.integrations.engines.fallbacks import Unsupported, passed_on
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import HAS_EPILOGUE
from rope_kernels.integrations.engines.prologue import NORM_NAMES, QKV_NAMES, PrologueOps, describe, require_even_heads
from rope_kernels.integrations.engines.proxy import FusedLayer, LayerProxy, Variant
from rope_kernels.integrations.engines.releases import FORWARD_METHODS
from rope_kernels.integrations.engines.token_limits import gpu_bound_tokens, token_limit
from rope_kernels.integrations.sglang import projections, qk_norms
from rope_kernels.integrations.sglang.attention_check import require_same_results
from rope_kernels.integrations.sglang.gated import GATED
from rope_kernels.integrations.sglang.prologue import Prologue
from rope_kernels.integrations.sglang.releases import OWN_KERNELS, RELEASES
from rope_kernels.runtime.tracing import is_compiling


class FusedAttention(FusedLayer):
    prologue: Prologue
    norm_namespaces: list[qk_norms.Namespace]

    def run(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer is self.layer or not self.norm_namespaces:
            return self.current_function()(layer, *args, **kwargs)
        return qk_norms.call_deferring(self.norm_namespaces, self.current_function(), layer, *args, **kwargs)

    def current_self(self) -> Any:
        # Hunyuan 3 finds out at its first call whether its backend has a kernel for all these steps.
        flags = self.layer.__dict__
        if is_compiling() or flags.get("use_hpc_ops_fp8_attn", False) is not False or flags.get("is_kv_shared_layer"):
            return self.layer
        return super().current_self()

    def describe(self) -> str:
        if vars(self.layer).get("use_hpc_ops_fp8_attn"):
            raise Unsupported("its attention backend has a fused kernel of its own")
        _require_own_kv(self.layer)
        description, unwritten = super().describe(), self.prologue.unwritten
        if unwritten and not description.startswith("norm"):
            raise Unsupported(unwritten)
        return f"norm + RoPE in one launch, without the KV write ({unwritten})" if unwritten else description


def is_attention_layer(module: nn.Module) -> bool:
    return any(isinstance(part, RadixAttention) for part in module.children())


def fuse(device: torch.device, layer: Any) -> FusedLayer:
    """Have the layer's own `forward` defer its QKV projection, norms and RoPE to attention."""
    _check_layer(device, layer)
    attn, rope, norms = layer.attn, getattr(layer, "rotary_emb", None), _find_norms(layer)
    qkv_name, gate_method = next(name for name in QKV_NAMES if hasattr(layer, name)), GATED.get(_name(layer))
    qkv_proj = getattr(layer, qkv_name)
    like = torch.empty(0, dtype=qkv_proj.params_dtype, device=device)
    try:
        gemm = projections.gemm_for_epilogue(device, qkv_proj)
        require_even_heads(attn.head_dim, attn.v_head_dim)
        max_tokens, unprojected = token_limit(gemm, device, "prologue"), None
    except Unsupported as refusal:
        gemm, max_tokens, unprojected = None, 0, refusal
    ops, one = _ops(like, attn, rope, norms, gate_method is not None), like.new_ones(1, dtype=torch.float32)
    prologue = Prologue(ops, attn, qkv_proj, gemm, one, has_steps=bool(norms) or rope is not None)
    stand_ins = {name: LayerProxy(norm, {"forward": partial(normed, norm=norm)}) for name, norm in norms.items()}
    stand_ins["attn"] = LayerProxy(attn, {"forward": prologue.attend})
    if rope is not None:
        stand_ins["rotary_emb"] = LayerProxy(rope, {"forward": partial(_rotate, rope)})
    if gate_method:
        prologue.split_gate, prologue.keeps_table = partial(gate_method.run, layer), gate_method.keeps_table
    # A step of V's alone can wait only if V is deferred from the start.
    call = partial(_call_projection, layer, qkv_name, "v_norm" in norms or hasattr(layer, "v_scale"))

    variants, steps = [], (bool(norms), rope is not None)
    if max_tokens:
        deferring = LayerProxy(qkv_proj, {"forward": partial(_multiply, qkv_proj, max_tokens, call)})
        variants.append(_variant(layer, {**stand_ins, qkv_name: deferring}, describe(*steps, max_tokens)))
    # It also serves when the projection is later replaced or gets a hook.
    stand_ins[qkv_name] = LayerProxy(qkv_proj, {"forward": call})
    description = ("" if prologue.has_steps else "an FP8 pool's ") + describe(*steps, 0, unprojected)
    variants.append(_variant(layer, stand_ins, description, still_called=qkv_name))
    require_same_results(layer, prologue, like, rope, norms)
    if max_tokens:
        setattr(qkv_proj, HAS_EPILOGUE, True)
    qkv_weights = qkv_proj.input_size * sum(qkv_proj.output_partition_sizes)
    host_bound = range(max_tokens + 1, gpu_bound_tokens(qkv_weights, layer.parameters()))
    fusion = FusedAttention(layer, variants, host_bound, "self_attention" if gate_method else "forward")
    fusion.prologue, fusion.norm_namespaces = prologue, qk_norms.namespaces_of(layer) if norms else []
    return fusion.install()


def _name(layer: Any) -> str:
    return f"{type(layer).__module__}.{type(layer).__qualname__}"


def _check_layer(device: torch.device, layer: Any) -> None:
    name = _name(layer)
    if name not in RELEASES.fingerprints:
        raise Unsupported(f"{type(layer).__name__} is not among the served layers")
    RELEASES.require_unchanged(name)
    if any(name.startswith(FORWARD_METHODS) and callable(value) for name, value in vars(layer).items()):
        raise Unsupported("its forward has been replaced")
    if get_fused_op_backend() is not None:
        raise Unsupported("SGLang is told which kernels to use")
    if any(getattr(layer, flag, False) for flag in OWN_KERNELS):
        raise Unsupported("SGLang's own kernel for its norm and RoPE is switched on")
    _require_own_kv(layer)
    if name in GATED and not layer.attn_output_gate:
        raise Unsupported("its Q has no gate, and so takes another path")
    attn: Any = layer.attn
    rope: Any = getattr(layer, "rotary_emb", None)
    if not inherits(attn, RadixAttention, "forward") or attn.rope_output_dtype or attn.v_head_dim > attn.head_dim:
        raise Unsupported("it has no plain attention")
    text = inherits(rope, RotaryEmbedding, "forward", "forward_cuda")
    multimodal = inherits(rope, MRotaryEmbedding, "forward", "forward_cuda", "forward_native", "forward_triton")
    known = text or (multimodal and not rope.mrope_interleaved_glm)
    if rope is not None and not (known and _launches_a_kernel(rope) and rope.head_size == attn.head_dim):
        raise Unsupported(f"{type(rope).__name__} rotates in its own way")
    if any(weight.device.type != device.type for weight in layer.parameters()):
        raise Unsupported("its weights are not in the GPU's memory")


def _require_own_kv(layer: Any) -> None:
    """The layers of Gemma 4's draft model lose theirs after they have loaded."""
    if getattr(layer, "is_kv_shared_layer", False):
        raise Unsupported("it has no K and V of its own")


def _find_norms(layer: Any) -> dict[str, Any]:
    """The norms of Q and K by name, with any of V, or none."""
    head_dim = layer.attn.head_dim
    for names in NORM_NAMES:
        q_norm, k_norm = norms = [getattr(layer, name, None) for name in names]
        if q_norm is None and k_norm is None:
            continue
        options = _norm_options(q_norm, head_dim)
        if not options or _norm_options(k_norm, head_dim) != options or type(q_norm) is not type(k_norm):
            raise Unsupported("it has no plain QK-norm that is alike for Q and K")
        if isinstance(q_norm, GemmaRMSNorm) and _name(layer) not in GATED:
            raise Unsupported("it has no plain QK-norm, but one whose offset SGLang's kernel would drop")
        found = dict(zip(names, norms, strict=True))
        if (v_norm := getattr(layer, "v_norm", None)) is not None:
            if not (
                _is_plain(v_norm, Gemma4RMSNorm, head_dim) and not v_norm.with_scale and v_norm.eps == options["eps"]
            ):
                raise Unsupported("V is not normalized as Q and K are")
            found["v_norm"] = v_norm
        return found
    return {}


def _norm_options(norm: Any, head_dim: int) -> dict[str, float]:
    """Ours for a norm that may be replaced. On-policy training pins the roundings, to match the trainer's."""
    if _is_plain(norm, RMSNorm, head_dim) and norm.has_weight:
        is_pinned = norm.cast_x_before_out_mul or norm.variance_size_override or norm.override_orig_dtype
        return {} if is_pinned else {"eps": norm.variance_epsilon}
    if _is_plain(norm, GemmaRMSNorm, head_dim):
        return {"eps": norm.variance_epsilon, "weight_offset": 1.0}
    if _is_plain(norm, Gemma4RMSNorm, head_dim) and norm.with_scale and not norm.scale_shift:
        return {"eps": norm.eps}
    return {}


def _is_plain(norm: Any, kind: type, head_dim: int) -> bool:
    return (
        inherits(norm, kind, "forward", "forward_cuda")
        and _launches_a_kernel(norm)
        and norm.weight.shape == (head_dim,)
    )


def _launches_a_kernel(layer: Any) -> bool:
    return layer._forward_method in (None, layer.forward_cuda)


def _ops(like: Tensor, attn: Any, rope: Any, norms: dict[str, Any], is_gated: bool) -> PrologueOps:
    options = {"num_heads": attn.tp_q_head_num, "num_kv_heads": attn.tp_k_head_num, "head_dim": attn.head_dim}
    rope_options = {} if rope is None else {"interleaved": not rope.is_neox_style, **mrope_options(rope)}
    norm_options = _norm_options(next(iter(norms.values())), attn.head_dim) if norms else {}
    cache_options = {"short_slots": True, **SGLANG_PADDING}
    return PrologueOps(like, options | {"q_gate": is_gated}, rope_options, norm_options, cache_options)


def _variant(layer: Any, stand_ins: dict[str, Any], description: str, still_called: str | None = None) -> Variant:
    """The variant that defers these steps. The methods that `forward` calls get the proxy too."""
    stand_ins = dict(stand_ins)
    variant, kind = Variant(layer, stand_ins, description, still_called), type(layer)
    for name in (name for name in dir(kind) if name.startswith(FORWARD_METHODS)):
        stand_ins[name] = partial(_call_method, name, variant.proxy)
    if method := GATED.get(_name(layer)):
        stand_ins[method.name] = partial(method.defer, layer, stand_ins["qkv_proj"])
    return variant


def _call_method(name: str, proxy: LayerProxy, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(proxy.layer), name)(proxy, *args, **kwargs)


def _multiply(qkv_proj: Any, max_tokens: int, otherwise: Any, x: Any) -> Any:
    if projections.can_project(x, max_tokens):
        return multiplied(x, sum(qkv_proj.output_partition_sizes)), None
    passed_on["qkv"] += 1
    return otherwise(x)


def _call_projection(layer: Any, qkv_name: str, defers: bool, x: Any) -> Any:
    product, bias = getattr(layer, qkv_name)(x)
    return computed(product, product.shape[-1]) if defers else product, bias


def _rotate(rope: Any, positions: Tensor, query: Any, key: Any) -> tuple[Deferred, Deferred]:
    return rotated(query, positions, rope), rotated(key, positions, rope)
