"""A whole op in one file, outside the package: out = a + b. docs/contributing.md walks through it."""

from dataclasses import dataclass
from math import gcd
from types import SimpleNamespace

import torch
from cutlass import cute

import rope_kernels as rk
from rope_kernels.checks.options import integer
from rope_kernels.checks.tensors import Rows
from rope_kernels.dsl.fragments import floats, fragment, round_into
from rope_kernels.dsl.kernel import Kernel
from rope_kernels.dsl.memory import load, offset, store
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.spec import Spec, Tiling


class AddForward(rk.Forward):
    def __init__(self, *, width, dtype=torch.bfloat16, alignment=16, pdl=True):
        super().__init__(dtype=dtype, alignment=alignment, pdl=pdl)
        self._width = integer("width", width)

    def execute(self, a, b, *, out, stream=None):
        self._execute({"a": a, "b": b, "out": out}, stream)

    def _tensors(self, mode):
        row = Rows(self._dtype, self._width, vector=self._spec(self._alignment, mode).vector)
        return {"a": row, "b": row, "out": row.output("a")}

    def _spec(self, access, mode):
        return AddSpec(STORAGE_TYPES[self._dtype], access, self._width)

    def _reference(self, tensors):
        torch.add(tensors.a, tensors.b, out=tensors.out)


@dataclass(frozen=True)
class AddSpec(Spec):
    width: int

    kernel = f"{__name__}:AddKernel"

    @property
    def vector(self):
        return gcd(self.access // self.dtype.itemsize, self.width)

    def tilings(self):
        return (Tiling(self.vector),)

    def tiles(self, tiling):
        size = tiling.vector * self.dtype.itemsize
        return SimpleNamespace(threads_per_token=self.width // tiling.vector, bytes_read=2 * size, bytes_written=size)


class AddKernel(Kernel):
    name = "add"

    @cute.jit
    def work(self, arguments, thread):
        spec, vector = self.spec, self.tiling.vector
        a, b, out = [
            offset(rows.address, (thread.token, rows.row_stride), (thread.tile, vector * spec.dtype.itemsize))
            for rows in (arguments.a, arguments.b, arguments.out)
        ]
        self.pdl.wait(a, b, out)
        left, right = fragment(spec.dtype, vector), fragment(spec.dtype, vector)
        load(a, left, spec.access)
        load(b, right, spec.access)
        round_into(left, [x + y for x, y in zip(floats(left), floats(right), strict=True)])
        store(out, left, spec.access)
