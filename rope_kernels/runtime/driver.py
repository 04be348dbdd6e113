"""Loads and launches machine code through the CUDA driver, so that a kernel from the disk cache needs no DSL."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

INVALID_CONTEXT, OUT_OF_MEMORY = 201, 2

# The identifiers of two CUlaunchAttributes.
CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
# And of two CUfunction_attributes.
MAX_DYNAMIC_SHARED_BYTES, SHARED_MEMORY_CARVEOUT = 8, 9

# A CUlaunchConfig and then the size of the kernel's parameters, as: blocks, `block_shape`, stream, `attributes`.
LAUNCH_HEADER = "I28sP24s"
HEADER_BYTES, MAX_PARAMETER_BYTES = struct.calcsize(LAUNCH_HEADER), 4096


def block_shape(threads: int, shared_bytes: int) -> bytes:
    """The launch config's bytes for the grid's y and z, the block, and its dynamic shared memory."""
    return struct.pack("6I", 1, 1, threads, 1, 1, shared_bytes)


def attributes(pdl: bool, cluster: int, parameter_bytes: int) -> bytes:
    listed = _attribute_list(pdl, cluster)
    return struct.pack("PIN", ctypes.addressof(listed), len(listed), parameter_bytes)


@functools.cache
def _attribute_list(pdl: bool, cluster: int) -> ctypes.Array[ctypes.Array[c_int]]:
    """The launch attributes. They are never freed, since launches point to them."""
    wanted = [(PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)] * pdl + [(CLUSTER_DIMENSION, 0, cluster, 1, 1)] * (cluster > 1)
    attribute = c_int * 18
    return (attribute * len(wanted))(*(attribute(*words) for words in wanted))


class Staging(threading.local):
    """Where a thread writes a launch. `parts` is that buffer, and the driver's two arguments that point to it."""

    def __init__(self) -> None:
        buffer = (ctypes.c_uint64 * ((HEADER_BYTES + MAX_PARAMETER_BYTES) // 8))()
        parameters = ctypes.addressof(buffer) + HEADER_BYTES
        self.parts = buffer, byref(buffer), byref((c_void_p * 5)(1, parameters, 2, parameters - 8, 0))


staging = Staging()
# Never unloaded, since a CUDA graph may hold the code.
_kernels: dict[bytes, c_void_p] = {}
_lock = threading.Lock()


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(
            f"the kernels need the NVIDIA driver's library ({error}): put it on the loader's path, "
            "or prepare with backend='torch'"
        ) from None


class UnloadableError(RuntimeError):
    """The driver refuses this machine code, as an older one does that of a newer CUDA."""


def check(status: int, action: str, advice: str = "", error: type[RuntimeError] = RuntimeError) -> None:
    if status:
        name = c_char_p()
        library().cuGetErrorName(status, byref(name))
        advice = "Free some GPU memory and try again." if status == OUT_OF_MEMORY else advice
        raise error(f"the CUDA driver could not {action}: {(name.value or b'').decode()} ({status}). {advice}".strip())


@functools.cache
def context(index: int) -> c_void_p:
    """The device's primary context, which is torch's too."""
    cuda, device, handle = library(), c_int(), c_void_p()
    check(cuda.cuInit(0) or cuda.cuDeviceGet(byref(device), index), "start")
    check(cuda.cuDevicePrimaryCtxRetain(byref(handle), device), "start")
    return handle


@contextmanager
def in_context(index: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(context(index)), "start")
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def load(cubin: bytes, name: str, index: int, shared_bytes: int) -> object:
    """The kernel on that device, with its code loaded, so that its first launch is like any other."""
    cuda, function = library(), c_void_p()
    advice = "Check that it is as new as nvidia-cutlass-dsl's CUDA, or prepare with backend='torch'."
    with _lock, in_context(index):
        status = 0
        if cubin not in _kernels:
            module, kernel = c_void_p(), c_void_p()
            status = cuda.cuLibraryLoadData(byref(module), cubin, None, None, 0, None, None, 0)
            if not (status := status or cuda.cuLibraryGetKernel(byref(kernel), module, name.encode())):
                _kernels[cubin] = kernel
        status = status or cuda.cuKernelGetFunction(byref(function), _kernels[cubin])
        check(status, "load a kernel", advice, RuntimeError if status == OUT_OF_MEMORY else UnloadableError)
        if shared_bytes:  # with the whole carveout, so that a block of the next kernel fits beside this one's
            check(
                cuda.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
                or cuda.cuFuncSetAttribute(function, SHARED_MEMORY_CARVEOUT, 100),
                "give a kernel its shared memory",
            )
    return c_void_p.from_param(function.value)  # converted once, and not at each launch


def parameter_offset(kernel: object, position: int, index: int) -> int:
    """Where the assembler has put one of a loaded kernel's parameters."""
    offset, size = c_size_t(), c_size_t()
    with in_context(index):
        status = library().cuFuncGetParamInfo(kernel, c_size_t(position), byref(offset), byref(size))
    check(status, "read a kernel's parameters")
    return offset.value
