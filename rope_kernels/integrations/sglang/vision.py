"""The rotations of Kimi's vision towers."""

from torch import Tensor

from rope_kernels.integrations.engines.calls import rotate, rotate_patches
from rope_kernels.integrations.engines.hooks import HookSet, Swap

FUNCTION = "sglang.kernels.ops.attention.vision_rope.apply_fused_qk_complex_rope"
IN_PLACE = f"{FUNCTION}_inplace"


def complex_rope(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    rotate_patches(q, k, q_out, k_out, freqs_cis, fma_order="sin")
    return q_out, k_out


def complex_rope_in_place(q: Tensor, k: Tensor, prepared_rope: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    table, positions = prepared_rope
    rotate(positions, q, k, q, k, q.shape[-1], table, is_neox=False)
    return q, k


HOOKS = HookSet({FUNCTION: Swap(complex_rope), IN_PLACE: Swap(complex_rope_in_place)})
