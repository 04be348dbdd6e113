"""Loads the GEMM's operands from global memory straight into MMA fragments."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Int16, Int32, Uint64, cute

from rope_kernels.arguments import RowsArg
from rope_kernels.dsl.codes import widen_e4m3_pair
from rope_kernels.dsl.fragments import Fragment, fragment, zeros
from rope_kernels.dsl.memory import offset
from rope_kernels.dsl.select import Condition, all_of
from rope_kernels.spec import DType, Index

# A thread's columns in one K step.
VECTOR = 8


class OperandLoader:
    """Reads `x` or the weight. The mainloop counts in columns, and only this knows how they are stored."""

    def __init__(self, rows: RowsArg, dtype: DType, access: int, copy: Callable[..., None]) -> None:
        self.rows, self.dtype, self.access, self.copy = rows, dtype, access, copy
        self.itemsize = dtype.itemsize

    def row(self, index: Index, exists: Condition = True) -> "Row":
        return Row(self, offset(self.rows.address, (index, self.rows.row_stride)), exists)

    def load(self, row: "Row") -> Fragment:
        """The next `VECTOR` columns, or zeros where the row does not exist. FP8 codes come in pairs."""
        vector = zeros(DType.FP16, VECTOR // 2) if self.dtype is DType.FP8 else zeros(self.dtype, VECTOR)
        self.copy(row.address, vector, self.access, row.exists)
        return vector

    def widened(self, vector: Fragment, dtype: DType) -> Fragment:
        """What `load` returned, as an MMA of a 16-bit `dtype` takes it."""
        if self.dtype is not DType.FP8:
            return vector
        values = fragment(dtype, VECTOR)
        pairs, words = cute.recast_tensor(vector, Int16), cute.recast_tensor(values, Int32)
        for place in range(VECTOR // 2):
            words[place] = widen_e4m3_pair(pairs[place], dtype)
        return values


class Row(NamedTuple):
    """A place in one row of an operand."""

    loader: OperandLoader
    address: Index
    exists: Condition

    def at(self, column: Index, inside: Condition = True) -> "Row":
        return Row(self.loader, offset(self.address, (column, self.loader.itemsize)), all_of(self.exists, inside))


class Cursors:
    """Rows that a loop advances in place. The compiler would keep a start and an offset, in twice the registers."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, self.addresses = rows, cute.make_rmem_tensor(len(rows), Uint64)
        for place, row in enumerate(rows):
            self.addresses[place] = row.address

    def advance(self, columns: int) -> list[Row]:
        """Move each row on by `columns`, and return where they were."""
        rows = [row._replace(address=self.addresses[place]) for place, row in enumerate(self.rows)]
        for place, row in enumerate(rows):
            add = f"add.u64 {{$w0}}, {{$r0}}, {columns * row.loader.itemsize};"
            self.addresses[place] = cute.arch.inline_ptx(add, write_only_types=[Uint64], read_only_args=[row.address])
        return rows
