"""Decides whether an attention layer can be fused, and marks it."""

from typing import Any

from sglang.kernels.fused_op import get_fused_op_backend
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from rope_kernels.integrations.engines.deferred import CheckedParts
from rope_kernels.integrations.engines.seams import fingerprint, inherits
from rope_kernels.integrations.sglang.prologue import MARK

# The layers in which Q and K go from `apply_qk_norm` to RoPE to attention and nowhere else, and the fingerprint of
# the methods that they pass through. These branch on the batch, so no trial run could show as much.
LAYERS = {
    "afmoe.AfmoeAttention": "8d448d61",
    "bailing_moe.BailingMoEAttention": "21d6ac89",
    "bailing_moe_linear.BailingMoEAttention": "2c73beed",
    "bailing_moe_v3.BailingMoEAttention": "2c73beed",
    "exaone4.Exaone4Attention": "2d1c931f",
    "exaone_moe.ExaoneMoEAttention": "c891435d",
    "glm4_moe.Glm4MoeAttention": "425d496e",
    "hunyuan_v3.HYV3Attention": "db95db28",
    "laguna.LagunaAttention": "06721c60",
    "llada2.LLaDA2MoeAttention": "e192bc8f",
    "mellum.MellumAttention": "2bf81cc7",
    "qwen3.Qwen3Attention": "e57ddacc",
    "qwen3_moe.Qwen3MoeAttention": "3e3c1615",
    "sdar.SDARAttention": "b4eedc6e",
}
NORM_NAMES = [("q_norm", "k_norm"), ("query_layernorm", "key_layernorm")]


def fuse(layer: Any) -> None:
    """Mark the layer, or raise and change nothing."""
    _check_code(type(layer))
    if get_fused_op_backend() is not None:
        raise ValueError("SGLang is told which kernels to use")
    attn = layer.attn
    if not inherits(attn, RadixAttention, "forward") or attn.rope_output_dtype or attn.v_head_dim != attn.head_dim:
        raise ValueError("it has no plain attention")
    _check_rope(layer.rotary_emb, attn.head_dim)
    for q_name, k_name in NORM_NAMES:
        q_norm: Any = getattr(layer, q_name, None)
        k_norm: Any = getattr(layer, k_name, None)
        plain = all(_is_plain(norm, attn.head_dim) for norm in (q_norm, k_norm))
        if plain and q_norm.variance_epsilon == k_norm.variance_epsilon:
            return setattr(q_norm, MARK, CheckedParts(layer, q_name, k_name, "rotary_emb", "attn"))
    raise ValueError("it has no plain QK-norm")


def _check_code(kind: type) -> None:
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("sglang.srt.models.")
    if name not in LAYERS:
        raise ValueError("it is not among the served layers")
    methods = [getattr(kind, method) for method in dir(kind) if method.startswith(("forward", "apply_", "op_"))]
    if (found := fingerprint(*methods)) != LAYERS[name]:
        raise ValueError(f"{name} has changed: its fingerprint is {found}, not {LAYERS[name]}")


def _check_rope(rope: Any, head_dim: int) -> None:
    text = inherits(rope, RotaryEmbedding, "forward", "forward_cuda")
    multimodal = inherits(rope, MRotaryEmbedding, "forward", "forward_cuda", "forward_native", "forward_triton")
    known = text or (multimodal and not rope.mrope_interleaved_glm)
    if not (known and _launches_a_kernel(rope) and rope.head_size == head_dim):
        raise ValueError(f"{type(rope).__name__} rotates in its own way")


def _is_plain(norm: Any, head_dim: int) -> bool:
    """On-policy training pins the roundings of a norm, to match its trainer's."""
    return (
        inherits(norm, RMSNorm, "forward", "forward_cuda")
        and _launches_a_kernel(norm)
        and norm.has_weight
        and norm.weight.shape == (head_dim,)
        and not (norm.cast_x_before_out_mul or norm.variance_size_override or norm.override_orig_dtype)
    )


def _launches_a_kernel(layer: Any) -> bool:
    return layer._forward_method in (None, layer.forward_cuda)
