"""What a launch passes to a kernel: for each tensor an address and a few 64-bit words. Strides are in bytes.

The host fills these records with integers, and the kernel reads them back as device values. A tensor that is not
given is all zeros. Passing raw addresses lets one compiled kernel take every rank, stride and index type.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple, get_type_hints

from rope_kernels.spec import Index


class Grid(NamedTuple):
    """The first words of every launch. The first `prefetching` blocks ask for their input before the PDL wait."""

    threads: Index
    blocks: Index
    prefetching: Index
    tokens: Index


class Rows(NamedTuple):
    address: Index
    row_stride: Index
    rows: Index


class Heads(NamedTuple):
    address: Index
    token_stride: Index
    head_stride: Index


class Indices(NamedTuple):
    address: Index
    token_stride: Index
    axis_stride: Index
    itemsize: Index


class Pages(NamedTuple):
    address: Index
    page_stride: Index
    row_stride: Index
    head_stride: Index
    page_size: Index
    slots: Index


class Dense(NamedTuple):
    address: Index


class RopeArguments(NamedTuple):
    q: Heads
    q_out: Heads
    k: Heads
    k_out: Heads
    positions: Indices
    table: Rows
    sin: Rows


class FusedArguments(NamedTuple):
    q: Heads
    q_out: Heads
    k: Heads
    k_out: Heads
    positions: Indices
    table: Rows
    v: Heads
    q_weight: Dense
    k_weight: Dense
    k_cache: Pages
    v_cache: Pages
    slots: Indices
    k_scale: Dense
    v_scale: Dense


class ActivationArguments(NamedTuple):
    x: Rows
    out: Rows


def output_places(arguments: Any, **outputs: str | None) -> dict[int, int | None]:
    """For each named output, its place among the arguments and that of the input that it may replace."""
    place = arguments._fields.index
    return {place(output): None if source is None else place(source) for output, source in outputs.items()}


def word_counts(arguments: type) -> list[int]:
    """How many words follow each tensor's address."""
    return [len(record._fields) - 1 for record in get_type_hints(arguments).values()]


def assemble(arguments: type, addresses: Iterable[Index], words: Iterable[Index]) -> Any:
    """Rebuild the named records from the two flat lists that cross the FFI."""
    remaining = iter(words)
    records = zip(get_type_hints(arguments).values(), addresses, word_counts(arguments), strict=True)
    return arguments(*(record(address, *islice(remaining, count)) for record, address, count in records))
