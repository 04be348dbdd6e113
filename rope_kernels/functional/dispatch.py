"""Routes a one-call function to a cached op, or to plain PyTorch where the kernels cannot serve it."""

import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import torch

from rope_kernels import devices
from rope_kernels.checks.overlap import Aliasing, Extent
from rope_kernels.checks.tensors import AlignmentError, require_memory
from rope_kernels.forward import Forward
from rope_kernels.plan import MAX_LAYOUTS, Addresses, Tensors, remember, signature

Route = Callable[[Tensors, Addresses, None], None]


class Binding(NamedTuple):
    """How a function's arguments map to an op.

    Attributes:
        options: The constructor's arguments, less `alignment`.
        names: The function's name for each tensor, in the order that the op takes them.
        shapes: The shape that the op takes each tensor in, or None for the one that it has.
    """

    function: str
    op: type[Forward]
    options: dict[str, Any]
    names: Sequence[str]
    shapes: Sequence[Sequence[int] | None]


# Ops are never evicted, since a CUDA graph may have captured one. Routes only save time.
_ops: dict[Hashable, Forward] = {}
_routes: dict[Hashable, Route] = {}
_warned: set[str] = set()


def dispatch(bind: Callable[..., Binding | None], tensors: Tensors, *options: Hashable) -> None:
    """Run a call. `bind(tensors, *options)` runs once for each layout, and returns None if there is nothing to do."""
    layout, addresses = signature(tensors)
    misalignments = gcd(16, *addresses) < 16 and tuple([address & 15 for address in addresses])
    key = (bind, options, layout, misalignments)
    try:
        route = _routes.get(key)
    except TypeError:  # an unhashable option, which the checks below name
        route = None
    if route is None:
        binding = bind(tensors, *options)
        if binding is None:
            return
        route = remember(_routes, key, _route(binding, tensors, addresses), 4 * MAX_LAYOUTS)
    route(tensors, addresses, None)


def _route(binding: Binding, tensors: Tensors, addresses: Addresses) -> Route:
    device = _common_device(binding, tensors)
    # Checked on dense FP32 stand-ins first: what is wrong there is the caller's error, and no cause to fall back.
    generic: dict[str, Any] = {
        key: torch.float32 if key.endswith("dtype") else value for key, value in binding.options.items()
    }
    checker = binding.op(**generic, alignment=4)
    checker._check(_each(_stand_in, tensors, binding.shapes), torch.device("meta"))
    aliasing = Aliasing(binding.names, [None if x is None else Extent.of(x) for x in tensors], binding.op._OUTPUTS)
    if device.type != "meta":
        for name, tensor, address in zip(binding.names, tensors, addresses, strict=True):
            require_memory(name, tensor, address)
        aliasing.check(addresses)
    in_torch = partial(_run_in_torch, checker, binding.shapes, aliasing)
    if device.type in ("cpu", "meta"):
        return in_torch
    try:
        op, views = _kernel_op(binding, tensors, addresses, device)
    except (TypeError, ValueError, RuntimeError) as error:
        _warn_once(binding.function, str(error))
        return in_torch
    # Outside the `try`: a passing failure, such as a lack of memory, must not leave a slow route behind.
    return partial(op.prepare(device)._plan(views).run, op)


def _kernel_op(
    binding: Binding, tensors: Tensors, addresses: Addresses, device: torch.device
) -> tuple[Forward, Tensors]:
    """The op with the widest accesses that these tensors allow, and their views, which start where they do."""
    devices.resolve_backend(device, "cute")
    devices.architecture(device)
    views = _each(torch.Tensor.view, tensors, binding.shapes)
    for alignment in (16, 8, 4, 2):
        op = binding.op(**binding.options, alignment=alignment)
        with suppress(AlignmentError):
            op._check(views, device).check_addresses(views, addresses)
            break
    return _ops.setdefault((binding.op, *binding.options.items(), alignment, device), op), views


@torch.inference_mode()
def _run_in_torch(
    op: Forward, shapes: Sequence[Any], aliasing: Aliasing, tensors: Any, addresses: Addresses, stream: None
) -> None:
    if tensors[0].is_meta or not tensors[0].numel():
        return
    aliasing.check(addresses)
    reshaped = _each(torch.Tensor.reshape, tensors, shapes)
    op._reference(*reshaped)
    for place in op._OUTPUTS:
        out, result = tensors[place], reshaped[place]
        if result is not None and result.data_ptr() != out.data_ptr():  # `reshape` had to copy
            out.copy_(result.view(out.shape))


def _each(
    convert: Callable[..., torch.Tensor], tensors: Tensors, shapes: Sequence[Sequence[int] | None]
) -> list[torch.Tensor | None]:
    pairs = zip(tensors, shapes, strict=True)
    return [None if tensor is None else convert(tensor, shape or tensor.shape) for tensor, shape in pairs]


def _stand_in(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else torch.complex64 if tensor.is_complex() else tensor.dtype
    return torch.empty(shape, dtype=torch.int64 if dtype in (torch.int8, torch.int16) else dtype, device="meta")


def _common_device(binding: Binding, tensors: Any) -> torch.device:
    device: torch.device = tensors[0].device
    for name, tensor in zip(binding.names, tensors, strict=True):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} must be on {device}, as {binding.names[0]} is, got {tensor.device}")
    return device


def _warn_once(function: str, reason: str) -> None:
    if function not in _warned:
        _warned.add(function)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("rope_kernels."):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"rope_kernels.{function} falls back to plain PyTorch, which is slow: {reason}", stacklevel=level)
