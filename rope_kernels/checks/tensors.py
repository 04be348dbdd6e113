"""How an op declares a tensor. The checks, the kernel's arguments and the torch backend's all follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from rope_kernels import arguments
from rope_kernels.checks.errors import AlignmentError, DTypeError, LayoutError, ShapeError
from rope_kernels.checks.options import integer
from rope_kernels.checks.symbols import any_of, concrete
from rope_kernels.checks.views import Axes, Shape, View, require_shape, show
from rope_kernels.dtypes import INDEX_DTYPES
from rope_kernels.spec import Index

MAX_ROWS = 2**32 - 1
# A masked kernel counts the experts, and the threads of each, in 32 bits.
MAX_EXPERTS, MAX_EXPERT_VALUES = 2**30, 2**31

# The size of each named axis, which the first tensor that has it sets for the others.
Sizes = dict[str, Any]


@dataclass(frozen=True)
class TensorSpec(ABC):
    """The dtype, shape and alignment that an op requires of one tensor.

    Attributes:
        vector: Elements that the kernel accesses at a time, which its address and strides must allow.
        narrowing: How many times narrower its accesses are than `alignment`, as those of codes are.
        role: Its name in the kernel and the torch backend, if not its own.
        written: It is an output.
        replaces: The inputs that this output may be.
        optional: It may be None.
        refused: When it must be None, to follow "must be None when".
        ignored: It may be anything, since it is never read.
        option: The one that sets its dtype, for an error to name.
        hint: What an error in its shape adds.
    """

    record: ClassVar[Any]

    dtype: torch.dtype | tuple[torch.dtype, ...]
    _: KW_ONLY
    vector: int = 1
    narrowing: int = 1
    role: str = ""
    written: bool = False
    replaces: tuple[str, ...] = ()
    optional: bool = False
    refused: str = ""
    ignored: bool = False
    option: str = ""
    hint: str = ""

    def output(self, *replaces: str, **changes: Any) -> Self:
        """An output like this tensor, which may be exactly one of the named inputs."""
        return replace(self, written=True, replaces=replaces, **changes)

    def only_if(self, wanted: object, otherwise: str) -> Self:
        return self if wanted else replace(self, refused=otherwise)

    @abstractmethod
    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        """Check the view's shape, and return the fields of its kernel argument that follow the address."""

    def kernel_argument(self, view: View, sizes: Sizes, device: torch.device, alignment: int) -> Any:
        """Check all of the view but its address, and return its kernel argument."""
        dtypes = self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)
        if view.dtype not in dtypes:
            advice = f". The option {self.option} sets it." if self.option else ""
            raise DTypeError(f"{view.name} must have dtype {' or '.join(map(str, dtypes))}, got {view.dtype}{advice}")
        if view.device != device:
            raise ShapeError(f"{view.name} must be on {device}, the op's device, got {view.device}")
        if view.lazy == "conj":
            raise LayoutError(f"{view.name} must not be a lazy conjugate: call resolve_conj(), or use inverse=True")
        try:
            fields = self.describe(view, sizes)
        except ShapeError as error:
            if self.hint:
                raise ShapeError(f"{error}. {self.hint}") from None
            raise
        needed = self.alignment(view, alignment)
        if all(view.shape):
            for size, stride in self.aligned_axes(view):
                if not any_of([stride % needed == 0, size == 1]):
                    what = f"each stride of {view.name} ({view.layout})"
                    raise AlignmentError.of(what, needed, concrete(stride), self.narrowing)
        return self.record(view.address, *fields)

    def aligned_axes(self, view: View) -> Axes:
        return view.axes[:-1]

    def alignment(self, view: View, most: int) -> int:
        return max(view.dtype.itemsize, min(most, self.vector * view.dtype.itemsize))


@dataclass(frozen=True)
class Heads(TensorSpec):
    """`[tokens, heads, head_dim]` or `[tokens, heads * head_dim]`, with any token and head strides."""

    record = arguments.HeadsArg
    heads: int
    head_dim: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, ("tokens", self.heads, self.head_dim), ("tokens", self.heads * self.head_dim))
        if len(view.shape) == 3:
            return view.strides[:2]
        return view.strides[0], self.head_dim * view.dtype.itemsize if self.heads > 1 else 0


@dataclass(frozen=True)
class Batches(TensorSpec):
    """`[batch, length, heads, head_dim]` with any strides. With `shared`, a batch of 1 stands for every sequence."""

    record = arguments.BatchesArg
    heads: int
    head_dim: int
    shared: bool = False

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        is_shared = self.shared and view.shape[:1] == (1,)
        _require_channels(view, sizes, (1 if is_shared else "batch", "length", self.heads, self.head_dim))
        sizes["tokens"] = sizes["batch"] * sizes["length"]
        return 0 if is_shared else view.strides[0], *view.strides[1:3], sizes["length"]


@dataclass(frozen=True)
class Rows(TensorSpec):
    """`[..., width]`, with one stride between all its rows. Each row is a token."""

    record = arguments.RowsArg
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        leading = sizes.setdefault("leading", view.shape[:-1])
        _require_channels(view, sizes, (*leading, self.width))
        return view.flatten(0, len(leading) - 1).strides[0], sizes.setdefault("tokens", prod(leading))


@dataclass(frozen=True)
class Table(TensorSpec):
    """`[rows, width]`, where `rows` names the axis."""

    record = arguments.RowsArg
    rows: str
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, (self.rows, self.width))
        if self.rows != "tokens" and view.shape[0] > MAX_ROWS:
            raise LayoutError(f"{view.name} must have at most {MAX_ROWS} rows, got {view.shape[0]}")
        return view.strides[0], view.shape[0]


@dataclass(frozen=True)
class Matrix(TensorSpec):
    """`[rows, width]`, with any row stride."""

    record = arguments.RowsArg
    rows: int
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, (self.rows, self.width))
        return view.strides[0], self.rows


@dataclass(frozen=True)
class ExpertRows(TensorSpec):
    """`[experts, rows, width]`, with any strides on the first two axes. Each row is a token, live or not."""

    record = arguments.ExpertsArg
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, ("experts", "rows", self.width))
        if sizes["rows"] * self.width > MAX_EXPERT_VALUES:
            raise LayoutError(f"{view.name} must have at most {MAX_EXPERT_VALUES} values an expert, got {view.layout}")
        sizes["tokens"] = sizes["experts"] * sizes["rows"]
        return view.strides[1], view.strides[0]


@dataclass(frozen=True)
class Counts(TensorSpec):
    """An integer for each expert."""

    record = arguments.CountsArg
    dtype: tuple[torch.dtype, ...] = INDEX_DTYPES

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_sizes(view, sizes, ("experts",))
        if sizes["experts"] > MAX_EXPERTS:
            raise LayoutError(f"{view.name} must have at most {MAX_EXPERTS} experts, got {sizes['experts']}")
        return view.strides[0], view.dtype.itemsize, sizes["experts"], sizes["rows"]


@dataclass(frozen=True)
class Indices(TensorSpec):
    """Integers for each token, with any strides, in one of `shapes`. One of `[tokens]` serves for every axis."""

    record = arguments.IndicesArg
    dtype: tuple[torch.dtype, ...] = INDEX_DTYPES
    shapes: tuple[Shape, ...] = (("tokens",),)

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        token_axis, strides = _require_sizes(view, sizes, *self.shapes).index("tokens"), (*view.strides, 0)
        return strides[token_axis], strides[1 - token_axis], view.dtype.itemsize


@dataclass(frozen=True)
class CountedIndices(TensorSpec):
    """An integer for each of the first tokens."""

    record = arguments.CountedIndicesArg
    dtype: tuple[torch.dtype, ...] = INDEX_DTYPES

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        if len(view.shape) != 1 or view.shape[0] > sizes["tokens"]:
            raise ShapeError(f"{view.name} must have shape [at most {sizes['tokens']}], got {show(view.shape)}")
        return view.strides[0], view.shape[0], view.dtype.itemsize


@dataclass(frozen=True)
class Pages(TensorSpec):
    """`[pages, page_size, heads, head_dim]`, with any strides on the first three axes."""

    record = arguments.PagesArg
    heads: int
    head_dim: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, ("pages", "page_size", self.heads, self.head_dim))
        return *view.strides[:3], *_paging(view)


@dataclass(frozen=True)
class RowPages(TensorSpec):
    """`[pages, page_size, width]`, with any strides on the first two axes."""

    record = arguments.RowPagesArg
    width: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, ("pages", "page_size", self.width))
        return *view.strides[:2], *_paging(view)


@dataclass(frozen=True)
class Weight(TensorSpec):
    record = arguments.DenseArg
    length: int

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        _require_channels(view, sizes, (self.length,))
        return ()


@dataclass(frozen=True)
class Scale(TensorSpec):
    """One value, in any shape."""

    record = arguments.DenseArg
    dtype: torch.dtype = torch.float32

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        if prod(view.shape) != 1:
            raise ShapeError(f"{view.name} must have one element, got shape {show(view.shape)}")
        return ()


@dataclass(frozen=True)
class Scales(TensorSpec):
    """One scale, or one for each equal run of neighbouring heads. `counts` has the lengths that are allowed."""

    record = arguments.ScalesArg
    dtype: torch.dtype = torch.float32
    counts: tuple[int, ...] = ()

    def describe(self, view: View, sizes: Sizes) -> Sequence[Index]:
        if prod(view.shape) == 1:
            return 0, max(self.counts)
        (count,) = require_shape(view, *((count,) for count in dict.fromkeys((1, *self.counts))))
        return view.strides[0], max(self.counts) // int(count)


def slots_spec(short: bool) -> TensorSpec:
    return CountedIndices() if short else Indices(hint="For fewer slots, set short_slots=True.")


def checked_padding_slot(slot: object) -> int | None:
    return None if slot is None else integer("padding_slot", slot, minimum=0, maximum=MAX_ROWS - 1)


def _paging(cache: View) -> Sequence[Index]:
    pages, page_size = cache.shape[:2]
    if (slots := pages * page_size) > MAX_ROWS:
        raise LayoutError(f"{cache.name} must have at most {MAX_ROWS} slots, got {slots}")
    return page_size, MAX_ROWS // (page_size or 1), slots


def _require_sizes(view: View, sizes: Sizes, *shapes: Shape) -> Shape:
    """Return the one of `shapes` that the view has, and bind its named axes in `sizes`. They differ in rank."""
    require_shape(view, *([sizes.get(axis, axis) if type(axis) is str else axis for axis in each] for each in shapes))
    (shape,) = (each for each in shapes if len(each) == len(view.shape))
    for axis, size in zip(shape, view.shape, strict=True):
        if isinstance(axis, str):
            sizes.setdefault(axis, size)
    return shape


def _require_channels(view: View, sizes: Sizes, *shapes: Shape) -> None:
    """`_require_sizes`, and stride 1 on the last axis, which the kernel reads in vectors."""
    _require_sizes(view, sizes, *shapes)
    if all(view.shape) and not any_of([view.strides[-1] == view.dtype.itemsize, view.shape[-1] == 1]):
        raise LayoutError(f"{view.name} must have stride 1 on its last axis, got {view.layout}")
