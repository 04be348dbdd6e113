"""Programmatic dependent launch: a kernel starts while the previous one still runs, and waits only for its writes."""

from functools import reduce
from operator import or_

from cutlass import cute

from rope_kernels.dsl.select import when
from rope_kernels.spec import Index


class Pdl:
    """A kernel's two PDL instructions: `wait` for the previous kernel, and `trigger` the next."""

    def __init__(self, enabled: bool, late_trigger: bool) -> None:
        self.enabled, self.late_trigger = enabled, late_trigger

    def wait(self, *addresses: Index) -> None:
        """Wait until the previous kernel's writes are visible, with any `addresses` (or strides) already computed.

        The assembler would move that arithmetic after the wait. So the wait depends on it, by a condition that always
        holds: no address or stride has its top bit set. That gains if this kernel starts early, and else delays it.
        """
        if self.enabled:
            when(not addresses or reduce(or_, addresses) + 1 != 0, cute.arch.griddepcontrol_wait)
            if not self.late_trigger:
                self.trigger()

    def trigger(self) -> None:
        """Let the next kernel start. Only the first call counts for that, but each is also a scheduling fence."""
        if self.enabled:
            cute.arch.griddepcontrol_launch_dependents()
        else:
            scheduling_fence()


def scheduling_fence() -> None:
    """Keep earlier loads above this point. The assembler would sink each to its first use, and serialize them."""
    cute.arch.inline_ptx("pmevent 0;")
