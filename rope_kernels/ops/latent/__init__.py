"""The prologue of latent attention (MLA): the norm, the rotation, Q's concatenation and the cache write."""

from rope_kernels.ops.latent.op import LatentRoPEForward

__all__ = ["LatentRoPEForward"]
