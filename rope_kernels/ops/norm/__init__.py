"""The residual add, RMSNorm and quantizer between a layer's GEMMs."""

from rope_kernels.ops.norm.op import NormForward

__all__ = ["NormForward"]
