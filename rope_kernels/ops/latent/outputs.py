"""Writes a token's row to the latent cache, in any of its formats."""

from typing import Any

from cutlass import Uint8

from rope_kernels.dsl.amax import thread_amax, warp_amax
from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.heads import Cell, to_storage_type
from rope_kernels.dsl.indices import locate_slot, read_slot
from rope_kernels.dsl.memory import offset, store, store_one
from rope_kernels.dsl.quantizers import Encoder, read_scale
from rope_kernels.dsl.select import Condition, all_of, where
from rope_kernels.ops.latent.spec import PACKED_VECTOR, LatentSpec, PackedRow
from rope_kernels.spec import Index


class RowWriter:
    """Writes one cache row. Construct it before the PDL wait, `load` with the thread's other loads, then `store`.

    Attributes:
        addresses: The ones that can be computed before the wait.
    """

    def __init__(self, spec: LatentSpec, arguments: Any, token: Index) -> None:
        self.spec, self.arguments, self.token = spec, arguments, token
        self.addresses = [*arguments.slots, *arguments.cache, *(arguments.cache_scale or ())]

    def load(self) -> None:
        self.slot, self.scale = read_slot(self.arguments.slots, self.token), read_scale(self.arguments.cache_scale)

    def store(self, latent: list[Cell], k_pe: list[Cell]) -> None:
        cache, row_format = self.arguments.cache, self.spec.cache
        writes, page, row = locate_slot(self.slot, cache, self.spec.padding_slot)
        page_start = offset(cache.address, (page, cache.page_stride))
        if not isinstance(row_format, PackedRow):
            start = offset(page_start, (row, cache.row_stride))
            for cells, channel in ((latent, 0), (k_pe, self.spec.latent_dim)):
                for cell in cells:
                    to_storage_type(cell, row_format, self.scale).store(start + channel * row_format.itemsize, writes)
            return
        start = offset(page_start, (row, row_format.pitch if row_format.scales_last else cache.row_stride))
        after_rows = offset(page_start, (cache.page_size, row_format.pitch), (row, row_format.scale_bytes))
        scales = after_rows if row_format.scales_last else start + row_format.latent_dim
        for cell in latent:
            self._store_codes(row_format, cell, start, scales, writes)
        for cell in k_pe:
            cell.store(start + row_format.k_pe_offset, writes)

    def _store_codes(self, row_format: PackedRow, cell: Cell, codes: Index, scales: Index, writes: Condition) -> None:
        """Store a cell's codes and its group's scale. The lanes past the latent's end store the scales' padding."""
        ((_, channel, exists),), group, y = cell.chunks, row_format.quantizer.group, floats(cell.values)
        assert group is not None
        encoder, access = Encoder(row_format.quantizer, None, has_fp4=False), min(self.spec.access, PACKED_VECTOR)
        scale = encoder.group_scale(warp_amax(thread_amax(y), group // len(y)))
        store(offset(codes, (channel, 1)), encoder.codes(y, scale), access, all_of(writes, exists))
        stored, size = (where(exists, scale.stored, Uint8(0)), 1) if row_format.scales_last else (scale.stored, 4)
        store_one(offset(scales, (channel // group, size)), stored, all_of(writes, channel % group == 0), access)
