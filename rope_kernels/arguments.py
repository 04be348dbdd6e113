"""What a kernel receives for one tensor: an address and a few 64-bit words. Strides are in bytes.

The host fills these records with integers, and the kernel reads them back as device values. A tensor that is not
given is all zeros. Passing raw addresses lets one compiled kernel take every rank, stride and index type.
"""

from typing import Any, NamedTuple

from rope_kernels.spec import Index

# A kernel's tensors in order, each as its name and its record's class.
Parameters = tuple[tuple[str, Any], ...]


class RowsArg(NamedTuple):
    address: Index
    row_stride: Index
    rows: Index


class HeadsArg(NamedTuple):
    address: Index
    token_stride: Index
    head_stride: Index


class BatchesArg(NamedTuple):
    """Heads whose tokens come in sequences of `length`."""

    address: Index
    batch_stride: Index
    token_stride: Index
    head_stride: Index
    length: Index


class IndicesArg(NamedTuple):
    address: Index
    token_stride: Index
    axis_stride: Index
    itemsize: Index


class CountedIndicesArg(NamedTuple):
    """Indices of the first `length` tokens alone."""

    address: Index
    token_stride: Index
    length: Index
    itemsize: Index


class PagesArg(NamedTuple):
    """`page_size_reciprocal` is 1 / `page_size` in units of 2⁻³², rounded down and below 1."""

    address: Index
    page_stride: Index
    row_stride: Index
    head_stride: Index
    page_size: Index
    page_size_reciprocal: Index
    slots: Index


class RowPagesArg(NamedTuple):
    address: Index
    page_stride: Index
    row_stride: Index
    page_size: Index
    page_size_reciprocal: Index
    slots: Index


class DenseArg(NamedTuple):
    address: Index


class ScalesArg(NamedTuple):
    """One value for each `group` neighbouring heads."""

    address: Index
    stride: Index
    group: Index


class GroupScalesArg(NamedTuple):
    """`stride` is between rows, or between columns in a column-major layout."""

    address: Index
    stride: Index


class WeightScalesArg(NamedTuple):
    """The scales of an FP8 weight. A stride is 0 along an axis that shares one."""

    address: Index
    row_stride: Index
    column_stride: Index


class ExpertsArg(NamedTuple):
    """Rows, or their scales, for each expert."""

    address: Index
    stride: Index
    expert_stride: Index


class ExpertScaleArg(NamedTuple):
    address: Index
    expert_stride: Index


class CountsArg(NamedTuple):
    """How many of its `rows` each expert uses."""

    address: Index
    stride: Index
    itemsize: Index
    experts: Index
    rows: Index
