"""Prefetches and loads one thread's cells of several heads."""

from typing import Any

from rope_kernels.dsl.fragments import Fragment
from rope_kernels.dsl.heads import Cell, head_address
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.select import Condition
from rope_kernels.spec import Index


class HeadInputs:
    """A thread's cells, from memory. A projection has other inputs with the same methods.

    Attributes:
        addresses: The ones that can be computed before the PDL wait.
    """

    def __init__(self, source: Any, thread: Thread, heads: list[Any], cells: list[list[Cell]]) -> None:
        self.source = source
        self.addresses = [head_address(source, thread.token, head) for head, _ in heads]
        self.reads = [(cell, at) for of_head, at in zip(cells, self.addresses, strict=True) for cell in of_head]
        for cell, address in self.reads:
            cell.prefetch(address, thread.prefetches)

    def start_loads(self) -> None:
        for cell, address in self.reads:
            cell.load(address)

    def finish_loads(self, targets: list[Fragment]) -> None:
        """Nothing is left to do, since the loads write straight to `targets`."""

    def is_out_of_place(self, address: Index) -> Condition:
        """Whether an output at `address` is another tensor than the input."""
        return self.source.address != address
