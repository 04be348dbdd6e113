"""Remembers checked calls, so that a repeated one costs two dictionary look-ups and the launch.

A call's layout (shapes, strides, dtypes, devices) selects a plan. Its addresses select one of that plan's launches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from rope_kernels import devices
from rope_kernels.checks.call import CheckedCall
from rope_kernels.compiler import Launcher
from rope_kernels.schedule import schedule
from rope_kernels.spec import Spec
from rope_kernels.tiling import Tiling

Tensors = Sequence[torch.Tensor | None]
Addresses = tuple[int, ...]
Key = TypeVar("Key")
Value = TypeVar("Value")

MAX_LAYOUTS = 1024
MAX_LAUNCHES = 256


def signature(tensors: Tensors) -> tuple[Hashable, Addresses]:
    """Everything that the checks read from these tensors: their layout, and their addresses."""
    layout: list[object] = [torch.is_grad_enabled()]
    addresses = []
    previous, address = None, 0
    try:
        for tensor in tensors:
            if tensor is None:
                layout.append(None)
                addresses.append(0)
                continue
            if tensor is previous:  # an output in place follows its input
                layout.append(True)
            else:
                layout += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)
                previous, address = tensor, tensor.data_ptr()
            addresses.append(address)
    except (AttributeError, RuntimeError, TypeError):
        # Not a dense tensor. No plan has this layout, so the full checks run and name it.
        return object(), (0,) * len(tensors)
    return tuple(layout), tuple(addresses)


def remember(memo: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Store a value in a bounded memo. Starting over when it is full keeps a hit free of bookkeeping and locks."""
    if len(memo) >= limit:
        memo.clear()
    memo[key] = value
    return value


class Reference(Protocol):
    def _reference(self, *tensors: Any) -> None: ...


class Plan(ABC):
    """Runs calls of one layout. It holds no reference to its op, so that dropping an op frees its table at once.

    Args:
        pinned: By place, the addresses that the op supplies itself, which is its table's.
    """

    def __init__(self, call: CheckedCall, device: torch.device, pinned: Mapping[int, int]) -> None:
        self.call, self.device, self._pinned = call, device, pinned

    @abstractmethod
    def run(self, op: Reference, tensors: Tensors, addresses: Addresses, stream: devices.Stream) -> None: ...

    def _complete(self, addresses: Addresses) -> list[int]:
        completed = list(addresses)
        for place, address in self._pinned.items():
            completed[place] = address
        return completed


class TorchPlan(Plan):
    def run(self, op: Reference, tensors: Tensors, addresses: Addresses, stream: devices.Stream) -> None:
        handle = None if stream is None else devices.stream_handle(stream, self.device)
        if self.call.tokens and self.device.type != "meta":
            self.call.check_addresses(tensors, self._complete(addresses))
            # Outside inference mode, torch would refuse a write to an inference tensor, after making it.
            with devices.on_stream(handle, self.device), torch.inference_mode():
                op._reference(*tensors)


class Kernels:
    """An op's compiled variants on one device.

    Attributes:
        specs: What to launch, by whether the call is wholly in place.
    """

    def __init__(
        self, specs: Mapping[bool, Spec], launchers: Mapping[tuple[Spec, Tiling], Launcher], device: torch.device
    ) -> None:
        self.specs, self.launchers = specs, launchers
        self.sm_count = torch.cuda.get_device_properties(device).multi_processor_count


class KernelPlan(Plan):
    def __init__(self, call: CheckedCall, device: torch.device, pinned: Mapping[int, int], kernels: Kernels) -> None:
        super().__init__(call, device, pinned)
        self._kernels, self._index = kernels, device.index
        self._variants: dict[bool, tuple[Launcher, object]] = {}
        self._launches: dict[Addresses, tuple[Callable[..., Any], object, object]] = {}

    def run(self, op: Reference, tensors: Tensors, addresses: Addresses, stream: devices.Stream) -> None:
        index = self._index
        handle = devices.current_stream(index) if stream is None else devices.stream_handle(stream, self.device)
        bound = self._launches.get(addresses)
        if bound is None:
            if not self.call.tokens:
                return
            bound = remember(self._launches, addresses, self._bind(tensors, addresses), MAX_LAUNCHES)
        launch, packed_addresses, words = bound
        if devices.current_device() == index:
            launch(packed_addresses, words, handle)
        else:
            with torch.cuda.device(index):
                launch(packed_addresses, words, handle)

    def _bind(self, tensors: Tensors, given: Addresses) -> tuple[Callable[..., Any], object, object]:
        addresses = self._complete(given)
        in_place = self.call.check_addresses(tensors, addresses)
        if in_place not in self._variants:
            self._variants[in_place] = self._schedule(self._kernels.specs[in_place])
        launcher, words = self._variants[in_place]
        return launcher.launch, launcher.pack(addresses), words

    def _schedule(self, spec: Spec) -> tuple[Launcher, object]:
        tiling, grid = schedule(spec, self.call.tokens, self._kernels.sm_count)
        launcher = self._kernels.launchers[spec, tiling]
        words = list(grid)
        for operand, count in zip(self.call.operands, launcher.word_counts, strict=True):
            words += operand.words if operand else [0] * count
        return launcher, launcher.pack(words)
