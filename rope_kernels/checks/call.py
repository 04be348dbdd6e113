"""A call whose shapes and strides have been checked, so that only its addresses remain."""

from collections.abc import Mapping, Sequence

import torch

from rope_kernels.checks.overlap import Aliasing
from rope_kernels.checks.tensors import AlignmentError, Operand, require_memory


class CheckedCall:
    def __init__(self, tokens: int, operands: Sequence[Operand | None], outputs: Mapping[int, int | None]) -> None:
        self.tokens, self.operands = tokens, operands
        names = [operand.name if operand else "" for operand in operands]
        self._aliasing = Aliasing(names, [operand and operand.extent for operand in operands], outputs)

    def check_addresses(self, tensors: Sequence[torch.Tensor | None], addresses: Sequence[int]) -> bool:
        """Raise for a misaligned or overlapping tensor. Return whether the call is wholly in place."""
        for operand, tensor, address in zip(self.operands, tensors, addresses, strict=True):
            if operand and operand.extent.span:
                require_memory(operand.name, tensor, address)
                if address % operand.alignment:
                    raise AlignmentError(f"the address of {operand.name}", operand.alignment, address)
        return self._aliasing.check(addresses)
