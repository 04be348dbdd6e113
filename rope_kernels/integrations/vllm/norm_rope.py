"""The kernel for norm + RoPE on packed QKV, which vLLM's optional fusion pass and a few models call."""

from torch import Tensor

from rope_kernels.integrations.engines.calls import fused
from rope_kernels.integrations.engines.hooks import HookSet, Swap


def fused_qk_norm_rope(
    qkv: Tensor,
    q_heads: int,
    k_heads: int,
    v_heads: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    table: Tensor | None,
    is_neox: bool,
    positions: Tensor | None,
    tiling_hint: int = -1,
) -> None:
    """With no table it is the norm alone."""
    q, k, _ = qkv.split_with_sizes([q_heads * head_dim, k_heads * head_dim, v_heads * head_dim], dim=-1)
    op = fused(q, k, head_dim, table, is_neox, eps=eps)
    op.execute(q, k, positions=positions, cos_sin=table, q_out=q, k_out=k, q_weight=q_weight, k_weight=k_weight)


HOOKS = HookSet(
    {
        "_C::fused_qk_norm_rope(Tensor! qkv, int num_heads_q, int num_heads_k, int num_heads_v, int head_dim, "
        "float eps, Tensor q_weight, Tensor k_weight, Tensor cos_sin_cache, bool is_neox, Tensor position_ids, "
        "int forced_token_heads_per_warp=-1) -> ()": Swap(fused_qk_norm_rope)
    }
)
