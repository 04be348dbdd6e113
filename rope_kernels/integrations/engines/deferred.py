"""How several steps of a model's own code become one launch."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor


class Deferred:
    """A value that has not been computed yet: a source, and the GEMM, norm and rotation that are still to come.

    The model's code passes it on where it would pass their results, and the last step launches them all at once.
    It is no tensor, so code that needs its values fails, and never reads values that have missed a step.

    Attributes:
        source: The value before those steps.
        columns: With a GEMM to come, the start and the end of the value in each row of the product.
        x_scale: With a GEMM to come, the scales of a source that is quantized.
        product: The GEMM's whole result, if it has run.
        gate: Where the launch is to copy the gates, which follow each head of this Q.
        rope: The engine's rotary layer, or with none the `table` that the model has made for this step.
        heads_first: Its axes are `[1, heads, tokens, head_dim]`, as in transformers' code.
    """

    # So a model that has a kernel of its own for a device calls its layers instead, which we stand in for.
    is_cuda = is_xpu = False

    def __init__(self, source: Tensor, sizes: Any, columns: tuple[int, int] | None = None) -> None:
        self.source, self.columns, self._sizes = source, columns, sizes
        self.x_scale: Tensor | None = None
        self.product: Tensor | None = None
        self.gate: Tensor | None = None
        self.norm: Any = None
        self.rope: Any = None
        self.table: Tensor | None = None
        self.positions: Tensor | None = None
        self.heads_first = False

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        known = [size for size in self._sizes if not _is_inferred(size)]
        elements = self.source.numel()
        if self.columns is not None:
            elements = elements // self.source.shape[-1] * (self.columns[1] - self.columns[0])
        return tuple([elements // prod(known) if _is_inferred(size) else size for size in self._sizes])

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    def dim(self) -> int:
        return len(self._sizes)

    def view(self, *sizes: Any) -> "Deferred":
        """The same value in a new shape. Only the model's code reads that, since the elements keep their order."""
        if self.heads_first or isinstance(sizes[0], torch.dtype):
            raise TypeError("the value is reordered or reinterpreted")
        return self._copy(sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes)

    reshape = view

    def view_as(self, other: Any) -> "Deferred":
        return self.view(*other.shape[:])

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Deferred":
        shape = self.shape
        return self.view(*shape[:start_dim], -1, *shape[end_dim:][1:])

    def unflatten(self, dim: int, sizes: Any) -> "Deferred":
        shape = self.shape
        return self.view(*shape[:dim], *sizes, *shape[dim:][1:])

    def contiguous(self) -> "Deferred":
        return self

    def transpose(self, first: int, second: int) -> "Deferred":
        if (first, second) != (1, 2) or len(self._sizes) != 4:
            raise TypeError("the value is reordered")
        batch, one, other, head_dim = self._sizes
        result = self._copy((batch, other, one, head_dim))
        result.heads_first = not self.heads_first
        return result

    def split(self, widths: Any, dim: int = 0) -> list["Deferred"]:
        parts, start = [], 0
        for width in widths:
            parts.append(self._cut(start, start + width, dim))
            start += width
        return parts

    def __getitem__(self, index: Any) -> "Deferred":
        leading, columns = index
        if leading is not Ellipsis or columns.step is not None:
            raise TypeError("the value is indexed")
        return self._cut(columns.start or 0, self._sizes[-1] if columns.stop is None else columns.stop, -1)

    def __mul__(self, multiplier: Any) -> "Scaled":
        if type(multiplier) not in (int, float):
            raise TypeError("the value is multiplied by more than a number")
        return Scaled(self, float(multiplier))

    def taken_from(self, product: Tensor) -> "Deferred":
        """The same value, as columns of its GEMM's result."""
        assert self.columns is not None
        result = self._copy(self._sizes)
        result.source, result.columns = product[..., self.columns[0] : self.columns[1]], None
        result.product, result.x_scale = product, None
        return result

    def _cut(self, start: int, stop: int, dim: int) -> "Deferred":
        width = self._sizes[-1]
        is_whole = self.columns == (0, width) and self.norm is None and self.positions is None
        if not is_whole or dim != -1 or not 0 <= start < stop <= width:
            raise TypeError("only the columns of a whole product can be split")
        part = Deferred(self.source, (*self._sizes[:-1], stop - start), (start, stop))
        part.x_scale = self.x_scale
        return part if self.product is None else part.taken_from(self.product)

    def _copy(self, sizes: Any) -> "Deferred":
        result = Deferred(self.source, sizes, self.columns)
        result.norm, result.rope, result.table, result.positions = self.norm, self.rope, self.table, self.positions
        result.x_scale, result.product, result.gate = self.x_scale, self.product, self.gate
        result.heads_first = self.heads_first
        return result


@dataclass
class Scaled:
    """A deferred value times a number. No step can follow, and only attention takes it, as V."""

    value: Deferred
    multiplier: float


def unscaled(x: Any) -> tuple[Any, float]:
    return (x.value, x.multiplier) if isinstance(x, Scaled) else (x, 1.0)


def multiplied(x: Tensor, out_features: int, x_scale: Tensor | None = None) -> Deferred:
    result = Deferred(x, (*x.shape[:-1], out_features), (0, out_features))
    result.x_scale = x_scale
    return result


def computed(product: Tensor, out_features: int) -> Deferred:
    """A GEMM's result, whose parts are deferred values all the same. So a step of V's alone can wait too."""
    result = multiplied(product, out_features)
    result.product = product
    return result


def split_gated(layer: Any, qkv: Tensor | Deferred, positions: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """Q and K with their norms and RoPE, V, and the gate of Qwen3.5's layers. The gate is written with Q."""
    widths = [2 * layer.q_size, layer.kv_size, layer.kv_size]
    q, k, v = (qkv if isinstance(qkv, Deferred) else computed(qkv, sum(widths))).split(widths, -1)
    q = rotated(normed(q, layer.q_norm), positions, layer.rotary_emb)
    q.gate = q.source.new_empty((q.source.shape[0], layer.q_size), dtype=dtype)
    return q, rotated(normed(k, layer.k_norm), positions, layer.rotary_emb), v, q.gate


def normed(x: Tensor | Deferred, norm: Any) -> Deferred:
    result = deferred(x)
    if result.norm is not None or result.positions is not None:
        raise TypeError("a norm comes after another step")
    result.norm = norm
    return result


def rotated(x: Tensor | Deferred, positions: Tensor, rope: Any = None, table: Tensor | None = None) -> Deferred:
    result = deferred(x)
    if result.positions is not None or result.heads_first:
        raise TypeError("the value is rotated twice, or with its heads first")
    result.positions, result.rope, result.table = positions, rope, table
    return result


def deferred(x: Tensor | Deferred) -> Deferred:
    return x._copy(x._sizes) if isinstance(x, Deferred) else Deferred(x, x.shape)


def _is_inferred(size: Any) -> bool:
    return isinstance(size, int) and size == -1
