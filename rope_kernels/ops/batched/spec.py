"""The RoPE kernel's spec, for tokens that come in sequences."""

from dataclasses import dataclass

from rope_kernels.ops.rope.spec import RopeSpec


@dataclass(frozen=True)
class BatchedSpec(RopeSpec):
    kernel = "rope_kernels.ops.batched.kernel:BatchedKernel"
