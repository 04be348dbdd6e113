"""All that the checks read from a tensor, and the checks that hold for any tensor."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from rope_kernels.checks.errors import LayoutError, ShapeError
from rope_kernels.checks.symbols import computed_once, concrete
from rope_kernels.spec import Index
from rope_kernels.torch_private import is_in_dual_level

# An axis that may have any size is given by its name.
Shape = Sequence[Index | str]
# The size and the stride in bytes of each axis.
Axes = tuple[tuple[Index, Index], ...]

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class View(NamedTuple):
    """A tensor's place in memory. Its integers may be symbols.

    Attributes:
        strides: In bytes. Torch leaves the stride of a one-element axis arbitrary, so there it is 0.
        end: The address after its last byte, or None if it has no memory to check.
        lazy: What torch has yet to do to the values in memory: "conj", "neg" or "".
    """

    name: str
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    dtype: torch.dtype
    device: torch.device
    address: Index
    end: Index | None
    lazy: str

    @classmethod
    def placed(
        cls,
        name: str,
        tensor: torch.Tensor,
        shape: tuple[Index, ...],
        strides: Sequence[Index],
        address: Index,
        offset: Index,
        capacity: Index,
    ) -> "View":
        """A tensor's view. `strides` and `offset` count elements, and `capacity` is the storage's size in bytes."""
        itemsize, end = tensor.element_size(), None
        steps = tuple(
            0 if type(size) is int and size == 1 else step * itemsize for size, step in zip(shape, strides, strict=True)
        )
        if all(shape) and not tensor.is_meta:
            start = offset * itemsize
            span = computed_once(itemsize + sum((size - 1) * step for size, step in zip(shape, steps, strict=True)))
            # Torch's own types have no address only when they have no capacity either.
            is_null = concrete(address) <= concrete(start) if type(tensor) in PLAIN_TYPES else address <= start
            if is_null or not concrete(capacity):
                raise _no_memory(name, tensor)
            if start + span > capacity:
                raise ValueError(
                    f"{name} must fit in its storage, got one that needs {start + span} of {capacity} bytes"
                )
            end = computed_once(address + span)
        lazy = "conj" if tensor.is_conj() else "neg" if tensor.is_neg() else ""
        return cls(name, shape, steps, tensor.dtype, tensor.device, address, end, lazy)

    @property
    def axes(self) -> Axes:
        return tuple(zip(self.shape, self.strides, strict=True))

    # These three mean what a tensor's do, so that one function can arrange either.

    def flatten(self, start: int, end: int) -> "View":
        """Merge those axes into one. Raises unless a single stride steps through them."""
        if start == end:
            return self
        merged = coalesced(self.axes[start : end + 1]) if all(self.shape) else ()
        if len(merged) > 1:
            raise LayoutError(f"{self.name} must have one stride between all its rows, got {self.layout}")
        axis = prod(self.shape[start : end + 1]), merged[0][1] if merged else 0
        return self._with_axes([*self.axes[:start], axis, *self.axes[end + 1 :]])

    def transpose(self, first: int, second: int) -> "View":
        axes = list(self.axes)
        axes[first], axes[second] = axes[second], axes[first]
        return self._with_axes(axes)

    def unsqueeze(self, axis: int) -> "View":
        return self._with_axes([*self.axes[:axis], (1, 0), *self.axes[axis:]])

    def _with_axes(self, axes: Sequence[tuple[Index, Index]]) -> "View":
        shape, strides = zip(*axes, strict=True)
        return self._replace(shape=shape, strides=strides)

    @property
    def layout(self) -> str:
        return f"shape {show(self.shape)} with strides {tuple(step // self.dtype.itemsize for step in self.strides)}"


def coalesced(axes: Axes) -> Axes:
    """The same elements in the same order, on the fewest axes."""
    merged: list[tuple[Index, Index]] = []
    for size, stride in axes:
        if size != 1:
            if merged and merged[-1][1] == size * stride:
                size = size * merged.pop()[0]
            merged.append((size, stride))
    return tuple(merged)


def views_of(tensors: Mapping[str, Any]) -> dict[str, View]:
    """The views of the tensors that are not None, with plain integers."""
    given = {name: require_tensor(name, tensor) for name, tensor in tensors.items() if tensor is not None}
    return {name: View.placed(name, x, tuple(x.shape), x.stride(), *memory_of(name, x)) for name, x in given.items()}


def require_tensor(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {'None' if tensor is None else type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, and there is no backward pass: use torch.no_grad() or detach it")
    if is_in_dual_level() and unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a tangent, and there is no forward-mode derivative: pass its primal")
    return tensor


def memory_of(name: str, tensor: torch.Tensor) -> tuple[int, int, int]:
    """A tensor's address, its offset in its storage, and that storage's size."""
    try:
        return tensor.data_ptr(), int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
    except RuntimeError:
        raise _no_memory(name, tensor) from None


def require_shape(view: View, *shapes: Shape) -> Shape:
    """Return the first of `shapes` that the view has, or raise."""
    for shape in shapes:
        if len(shape) == len(view.shape) and all(
            isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, view.shape, strict=True)
        ):
            return shape
    raise ShapeError(f"{view.name} must have shape {' or '.join(map(show, shapes))}, got {show(view.shape)}")


def require_floats(*views: View | None) -> torch.dtype:
    """Return the one floating-point dtype of the views that are not None, or raise."""
    first, *others = filter(None, views)
    if not first.dtype.is_floating_point:
        raise TypeError(f"{first.name} must have a floating-point dtype, got {first.dtype}")
    for other in others:
        if other.dtype != first.dtype:
            raise TypeError(f"{other.name} must have dtype {first.dtype}, as {first.name} has, got {other.dtype}")
    return first.dtype


def show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _no_memory(name: str, tensor: torch.Tensor) -> TypeError:
    """The error for a tensor with a shape but no memory: a fake one, a wrapper, or one whose storage was freed."""
    return TypeError(f"{name} must have memory of its own, got a {type(tensor).__name__} with none")
