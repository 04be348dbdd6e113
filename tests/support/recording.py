"""A stand-in for the CUDA driver, which sends CPU tensors down the kernels' path and records each launch."""

import contextlib
import ctypes
import functools
import struct
from itertools import islice
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch

from rope_kernels.ops.projection import function
from rope_kernels.runtime import compiler, devices, dispatch, driver, forward, launcher, tensor_maps, tracing

SM_COUNT = 132
MAP_PADDING = 24


def forget_projections(monkeypatch):
    """`rk.project` prepares its ops anew in this test."""
    monkeypatch.setattr(function, "_projector", functools.cache(function.Projector))
    monkeypatch.setattr(function, "_projectors", type(function._projectors)())


def record_launches(monkeypatch):
    """From here on, each launch is decoded from the bytes that the driver would get, and added to the list."""
    launches = []

    def launch(config, variant, parameters, extra):
        config, extra = config._obj, extra._obj
        assert parameters is None
        assert (extra[0], extra[2], extra[4]) == (1, 2, None)
        blocks, *_, threads, _, _, _, stream, listed, count, _ = struct.unpack_from("7IPPIN", config)  # CUlaunchConfig
        attributes = {words[0]: tuple(words[2:5]) for words in (ctypes.c_int * 18 * count).from_address(listed)}
        size = ctypes.c_size_t.from_address(extra[3]).value
        packed, end = ctypes.string_at(extra[1], size), struct.calcsize(variant.layout)
        tail = packed[end + MAP_PADDING :]
        tokens, prefetching, *words = struct.unpack(variant.layout, packed[:end] if tail else packed)
        words = iter(words)
        records = {role: record(*islice(words, len(record._fields))) for role, record in variant.parameters}
        maps = list(struct.iter_unpack(f"4Q{tensor_maps.MAP_BYTES - 32}x", tail))
        grid = {"maps": maps, "blocks": blocks, "threads": threads, "prefetching": prefetching, "tokens": tokens}
        grid |= {"pdl": attributes.get(6) == (1, 0, 0), "cluster": attributes.get(4)}
        launches.append(SimpleNamespace(variant=variant, stream=stream, **grid, **records))
        return 0

    def encode(target, dtype, rank, address, sizes, strides, *_):
        """A map is its address, its row's bytes, its rows and their stride."""
        ctypes.memmove(target, struct.pack("4Q", address.value, *sizes, *strides), 32)
        return 0

    def parameter_offset(variant, position, index):
        return struct.calcsize(variant.layout) + MAP_PADDING + (position - len(variant.layout)) * tensor_maps.MAP_BYTES

    monkeypatch.setattr(driver, "in_context", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(driver, "parameter_offset", parameter_offset)
    monkeypatch.setattr(launcher, "_load", lambda variant, device, waits: variant)
    monkeypatch.setattr(
        driver, "library", lambda: SimpleNamespace(cuLaunchKernelEx=launch, cuTensorMapEncodeTiled=encode)
    )
    monkeypatch.setattr(devices, "resolve_backend", lambda device, backend: backend or "cute")
    monkeypatch.setattr(devices, "architecture", lambda device: compiler.Architecture("sm_90a", 90))
    monkeypatch.setattr(devices, "sm_count", lambda device: SM_COUNT)
    monkeypatch.setattr(devices, "current_device", lambda: torch.device("cpu").index)
    monkeypatch.setattr(devices, "current_stream", lambda index: 1000 + len(launches))
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(dispatch, "_ops", {})
    monkeypatch.setattr(dispatch, "_plans", {})
    forget_projections(monkeypatch)
    monkeypatch.setattr(forward, "_live", WeakValueDictionary())
    monkeypatch.setattr(tracing, "_callee", functools.cache(tracing._callee.__wrapped__))
    return launches
