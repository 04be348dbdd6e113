"""Resolves devices, backends and streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypeAlias, Union

import torch

from rope_kernels import torch_private
from rope_kernels.checks.errors import DeviceError
from rope_kernels.checks.options import one_of
from rope_kernels.runtime.compiler import Architecture, ArchitectureError

if TYPE_CHECKING:
    from cuda.bindings.driver import CUstream

Backend = Literal["cute", "torch"]
Stream: TypeAlias = Union[torch.Stream, "CUstream", int, None]

current_device, current_stream = torch_private.current_device, torch_private.current_stream


def resolve_device(device: object) -> torch.device:
    """The device as a tensor on it would report it."""
    if isinstance(device, bool) or not isinstance(device, str | Integral | torch.device):
        raise TypeError(f"device must be a torch.device, a string or a CUDA index, got {device!r}")
    try:
        resolved = torch.device("cuda", int(device)) if isinstance(device, Integral) else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must name a device, such as 'cuda:0' or 'cpu', got {device!r}") from None
    if resolved.type != "cuda":
        try:
            return torch.empty(0, device=resolved).device
        except (AssertionError, ImportError, RuntimeError) as error:
            raise RuntimeError(f"device is {resolved}, which this build of torch cannot use") from error
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is {resolved}, but torch sees no CUDA device: prepare('cpu') runs without one")
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise RuntimeError(f"device is {resolved}, but torch sees {torch.cuda.device_count()} CUDA device(s)")
    return torch.device("cuda", index)


def resolve_backend(device: torch.device, backend: Backend | None) -> Backend:
    if backend is None:
        return "cute" if device.type == "cuda" else "torch"
    if one_of("backend", backend, ("cute", "torch")) == "cute" and device.type != "cuda":
        raise ValueError(f"backend 'cute' needs a CUDA device, got {device}")
    return backend


def architecture(device: torch.device) -> Architecture:
    if torch.version.hip:
        raise DeviceError("the kernels need an NVIDIA GPU, got a ROCm build of torch: prepare with backend='torch'")
    major, minor = torch.cuda.get_device_capability(device)
    with as_device_error(device):
        return Architecture.of_gpu(10 * major + minor)


@contextmanager
def as_device_error(device: torch.device) -> Iterator[None]:
    """Raise an `ArchitectureError` of the block as a `DeviceError`, on which callers may fall back."""
    try:
        yield
    except ArchitectureError as error:
        raise DeviceError(
            f"the kernels need sm_80 or later and a DSL that knows it, but {device} is {error.args[0]}: "
            "prepare with backend='torch'"
        ) from None


def sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def stream_handle(stream: Stream, device: torch.device) -> int:
    """The raw handle of a stream that the caller named."""
    if isinstance(stream, torch.Stream):
        if stream.device != device or device.type != "cuda":
            raise ValueError(f"stream must be on {device}, the op's CUDA device, got {stream.device}")
        if not isinstance(stream, torch.cuda.Stream):
            names = ("stream_id", "device_index", "device_type")
            stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
        return int(stream.cuda_stream)
    # By name, so that the check does not import the CUDA bindings.
    if isinstance(stream, bool) or not (isinstance(stream, Integral) or type(stream).__name__ == "CUstream"):
        raise TypeError(f"stream must be a torch.Stream, a CUstream or an integer handle, got {stream!r}")
    handle = int(stream)  # type: ignore[arg-type]
    if not 0 <= handle < 2**63:
        raise ValueError(f"stream must be a stream's handle, got {handle}")
    if device.type != "cuda":
        raise ValueError(f"stream must be None for an op on {device}, got {stream!r}")
    return handle


@contextmanager
def on_stream(handle: int | None, device: torch.device) -> Iterator[None]:
    """Make torch's own operations run on a raw stream."""
    if handle is None:
        yield
        return
    stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.stream(stream):
        yield
