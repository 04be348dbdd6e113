"""Writes a token's row to the latent cache, in any of its formats."""

from typing import Any

from cutlass import Float32, Uint8

from rope_kernels.dsl.amax import thread_amax, warp_amax
from rope_kernels.dsl.codes import fp8_into
from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.heads import Cell, to_storage_type
from rope_kernels.dsl.indices import locate_slot, read_slot
from rope_kernels.dsl.memory import offset, store, store_one
from rope_kernels.dsl.quantizers import Encoder, read_scale
from rope_kernels.dsl.select import Condition, all_of, where
from rope_kernels.ops.latent.spec import PACKED_VECTOR, LatentSpec, PackedRow
from rope_kernels.spec import DType, Index


def stored_as(dtype: DType, cell: Cell, scale: Float32, is_reciprocal: bool) -> Cell:
    """`to_storage_type`, with a scale that may be one to multiply by."""
    if not is_reciprocal:
        return to_storage_type(cell, dtype, scale)
    codes = Cell(cell.tiles, cell.index, dtype)
    fp8_into(codes.values, [value * scale for value in floats(cell.values)])
    return codes


class RowWriter:
    """Writes one cache row. Construct it before the PDL wait, `load` with the thread's other loads, then `store`.

    Attributes:
        addresses: The ones that can be computed before the wait.
    """

    def __init__(self, spec: LatentSpec, arguments: Any, token: Index, has_fp4: bool) -> None:
        self.spec, self.arguments, self.token, self.has_fp4 = spec, arguments, token, has_fp4
        self.addresses = [*arguments.slots, *arguments.cache, *(arguments.cache_scale or ())]

    def load(self) -> None:
        self.slot, self.scale = read_slot(self.arguments.slots, self.token), read_scale(self.arguments.cache_scale)

    def store(self, latent: list[Cell], k_pe: list[Cell], is_wanted: Condition) -> None:
        spec, cache, row_format = self.spec, self.arguments.cache, self.spec.cache
        has_slot, page, row = locate_slot(self.slot, cache, spec.padding_slot)
        writes, page_start = all_of(has_slot, is_wanted), offset(cache.address, (page, cache.page_stride))
        if not isinstance(row_format, PackedRow):
            start = offset(page_start, (row, cache.row_stride))
            for cells, channel in ((latent, 0), (k_pe, spec.latent_dim)):
                for cell in cells:
                    stored = stored_as(row_format, cell, self.scale, spec.reciprocal_cache_scale)
                    stored.store(start + channel * row_format.itemsize, writes)
            return
        start = offset(page_start, (row, row_format.pitch if row_format.scales_last else cache.row_stride))
        after_rows = offset(page_start, (cache.page_size, row_format.pitch), (row, row_format.scale_bytes))
        quantized = spec.latent_dim + spec.rotation.rotary_dim - row_format.plain_dim
        scales = after_rows if row_format.scales_last else start + row_format.quantizer.code_bytes(quantized)
        for cell in latent:
            self._store_codes(row_format, cell, 0, start, scales, writes)
        for cell in k_pe:
            if row_format.plain_dim:
                cell.store(start + row_format.k_pe_offset, writes)
            else:
                self._store_codes(row_format, cell, spec.latent_dim, start, scales, writes)

    def _store_codes(
        self, row_format: PackedRow, cell: Cell, first: int, codes: Index, scales: Index, writes: Condition
    ) -> None:
        """Store a cell's codes and its group's scale. The cell's tensor begins at channel `first` of the row."""
        ((_, channel, exists),), quantizer, y = cell.chunks, row_format.quantizer, floats(cell.values)
        group, channel = quantizer.group, channel + first if first else channel
        assert group is not None
        encoder, access = Encoder(quantizer, None, self.has_fp4), min(self.spec.access, PACKED_VECTOR)
        encoder.scale = Float32(1.0)  # FP4 rows have no scale over all their groups
        scale = encoder.group_scale(warp_amax(thread_amax(y), group // len(y)))
        place = offset(codes, (quantizer.code_bytes(channel), 1))
        store(place, encoder.codes(y, scale), access, all_of(writes, exists))
        if row_format.scales_last:  # the lanes past the latent's end store the scales' padding
            stored, exists = where(exists, scale.stored, Uint8(0)), True
        else:
            stored = scale.stored
        place = offset(scales, (channel // group, 1 if quantizer.has_byte_scales else 4))
        store_one(place, stored, all_of(writes, exists, channel % group == 0), access)
