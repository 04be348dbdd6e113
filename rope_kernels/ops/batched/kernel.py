"""The RoPE kernel, on one sequence of a batch, with a cosine and a sine for each channel."""

from typing import Any

from rope_kernels.arguments import BatchesArg, HeadsArg
from rope_kernels.dsl.angles import CellAngles
from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.heads import Cell
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import offset
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.rotation import CosSin, pair_places
from rope_kernels.dsl.select import Condition
from rope_kernels.ops.rope.kernel import RopeKernel
from rope_kernels.spec import DType, Index
from rope_kernels.tiling import HeadTiles


class BatchedKernel(RopeKernel):
    name = "batched_rope"

    def work(self, arguments: Any, thread: Thread) -> None:
        batch = thread.token // arguments.q.length

        def sequence(tensor: BatchesArg) -> HeadsArg:
            start = offset(tensor.address, (batch, tensor.batch_stride))
            return HeadsArg(start, tensor.token_stride, tensor.head_stride)

        sequences = type(arguments)(*(tensor and sequence(tensor) for tensor in arguments))
        super().work(sequences, thread._replace(token=thread.token - batch * arguments.q.length))

    def angle_reader(self, arguments: Any, thread: Thread, cell: Index) -> Any:
        return ChannelAngles(self.spec.angles.dtype, self.tiles, arguments, thread, cell)


class ChannelAngles:
    """An `AngleReader` for cosines and sines that have a column for each channel of a head."""

    def __init__(self, dtype: DType, tiles: HeadTiles, arguments: Any, thread: Thread, cell: Index) -> None:
        self.tiles = tiles
        self.cells = [Cell(tiles, cell, dtype, tiles.rotates(cell)) for _ in range(2)]
        tables = arguments.table, arguments.sin
        self.addresses = [offset(table.address, (thread.token, table.token_stride)) for table in tables]
        for part, address in zip(self.cells, self.addresses, strict=True):
            part.prefetch(address, thread.prefetches)

    def read(self, pdl: Pdl) -> tuple[Condition, list[CellAngles]]:
        for part, address in zip(self.cells, self.addresses, strict=True):
            part.load(address)
        pdl.trigger()
        cos, sin = (floats(part.values) for part in self.cells)
        places = pair_places(self.tiles.rotation, len(cos) // 2)
        return True, [[CosSin(cos[first], sin[first], cos[second], sin[second]) for first, second in places]]
