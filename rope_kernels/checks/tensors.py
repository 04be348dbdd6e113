"""Checks of one tensor's type, device, shape and strides, and its description for a kernel."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

import torch

from rope_kernels.checks.overlap import Extent
from rope_kernels.dtypes import INDEX_DTYPES

MAX_SLOTS = 2**32 - 1
MAX_TABLE_ROWS = 2**32 - 1

# An axis that may have any size is given by its name.
Shape = Sequence[int | str]


class Operand(NamedTuple):
    """A checked tensor, less its address.

    Attributes:
        alignment: What its address must be a multiple of, in bytes.
        words: The fields that follow the address in its record of `rope_kernels.arguments`.
    """

    name: str
    extent: Extent
    alignment: int
    words: tuple[int, ...]


class AlignmentError(ValueError):
    """A lower `alignment=` would accept this tensor."""

    def __init__(self, what: str, needed: int, value: int) -> None:
        super().__init__(
            f"{what} must be a multiple of {needed} bytes, got {value}: "
            f"align the tensor, or construct the op with alignment={gcd(needed, value)}"
        )


def require_tensor(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {'None' if tensor is None else type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, and there is no backward pass: use torch.no_grad() or detach it")
    return tensor


def require_memory(name: str, tensor: torch.Tensor | None, address: int) -> None:
    """Fake tensors, wrapper subclasses and tensors whose storage was freed have a shape but no memory."""
    if tensor is not None and tensor.numel() and address <= tensor.storage_offset() * tensor.element_size():
        raise TypeError(f"{name} must have memory of its own, got a {type(tensor).__name__} with none")


def require_absent(reason: str, **tensors: object) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} must be None when {reason}, got a {type(tensor).__name__}")


def require_shape(name: str, tensor: torch.Tensor, *shapes: Shape) -> None:
    for shape in shapes:
        if len(shape) == tensor.dim() and all(
            isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, tensor.shape, strict=True)
        ):
            return
    raise ValueError(f"{name} must have shape {' or '.join(map(_show, shapes))}, got {_show(tensor.shape)}")


class TensorChecks:
    """Checks the tensors of one call. The first one sets `tokens` for the others."""

    def __init__(self, device: torch.device, alignment: int) -> None:
        self.device, self.alignment = device, alignment
        self.tokens = -1

    def heads(self, name: str, tensor: object, dtype: torch.dtype, heads: int, head_dim: int, vector: int) -> Operand:
        checked = self._typed(name, tensor, dtype)
        if self.tokens < 0 and checked.dim() in (2, 3):
            self.tokens = checked.shape[0]
        tokens = "tokens" if self.tokens < 0 else self.tokens
        require_shape(name, checked, (tokens, heads, head_dim), (tokens, heads * head_dim))
        strides = _byte_strides(checked)
        if checked.dim() == 2:
            strides.insert(1, head_dim * dtype.itemsize if heads > 1 else 0)
        return self._vectorized(name, checked, vector, strides[:2])

    def rows(self, name: str, tensor: object, dtype: torch.dtype, shape: Shape, vector: int) -> Operand:
        """A tensor whose leading axes are one run of equally spaced rows."""
        checked = self._typed(name, tensor, dtype)
        require_shape(name, checked, shape)
        leading = Extent.coalesce(checked.shape[:-1], _byte_strides(checked)[:-1], dtype.itemsize)
        if len(leading.sizes) > 1 and checked.numel():
            raise ValueError(
                f"{name} must have one stride between all its rows, "
                f"got shape {_show(checked.shape)} with strides {checked.stride()}"
            )
        return self._vectorized(name, checked, vector, leading.strides[:1] or (0,), prod(checked.shape[:-1]))

    def table(self, name: str, tensor: object, dtype: torch.dtype, columns: int, vector: int) -> Operand:
        operand = self.rows(name, tensor, dtype, ("max_positions", columns), vector)
        if operand.words[-1] > MAX_TABLE_ROWS:
            raise ValueError(f"{name} must have at most {MAX_TABLE_ROWS} rows, got {operand.words[-1]}")
        return operand

    def indices(self, name: str, tensor: object, shape: Shape, token_axis: int = 0) -> Operand:
        checked = self._typed(name, tensor, *INDEX_DTYPES)
        require_shape(name, checked, shape)
        strides, itemsize = [*_byte_strides(checked), 0], checked.element_size()
        return Operand(name, Extent.of(checked), itemsize, (strides[token_axis], strides[1 - token_axis], itemsize))

    def pages(self, name: str, tensor: object, dtype: torch.dtype, shape: Shape, vector: int) -> Operand:
        checked = self._typed(name, tensor, dtype)
        require_shape(name, checked, shape)
        pages, page_size = checked.shape[:2]
        if pages * page_size > MAX_SLOTS:
            raise ValueError(f"{name} must have at most {MAX_SLOTS} slots, got {pages * page_size}")
        return self._vectorized(name, checked, vector, _byte_strides(checked)[:3], page_size, pages * page_size)

    def weight(self, name: str, tensor: object, dtype: torch.dtype, length: int, vector: int) -> Operand:
        checked = self._typed(name, tensor, dtype)
        require_shape(name, checked, (length,))
        return self._vectorized(name, checked, vector, ())

    def scale(self, name: str, tensor: object) -> Operand:
        checked = self._typed(name, tensor, torch.float32)
        if checked.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {_show(checked.shape)}")
        return Operand(name, Extent.of(checked), 4, ())

    def _typed(self, name: str, tensor: object, *dtypes: torch.dtype) -> torch.Tensor:
        checked = require_tensor(name, tensor)
        if checked.dtype not in dtypes:
            raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {checked.dtype}")
        if checked.device != self.device:
            raise ValueError(f"{name} must be on {self.device}, the op's device, got {checked.device}")
        return checked

    def _vectorized(self, name: str, tensor: torch.Tensor, vector: int, strides: Sequence[int], *more: int) -> Operand:
        """Describe a tensor that the kernel accesses `vector` elements at a time."""
        itemsize = tensor.element_size()
        needed = max(itemsize, min(self.alignment, vector * itemsize))
        if tensor.numel():
            if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
                raise ValueError(f"{name} must have stride 1 on its last axis, got strides {tensor.stride()}")
            for stride in strides:
                if stride % needed:
                    raise AlignmentError(f"each stride of {name} (strides {tensor.stride()})", needed, stride)
        return Operand(name, Extent.of(tensor), needed, (*strides, *more))


def _byte_strides(tensor: torch.Tensor) -> list[int]:
    """Torch leaves the stride of a one-element axis arbitrary, so it counts as 0."""
    itemsize = tensor.element_size()
    return [stride * itemsize if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
