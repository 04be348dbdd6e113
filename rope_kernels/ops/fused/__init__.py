"""QK-norm, RoPE and the paged KV write in one launch."""

from rope_kernels.ops.fused.op import FusedRoPEForward

__all__ = ["FusedRoPEForward"]
