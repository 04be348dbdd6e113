"""Copies of a matrix's boxes to shared memory, by the tensor memory accelerator. One thread issues each."""

from typing import Any

from cutlass import Int64, Uint8
from cutlass.experimental.cuda.tensor_map import create_tensor_map_tiled

from rope_kernels.dsl.shared import ptx
from rope_kernels.spec import BOX_BYTES, Index

_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
_OPERANDS = "[{$r0}], [{$r1}, { {$r2}, {$r3} }], [{$r4}]"


def placeholder_map(address: Index) -> Any:
    """A tensor map for the host function, which never runs. The launcher encodes the real ones."""
    return create_tensor_map_tiled(Int64(address), Uint8, (BOX_BYTES, 8), (BOX_BYTES // 16,), (BOX_BYTES, 8))


class Matrix:
    """A kernel's parameter of a `TensorMapSpec`. A box is named by its first row and byte, and is zeros outside."""

    def __init__(self, tensor_map: Any) -> None:
        self.map = tensor_map.get_ptr().toint()

    def prefetch_map(self) -> None:
        ptx("prefetch.tensormap [{$r0}];", self.map)

    def load(self, target: Index, row: Index, byte: Index, barrier: Index) -> None:
        ptx(f"{_LOAD} {_OPERANDS};", target, self.map, byte, row, barrier)

    def load_streaming(self, target: Index, row: Index, byte: Index, barrier: Index) -> None:
        """`load` for data that is read once, which L2 then evicts first."""
        policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        ptx(f"{{ {policy} {_LOAD}.L2::cache_hint {_OPERANDS}, policy; }}", target, self.map, byte, row, barrier)

    def prefetch(self, row: Index, byte: Index) -> None:
        """Start a box on its way to L2, which is safe before the PDL wait."""
        ptx("cp.async.bulk.prefetch.tensor.2d.L2.global.tile [{$r0}, { {$r1}, {$r2} }];", self.map, byte, row)
