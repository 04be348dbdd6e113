"""`ApplyRotaryEmb`, with which the vision towers of Qwen-VL and others rotate by each patch's angles."""

from typing import Any

from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.hooks import HookSet, Swap

FORWARD = "vllm.model_executor.layers.rotary_embedding.common.ApplyRotaryEmb.forward_cuda"


def apply_rotary_emb(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    (q, k), (q_out, k_out) = _halves(x), _halves(out)
    _, heads, head_dim = q.shape
    layout = "qwen_vl" if layer.is_neox_style else "moonvit"
    op = prepared(rk.VisionRoPEForward, x, num_heads=heads, head_dim=head_dim, layout=layout, cos_sin_dtype=cos.dtype)
    op.execute(q, k, q_out=q_out, k_out=k_out, cos=cos, sin=sin)
    return out


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    """A Q and a K for the op: those of a stack of both, or else the two halves of one tensor's heads."""
    if x.dim() == 4 and len(x) == 2:
        return x.unbind()
    return (x.squeeze(0) if x.dim() == 4 else x).chunk(2, dim=-2)


HOOKS = HookSet({FORWARD: Swap(apply_rotary_emb)})
