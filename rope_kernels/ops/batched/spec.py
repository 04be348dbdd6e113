"""The RoPE kernel's spec, for tokens that come in sequences."""

from dataclasses import dataclass
from typing import Any

from rope_kernels.ops.rope.spec import RopeSpec


@dataclass(frozen=True)
class BatchedSpec(RopeSpec):
    def kernel(self) -> Any:
        from rope_kernels.ops.batched.kernel import BatchedKernel

        return BatchedKernel
