"""The indexer's prologue. A warp works on a token's K, on heads of its Q, or on its row of the top-k."""

from functools import partial
from operator import add
from typing import Any

from cutlass import Float32, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.amax import thread_amax, warp_amax
from rope_kernels.dsl.angles import AngleReader
from rope_kernels.dsl.cluster import warp_all_reduce
from rope_kernels.dsl.codes import as_bits
from rope_kernels.dsl.fill import fill
from rope_kernels.dsl.fragments import floats, fragment, round_into
from rope_kernels.dsl.heads import Cell, HeadInputs, head_address, rotate_cell
from rope_kernels.dsl.indices import locate_slot, read_slot
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset, store, store_one
from rope_kernels.dsl.pdl import Pdl
from rope_kernels.dsl.quantizers import Encoder
from rope_kernels.dsl.select import Condition, all_of, when
from rope_kernels.ops.indexer.spec import HEAD_DIM, QUANTIZER, IndexerSpec, IndexerTiles
from rope_kernels.spec import FP32_MANTISSA_BITS, DType, Index
from rope_kernels.tiling import WARP


class IndexerKernel(Kernel):
    name = "indexer"

    def work(self, arguments: Any, thread: Thread) -> None:
        IndexerWork(self.spec, self.tiles, self.pdl, arguments, thread).run()


class IndexerWork:
    """One thread's share, which the latent kernel also runs. `thread.tile` counts from the indexer's first."""

    def __init__(self, spec: IndexerSpec, tiles: IndexerTiles, pdl: Pdl, arguments: Any, thread: Thread) -> None:
        self.spec, self.tiles, self.pdl, self.arguments, self.thread = spec, tiles, pdl, arguments, thread

    def run(self) -> None:
        tiles, tile = self.tiles, self.thread.tile
        bounds = 0, tiles.first_q, tiles.first_topk, tiles.threads_per_token
        for part, first, end in zip((self._cache_k, self._write_q, self._clear), bounds, bounds[1:], strict=False):
            # Unsigned, so huge before the part's first thread.
            when(end > first and tile - first < end - first, partial(part, tile - first))

    def _write_q(self, tile: Index) -> None:
        spec, tiles, arguments, thread = self.spec, self.tiles.q, self.arguments, self.thread

        # Find the work: one cell, in each of a few heads. The lanes that fill the last warp only shuffle.
        _, heads, (index,) = tiles.locate(tile)
        is_live = tiles.threads_per_token % WARP == 0 or tile < tiles.threads_per_token
        heads = [(head, all_of(exists, is_live)) for head, exists in heads]
        cells = [Cell(tiles, index, spec.dtype, exists) for _, exists in heads]

        # Set up while the previous kernel still runs.
        inputs = HeadInputs(arguments.index_q, thread, heads, [[cell] for cell in cells])
        targets = [head_address(arguments.index_q_out, thread.token, head) for head, _ in heads]
        weights = head_address(arguments.index_weights, thread.token, 0)
        weights_out = head_address(arguments.index_weights_out, thread.token, 0)
        reader = AngleReader(spec.angles, tiles, arguments, thread, [index])
        self.pdl.wait(*inputs.addresses, *targets, weights, weights_out, *reader.addresses)

        # Load.
        inputs.start_loads()
        head_weights = [fragment(spec.dtype, 1) for _ in heads]
        for weight, (head, exists) in zip(head_weights, heads, strict=True):
            load(offset(weights, (head, spec.dtype.itemsize)), weight, spec.dtype.itemsize, exists)
        has_position, (angles,) = reader.read(self.pdl)

        # Rotate, unless this is padding. Store the codes, and the head's scale as a factor of its weight.
        def rotate_all() -> None:
            for cell in cells:
                rotate_cell(spec.rotation, cell, floats(cell.values), angles)

        when(all_of(has_position, tiles.rotates(index)), rotate_all)
        for cell, target, weight, (head, exists) in zip(cells, targets, head_weights, heads, strict=True):
            scale = self._store_codes(cell, target, exists)
            scaled = floats(weight)[0] * scale * Float32(spec.weight_scale)
            store_one(offset(weights_out, (head, 4)), scaled, all_of(exists, index == 0))

    def _cache_k(self, tile: Index) -> None:
        spec, tiles, arguments, thread = self.spec, self.tiles.k, self.arguments, self.thread
        cache, slots = arguments.index_cache, arguments.index_slots

        # Set up while the previous kernel still runs.
        k, weight, bias = (Cell(tiles, tile, dtype) for dtype in (spec.dtype, DType.FP32, DType.FP32))
        source = head_address(arguments.index_k, thread.token, 0)
        inputs = [(k, source), (weight, arguments.index_k_weight.address), (bias, arguments.index_k_bias.address)]
        k.prefetch(source, thread.prefetches)
        reader = AngleReader(spec.angles, tiles, arguments, thread, [tile])
        self.pdl.wait(*[address for _, address in inputs], *reader.addresses, *slots, *cache)

        # Load, with every request on its way before the first is used.
        for cell, address in inputs:
            cell.load(address)
        slot = read_slot(slots, thread.token)
        has_position, (angles,) = reader.read(self.pdl)

        # Normalize and rotate, with one rounding.
        values = _layer_norm(floats(k.values), floats(weight.values), floats(bias.values), spec.eps)
        round_into(k.values, values)
        when(all_of(has_position, tiles.rotates(tile)), partial(rotate_cell, spec.rotation, k, values, angles))

        # A page has all its rows' codes, and then all their scales.
        writes, page, row = locate_slot(slot, cache, None)
        page_start = offset(cache.address, (page, cache.page_stride))
        scale = as_bits(self._store_codes(k, offset(page_start, (row, HEAD_DIM)), writes))
        word = Uint32((scale >> FP32_MANTISSA_BITS) * 0x01010101) if spec.cache_scales == "ue8m0" else scale
        place = offset(page_start, (cache.page_size, HEAD_DIM), (row, 4))
        store_one(place, word, all_of(writes, tile == 0), spec.access)

    def _clear(self, tile: Index) -> None:
        row = head_address(self.arguments.index_topk_out, self.thread.token, 0)
        self.pdl.wait(row)
        self.pdl.trigger()
        fill(row, self.tiles.topk.vectors(tile), self.tiles.topk.vector, 0xFF, max(self.spec.access, 4))

    def _store_codes(self, cell: Cell, head: Index, writes: Condition) -> Float32:
        """Store a cell's codes, and return its head's scale."""
        encoder, y, vector = Encoder(QUANTIZER, None, has_fp4=False), floats(cell.values), cell.tiles.vector
        scale = encoder.group_scale(warp_amax(thread_amax(y), cell.tiles.lanes))
        for part, (_, channel, _) in enumerate(cell.chunks):
            codes = encoder.codes(y[part * vector : (part + 1) * vector], scale)
            store(offset(head, (channel, 1)), codes, self.spec.code_access(QUANTIZER), writes)
        return scale.value


def _layer_norm(x: list[Float32], weight: list[Float32], bias: list[Float32], eps: float) -> list[Float32]:
    """This lane's values of a head that fills a warp. The variance is about the mean, so nothing cancels."""
    mean = warp_all_reduce(sum(x[1:], x[0]), WARP, add) * Float32(1 / HEAD_DIM)
    centered, squares = [value - mean for value in x], Float32(0.0)
    for value in centered:
        squares = fma(value, value, squares)
    scale = cute.math.rsqrt(fma(warp_all_reduce(squares, WARP, add), Float32(1 / HEAD_DIM), Float32(eps)), approx=True)
    return [fma(value * scale, gain, shift) for value, gain, shift in zip(centered, weight, bias, strict=True)]
