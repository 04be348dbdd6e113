"""The kernels behind `RotaryEmbedding`, and behind DeepSeek V4's tail."""

from torch import Tensor

from rope_kernels.integrations.engines.calls import rotate
from rope_kernels.integrations.engines.hooks import HookSet, Swap


def rotary_embedding(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    head_dim: int,
    table: Tensor,
    is_neox: bool,
    offset: int = 0,
    inverse: bool = False,
) -> None:
    rotate(positions, q, k, q, k, head_dim, table, is_neox, rotary_offset=offset, inverse=inverse, fma_order="complex")


def rotary_embedding_out(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    head_dim: int,
    table: Tensor,
    is_neox: bool,
) -> None:
    rotate(positions, q, k, q_out, k_out, head_dim, table, is_neox, fma_order="complex")


HOOKS = HookSet(
    {
        "_C::rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
        "bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()": Swap(rotary_embedding),
        "_C::rotary_embedding_out(Tensor positions, Tensor query, Tensor? key, Tensor! query_out, Tensor!? key_out, "
        "int head_size, Tensor cos_sin_cache, bool is_neox) -> ()": Swap(rotary_embedding_out),
    }
)
