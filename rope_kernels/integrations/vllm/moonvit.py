"""The rotation of Kimi's vision tower, in place on packed QKV."""

from torch import Tensor

from rope_kernels.integrations.engines.calls import rotate_patches
from rope_kernels.integrations.engines.hooks import HookSet, Swap

FUNCTION = "vllm.model_executor.layers.rotary_embedding.packed_qk_rope.packed_qk_rope_"


def packed_qk_rope(xqkv: Tensor, freqs_cis: Tensor) -> None:
    q, k, _ = xqkv.unbind(1)
    rotate_patches(q, k, q, k, freqs_cis)


HOOKS = HookSet({FUNCTION: Swap(packed_qk_rope)})
