"""A kernel that releases the next one at once, idles, and only then writes that kernel's inputs."""

from functools import cache

import torch
from cutlass import AddressSpace, Int8, Int64, cute

THREADS = 1024
IDLE_NANOSECONDS = 2_000_000


@cute.kernel
def _write_late(addresses: cute.Tensor, values: cute.Tensor):
    cute.arch.griddepcontrol_launch_dependents()
    now = cute.arch.globaltimer()
    deadline = now + IDLE_NANOSECONDS
    while now < deadline:
        now = cute.arch.globaltimer()
    for index in range(cute.arch.thread_idx()[0], values.shape[0], THREADS):
        byte = cute.make_tensor(cute.make_ptr(Int8, addresses[index], AddressSpace.gmem), 1)
        byte[0] = values[index]


@cute.jit
def _launch(addresses: cute.Tensor, values: cute.Tensor, stream):
    _write_late(addresses, values).launch(grid=(1, 1, 1), block=(THREADS, 1, 1), stream=stream)


@cache
def compiled(arch):
    size = cute.sym_int()
    tensors = (cute.runtime.make_fake_tensor(dtype, (size,), (1,)) for dtype in (Int64, Int8))
    return cute.compile(
        _launch, *tensors, cute.runtime.make_fake_stream(), options=f"--enable-tvm-ffi --gpu-arch {arch}"
    )


def late_writer(snapshot, arch):
    """A function that launches the kernel, to put back the bytes that `snapshot` saved."""
    live = snapshot.live.items()
    addresses = torch.cat([address + torch.arange(len(buffer), device="cuda") for address, buffer in live])
    values = torch.cat(list(snapshot.saved.values())).view(torch.int8)
    kernel = compiled(arch)
    return lambda: kernel(addresses, values, torch.cuda.current_stream().cuda_stream)
