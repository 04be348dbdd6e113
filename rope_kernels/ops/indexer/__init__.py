"""The prologue of sparse attention's indexer: RoPE and the quantizer of its Q, and the cache write of its K."""

from rope_kernels.ops.indexer.op import IndexerRoPEForward

__all__ = ["IndexerRoPEForward"]
