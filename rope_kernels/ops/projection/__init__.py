"""A GEMM for decode, with the attention prologue or an activation as its epilogue."""

from rope_kernels.ops.projection.op import ProjectionForward

__all__ = ["ProjectionForward"]
