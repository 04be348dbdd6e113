"""RoPE for text models, and the one kernel that the vision and tail ops also use."""

from rope_kernels.ops.rope.op import RoPEForward

__all__ = ["RoPEForward"]
