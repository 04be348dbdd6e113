"""Shared memory and its barriers, by 32-bit byte address."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Uint8, Uint32, cute

from rope_kernels.spec import Index

BARRIER_BYTES = 8


def ptx(text: str, *operands: Index, results: Sequence[Any] = ()) -> Any:
    """An instruction whose operands are 32-bit integers where they are Python's."""
    arguments = [Uint32(operand) if isinstance(operand, int) else operand for operand in operands]
    return cute.arch.inline_ptx(text, write_only_types=list(results), read_only_args=arguments)


def dynamic_start() -> Uint32:
    """The start of the block's dynamic shared memory, on the 1024 bytes that a swizzled tile needs."""
    return Uint32(cute.arch.get_dyn_smem(Uint8, 1024).toint())


def in_block(address: Index, rank: Index) -> Uint32:
    """The same place in another block of the cluster."""
    return ptx("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", address, rank, results=[Uint32])


def store_float(address: Index, value: Float32) -> None:
    ptx("st.shared.f32 [{$r0}], {$r1};", address, value)


def load_floats(address: Index, count: int, *, remote: bool = False) -> list[Float32]:
    """One, two or four. A `remote` address is from `in_block`."""
    space, registers = "cluster" if remote else "cta", ", ".join(f"{{$w{place}}}" for place in range(count))
    if count == 1:
        return [ptx(f"ld.shared::{space}.f32 {registers}, [{{$r0}}];", address, results=[Float32])]
    return list(
        ptx(f"ld.shared::{space}.v{count}.f32 {{ {registers} }}, [{{$r0}}];", address, results=[Float32] * count)
    )


def init_barrier(barrier: Index, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [{{$r0}}], {arrivals};", barrier)


def arrive(barrier: Index) -> None:
    ptx("mbarrier.arrive.shared::cta.b64 _, [{$r0}];", barrier)


def arrive_expecting(barrier: Index, size: int) -> None:
    """Arrive, and have the phase also wait for `size` bytes from TMA."""
    ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{{$r0}}], {size};", barrier)


def wait(barrier: Index, parity: Index) -> None:
    """Wait for the end of the phase with that parity. On a new barrier, a parity of 1 has already ended."""
    ptx(_until("mbarrier.try_wait.parity.shared::cta.b64 ended, [{$r0}], {$r1}, 10000000;"), barrier, parity)


def release_to_cluster() -> None:
    """Order this thread's writes to shared memory before a relaxed arrival. A full fence would reach L2."""
    ptx("fence.release.sync_restrict::shared::cta.cluster;")


def wait_for_cluster(barrier: Index) -> None:
    """Wait for a barrier's first phase, with cluster scope. The DSL's own wait acquires from this block alone.

    The fence covers shared memory only. An acquire of all memory would also empty L1.
    """
    ptx(_until("mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 ended, [{$r0}], 0, 10000000;"), barrier)
    ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


def _until(attempt: str) -> str:
    return f"{{ .reg .pred ended; waiting: {attempt} @!ended bra waiting; }}"
