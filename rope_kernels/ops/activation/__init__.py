"""Gated and plain activations."""

from rope_kernels.ops.activation.op import ActivationForward

__all__ = ["ActivationForward"]
