"""Programmatic dependent launch: a kernel starts while the previous one still runs, and waits only for its writes."""

from functools import reduce
from operator import or_

from cutlass import cute

from rope_kernels.dsl.select import when
from rope_kernels.spec import Index


class Handshake:
    def __init__(self, enabled: bool, late_release: bool) -> None:
        self.enabled, self.late_release = enabled, late_release

    def wait(self, *addresses: Index) -> None:
        """Wait until the previous kernel's writes are visible, with any `addresses` (or strides) already computed.

        The assembler would move that arithmetic after the wait. So the wait depends on it, by a condition that always
        holds: no address or stride has its top bit set. That gains if this kernel starts early, and else delays it.
        """
        if self.enabled:
            when(not addresses or reduce(or_, addresses) + 1 != 0, cute.arch.griddepcontrol_wait)
            if not self.late_release:
                self.release()

    def release(self) -> None:
        """Let the next kernel start its own set-up. Only the first call counts for that, but each is also a fence."""
        if self.enabled:
            cute.arch.griddepcontrol_launch_dependents()
        else:
            fence()


def fence() -> None:
    """The assembler sinks a load to its first use, which serializes trips to memory. It moves none past this tick."""
    cute.arch.inline_ptx("pmevent 0;")
