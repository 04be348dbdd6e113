"""Decides whether an attention layer can be fused, and swaps it."""

from functools import partial
from typing import Any

import torch
from sglang.kernels.fused_op import get_fused_op_backend
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from torch import Tensor, nn

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.calls import mrope_options
from rope_kernels.integrations.engines.deferred import Deferred, multiplied, normed, rotated
from rope_kernels.integrations.engines.fallbacks import Unsupported, passed_on
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import HAS_EPILOGUE
from rope_kernels.integrations.engines.prologue import NORM_NAMES, QKV_NAMES, PrologueOps, describe
from rope_kernels.integrations.engines.proxy import FusedLayer, LayerProxy, Variant
from rope_kernels.integrations.engines.releases import FORWARD_METHODS
from rope_kernels.integrations.engines.token_limits import gpu_bound_tokens, token_limit
from rope_kernels.integrations.sglang import projections
from rope_kernels.integrations.sglang.pool import PADDING_SLOT
from rope_kernels.integrations.sglang.prologue import Prologue
from rope_kernels.integrations.sglang.releases import OWN_KERNELS, RELEASES
from rope_kernels.runtime.tracing import is_compiling


class FusedAttention(FusedLayer):
    def current_self(self) -> Any:
        # Hunyuan 3 finds out at its first call whether its backend has a kernel for all these steps.
        if is_compiling() or self.layer.__dict__.get("use_hpc_ops_fp8_attn", False) is not False:
            return self.layer
        return super().current_self()

    def describe(self) -> str:
        if vars(self.layer).get("use_hpc_ops_fp8_attn"):
            raise Unsupported("its attention backend has a fused kernel of its own")
        return super().describe()


def is_attention_layer(module: nn.Module) -> bool:
    return any(isinstance(part, RadixAttention) for part in module.children())


def fuse(device: torch.device, layer: Any) -> FusedLayer:
    """Have the layer's own `forward` defer its QKV projection, norms and RoPE to attention."""
    _check_layer(device, layer)
    attn, rope, norms = layer.attn, layer.rotary_emb, _find_norms(layer)
    qkv_name = next(name for name in QKV_NAMES if hasattr(layer, name))
    qkv_proj = getattr(layer, qkv_name)
    like = torch.empty(0, dtype=qkv_proj.params_dtype, device=device)
    try:
        gemm = projections.gemm_for_epilogue(device, qkv_proj)
        max_tokens, unprojected = token_limit(gemm, device, "prologue"), None
    except Unsupported as refusal:
        gemm, max_tokens, unprojected = None, 0, refusal
    prologue = Prologue(_ops(like, attn, rope, norms), attn, qkv_proj, gemm)
    stand_ins = {name: LayerProxy(norm, {}) for name, norm in norms.items()}
    stand_ins["attn"] = LayerProxy(attn, {"forward": prologue.attend})
    stand_ins["rotary_emb"] = LayerProxy(rope, {"forward": partial(_rotate, rope)})

    variants = []
    if max_tokens:
        deferring = LayerProxy(qkv_proj, {"forward": partial(_multiply, qkv_proj, max_tokens)})
        variants.append(_variant(layer, {**stand_ins, qkv_name: deferring}, describe(bool(norms), True, max_tokens)))
    # It also serves when the projection is later replaced or gets a hook.
    variants.append(_variant(layer, stand_ins, describe(bool(norms), True, 0, unprojected)))
    _require_same_results(prologue, like, rope, list(norms.values()))
    if max_tokens:
        setattr(qkv_proj, HAS_EPILOGUE, True)
    qkv_weights = qkv_proj.input_size * sum(qkv_proj.output_partition_sizes)
    return FusedAttention(layer, variants, range(max_tokens + 1, gpu_bound_tokens(qkv_weights))).install()


def _check_layer(device: torch.device, layer: Any) -> None:
    name = f"{type(layer).__module__}.{type(layer).__qualname__}"
    if name not in RELEASES.fingerprints:
        raise Unsupported(f"{type(layer).__name__} is not among the served layers")
    RELEASES.require_unchanged(name)
    if any(name.startswith(FORWARD_METHODS) and callable(value) for name, value in vars(layer).items()):
        raise Unsupported("its forward has been replaced")
    if get_fused_op_backend() is not None:
        raise Unsupported("SGLang is told which kernels to use")
    if any(getattr(layer, flag, False) for flag in OWN_KERNELS):
        raise Unsupported("SGLang's own kernel for its norm and RoPE is switched on")
    attn, rope = layer.attn, layer.rotary_emb
    if not inherits(attn, RadixAttention, "forward") or attn.rope_output_dtype or attn.v_head_dim != attn.head_dim:
        raise Unsupported("it has no plain attention")
    text = inherits(rope, RotaryEmbedding, "forward", "forward_cuda")
    multimodal = inherits(rope, MRotaryEmbedding, "forward", "forward_cuda", "forward_native", "forward_triton")
    known = text or (multimodal and not rope.mrope_interleaved_glm)
    if not (known and _launches_a_kernel(rope) and rope.head_size == attn.head_dim):
        raise Unsupported(f"{type(rope).__name__} rotates in its own way")
    if any(weight.device.type != device.type for weight in layer.parameters()):
        raise Unsupported("its weights are not in the GPU's memory")


def _find_norms(layer: Any) -> dict[str, Any]:
    """The norms of Q and K by name, or none."""
    for names in NORM_NAMES:
        q_norm, k_norm = norms = [getattr(layer, name, None) for name in names]
        if q_norm is None and k_norm is None:
            continue
        if not all(_is_plain(norm, layer.attn.head_dim) for norm in norms):
            raise Unsupported("it has no plain QK-norm")
        if q_norm.variance_epsilon != k_norm.variance_epsilon:  # type: ignore[union-attr]
            raise Unsupported("it has no plain QK-norm, since Q and K differ in eps")
        return dict(zip(names, norms, strict=True))
    return {}


def _is_plain(norm: Any, head_dim: int) -> bool:
    """Whether a norm may be replaced. On-policy training pins its roundings, to match the trainer's."""
    return (
        inherits(norm, RMSNorm, "forward", "forward_cuda")
        and _launches_a_kernel(norm)
        and norm.has_weight
        and norm.weight.shape == (head_dim,)
        and not (norm.cast_x_before_out_mul or norm.variance_size_override or norm.override_orig_dtype)
    )


def _launches_a_kernel(layer: Any) -> bool:
    return layer._forward_method in (None, layer.forward_cuda)


def _ops(like: Tensor, attn: Any, rope: Any, norms: dict[str, Any]) -> PrologueOps:
    options = {"num_heads": attn.tp_q_head_num, "num_kv_heads": attn.tp_k_head_num, "head_dim": attn.head_dim}
    rope_options = {"interleaved": not rope.is_neox_style, **mrope_options(rope)}
    norm_options = {"eps": next(iter(norms.values())).variance_epsilon} if norms else {}
    cache_options = {"cache_dtype": like.dtype, "short_slots": True, "padding_slot": PADDING_SLOT}
    return PrologueOps(like, options, rope_options, norm_options, cache_options)


def _variant(layer: Any, stand_ins: dict[str, Any], description: str) -> Variant:
    """The variant that defers these steps. The methods that `forward` calls get the proxy too."""
    stand_ins = dict(stand_ins)
    variant, kind = Variant(layer, stand_ins, description), type(layer)
    for name in (name for name in dir(kind) if name.startswith(FORWARD_METHODS)):
        stand_ins[name] = partial(_call_method, name, variant.proxy)
    return variant


def _call_method(name: str, proxy: LayerProxy, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(proxy.layer), name)(proxy, *args, **kwargs)


def _multiply(qkv_proj: Any, max_tokens: int, x: Any) -> Any:
    if projections.can_project(x, max_tokens):
        return multiplied(x, sum(qkv_proj.output_partition_sizes)), None
    passed_on["qkv"] += 1
    return qkv_proj(x)


def _rotate(rope: Any, positions: Tensor, query: Any, key: Any) -> tuple[Deferred, Deferred]:
    return rotated(query, positions, rope), rotated(key, positions, rope)


def _require_same_results(prologue: Prologue, like: Tensor, rope: Any, norms: list[Any]) -> None:
    """Compare Q and the rows of a small pool with what the layer's own parts give."""
    attn, tokens = prologue.attn, start_check.FEW_TOKENS
    widths = [heads * attn.head_dim for heads in (attn.tp_q_head_num, attn.tp_k_head_num, attn.tp_k_head_num)]
    if prologue.gemm:
        x = prologue.gemm.test_input(prologue.qkv_proj, tokens)
        qkv = prologue.qkv_proj.forward(x)[0]
    else:
        x = qkv = start_check.noise(tokens, sum(widths), like=like)
    positions = start_check.positions(tokens, len(rope.cos_sin_cache), 3 if mrope_options(rope) else 1, like.device)
    q, k, _ = multiplied(x, sum(widths)).split(widths, -1)
    if norms:
        q, k = normed(q, norms[0]), normed(k, norms[1])
    q, k = _rotate(rope, positions, q, k)
    query, key, value = qkv.clone().split(widths, -1)
    theirs = [*prologue.run_layers(q, k, query, key), value]

    slots = torch.arange(1, tokens + 1, device=like.device)  # after the padding slot
    for as_projection in {False, prologue.gemm is not None}:
        k_cache, v_cache = like.new_zeros(2, tokens + 1, 1, attn.tp_k_head_num, attn.head_dim)
        target = {"k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        if as_projection:
            query = prologue.project(q, k, target)
        else:
            query, key, value = qkv.clone().split(widths, -1)
            prologue.launch(q, k, query, key, value, target)
        for name, ours, wanted in zip("QKV", (query, k_cache[1:], v_cache[1:]), theirs, strict=True):
            start_check.require_same(name, ours.flatten(1), wanted)
