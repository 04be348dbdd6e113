"""The op behind `apply_rotary_pos_emb`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from rope_kernels.checks.options import one_of
from rope_kernels.checks.tensors import Batches, TensorSpec
from rope_kernels.dtypes import FLOAT_DTYPES, STORAGE_TYPES, TORCH_TYPES
from rope_kernels.ops.batched.spec import BatchedSpec
from rope_kernels.ops.rope.reference import pair_channels, rotate_pairs, widen
from rope_kernels.ops.rope.rotary import RotaryForward, checked_rotation
from rope_kernels.spec import Angles


class BatchedRoPEForward(RotaryForward):
    """Turns `[batch, length, heads, head_dim]` into new tensors. `inverse` is the transpose, for the gradient."""

    def __init__(
        self,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rotary_dim: int,
        interleaved: bool,
        inverse: bool,
        table_dtype: torch.dtype,
        dtype: torch.dtype,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        super().__init__(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            rotation=checked_rotation(head_dim, rotary_dim, 0, interleaved, inverse, "cos"),
            angles=Angles(STORAGE_TYPES[one_of("table_dtype", table_dtype, FLOAT_DTYPES)], "channels", "token"),
            frequencies=None,
            max_positions=None,
            dtype=dtype,
            alignment=alignment,
            pdl=pdl,
        )

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        vector, rotation = self._widest.widest_vector, self._rotation
        q = Batches(self._dtype, self._q_heads, rotation.head_dim, vector=vector)
        k = replace(q, heads=self._k_heads)
        angles = Batches(TORCH_TYPES[self._angles.dtype], 1, rotation.rotary_dim, shared=True, vector=vector)
        return {"q": q, "q_out": q.output(), "k": k, "k_out": k.output(), "table": angles, "sin": angles}

    def _modes(self) -> tuple[bool, ...]:
        """It is never in place."""
        return (False,)

    def _spec(self, access: int, mode: bool) -> BatchedSpec:
        return BatchedSpec(**vars(super()._spec(access, False)))

    def _reference(self, tensors: Any) -> None:
        first, second = pair_channels(self._rotation)
        angles = [part[..., channels] for channels in (first, second) for part in (tensors.table, tensors.sin)]
        for x, out in ((tensors.q, tensors.q_out), (tensors.k, tensors.k_out)):
            out.copy_(x)
            out[..., first], out[..., second] = rotate_pairs(
                self._rotation, widen(x[..., first]), widen(x[..., second]), *angles
            )
