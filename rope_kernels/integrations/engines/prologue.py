"""The ops for one attention layer's norm, RoPE and KV write."""

from typing import Any

from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import Unsupported

QKV_NAMES = ("qkv_proj", "query_key_value")
NORM_NAMES = (("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"), ("query_layernorm", "key_layernorm"))


class PrologueOps:
    """One attention layer's ops. Each is prepared at its first use, and cheap to look up after that.

    Args:
        like: Has the dtype and the device of Q.
        options: Those of `FusedRoPEForward` that every call has.
        rope_options: Those that go with a table, and likewise `norm_options` with weights and `cache_options`.
    """

    def __init__(
        self,
        like: Tensor,
        options: dict[str, Any],
        rope_options: dict[str, Any],
        norm_options: dict[str, Any],
        cache_options: dict[str, Any],
    ) -> None:
        self._like, self._options = like.new_empty(0), options
        self._rope_options, self._norm_options, self._cache_options = rope_options, norm_options, cache_options
        self._ops: dict[tuple[Any, ...], Any] = {}

    def fused(self, table: Tensor | None, norm_weight: Tensor | None, caches: bool, **more: Any) -> rk.FusedRoPEForward:
        """The op for a call. `more` has the options that only the call knows."""
        key = (*_kinds(table, norm_weight), caches, *more.items())
        if key not in self._ops:
            options = self._all_options(table, norm_weight, caches) | more
            self._ops[key] = prepared(rk.FusedRoPEForward, self._like, **options)
        op: rk.FusedRoPEForward = self._ops[key]
        return op

    def _all_options(self, table: Tensor | None, norm_weight: Tensor | None, caches: bool) -> dict[str, Any]:
        options = {**self._options, "qk_norm": False, "rotary_dim": 0, **(self._cache_options if caches else {})}
        if table is not None:
            options |= {"rotary_dim": table.shape[-1], "table_dtype": table.dtype, **self._rope_options}
        if norm_weight is not None:
            options |= {"qk_norm": True, "weight_dtype": norm_weight.dtype, **self._norm_options}
        return options


def require_even_heads(head_dim: int, v_head_dim: int) -> None:
    """Raise unless the QKV projection gains by an epilogue: the token limits are those of the ring mainloop."""
    if v_head_dim != head_dim:
        raise Unsupported("its K and V differ in width, which our fastest GEMM cannot tile")


def describe(normed: bool, rotated: bool, max_tokens: int = 0, unprojected: object = None) -> str:
    """What an attention layer's fusion does, with the reason if the QKV projection is no part of it."""
    steps = " + ".join([*["norm"] * normed, *["RoPE"] * rotated, "KV write"])
    if max_tokens:
        return f"{steps} in one launch, with the QKV projection up to {max_tokens} tokens"
    return f"{steps} in one launch" + (f", without the QKV projection ({unprojected})" if unprojected else "")


def _kinds(table: Tensor | None, norm_weight: Tensor | None) -> tuple[Any, Any]:
    return None if table is None else (table.dtype, table.shape[-1]), None if norm_weight is None else norm_weight.dtype
