"""RoPE on the last channels of each head, as in DeepSeek V4."""

from rope_kernels.ops.tail.op import TailRoPEForward

__all__ = ["TailRoPEForward"]
