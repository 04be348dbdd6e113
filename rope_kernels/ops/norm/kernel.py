"""The residual add, RMSNorm and quantizer in one pass, with the row in registers."""

from functools import reduce
from operator import add
from typing import Any

from cutlass import Float32, Uint32, cute
from cutlass.cute.math import fma

from rope_kernels.dsl.amax import max_bits, row_amax, thread_amax, warp_amax
from rope_kernels.dsl.cluster import warp_all_reduce
from rope_kernels.dsl.fragments import Fragment, floats, round_into, zeros
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset, prefetch, store
from rope_kernels.dsl.quantizers import Encoder
from rope_kernels.dsl.scales import ScaleRow
from rope_kernels.dsl.select import Condition, all_of, when, where
from rope_kernels.spec import Index
from rope_kernels.tiling import WARP

# The address of each of a thread's vectors in one tensor, and whether that vector exists.
Places = list[tuple[Index, Condition]]


class NormKernel(Kernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = "rms_norm" + (f"_{self.spec.quantizer.kind}" if self.spec.quantizer else "")

    def work(self, arguments: Any, thread: Thread) -> None:
        spec, quantizer, chunks = self.spec, self.spec.quantizer, self.tiles.chunks(thread.tile)

        def places(start: Index) -> Places:
            return [(offset(start, (column, spec.dtype.itemsize)), exists) for column, exists in chunks]

        def row(tensor: Any) -> Index:
            return offset(tensor.address, (thread.token, tensor.row_stride))

        # Find the work, and set up while the previous kernel still runs.
        x, weight, out = places(row(arguments.x)), places(arguments.weight.address), row(arguments.out)
        residual = places(row(arguments.residual)) if spec.has_residual else []
        sums = places(row(arguments.residual_out)) if spec.has_residual_out else residual
        for address, exists in residual or x:
            prefetch(address, all_of(exists, thread.prefetches))
        for address, exists in weight:  # once, since requests for one line queue up in L2
            prefetch(address, all_of(exists, thread.token == 0))
        self.pdl.wait(x[0][0], out)

        # Load, with every request on its way before the first is used.
        values, residuals, weights = self._load(x), self._load(residual), self._load(weight)
        encoder = quantizer and Encoder(quantizer, arguments.scale, self.has_fp4)
        self.pdl.trigger()

        # Add the residual, round, and store it.
        for vector, other, (address, exists) in zip(values, residuals, sums, strict=False):
            round_into(vector, list(map(add, floats(vector), floats(other))))
            store(address, vector, spec.access, exists)

        # Normalize, and round once.
        scale = self._inverse_rms(values, thread)
        for vector, factors in zip(values, weights, strict=True):
            shift = spec.norm.weight_offset
            gains = [factor + shift if shift else factor for factor in floats(factors)]
            round_into(vector, [value * scale * gain for value, gain in zip(floats(vector), gains, strict=True)])

        if encoder:
            self._quantize(encoder, arguments, thread, values, out)
        else:
            for vector, (address, exists) in zip(values, places(out), strict=True):
                store(address, vector, spec.access, exists)

    def _load(self, places: Places) -> list[Fragment]:
        """A vector that does not exist is zeros, which add nothing to the sum."""
        vectors = [zeros(self.spec.dtype, self.tiling.vector) for _ in places]
        for vector, (address, exists) in zip(vectors, places, strict=True):
            load(address, vector, self.spec.access, exists)
        return vectors

    def _inverse_rms(self, vectors: list[Fragment], thread: Thread) -> Float32:
        sums, threads = [Float32(0.0), Float32(0.0)], self.tiles.threads_per_token
        for place, value in enumerate(value for vector in vectors for value in floats(vector)):
            sums[place % 2] = fma(value, value, sums[place % 2])
        total = warp_all_reduce(sums[0] + sums[1], min(threads, WARP), add)
        if threads > WARP:
            total = _sum_of_warps(total, thread.tile, threads // WARP)
        return cute.math.rsqrt(fma(total, Float32(1 / self.spec.width), Float32(self.spec.norm.eps)), approx=True)

    def _quantize(self, encoder: Encoder, arguments: Any, thread: Thread, vectors: list[Fragment], out: Index) -> None:
        spec, quantizer, chunks = self.spec, encoder.quantizer, self.tiles.chunks(thread.tile)
        results = [floats(vector) for vector in vectors]
        amaxes = [thread_amax(y) for y in results]
        if quantizer.is_per_token:
            own = reduce(
                max_bits, [where(exists, amax, Uint32(0)) for amax, (_, exists) in zip(amaxes, chunks, strict=True)]
            )
            group_scales = [encoder.group_scale(row_amax(own, thread.tile, self.tiles.threads_per_token))] * len(chunks)
        else:
            lanes = (quantizer.group or self.tiling.vector) // self.tiling.vector
            group_scales = [encoder.group_scale(warp_amax(amax, lanes)) for amax in amaxes]

        scales = arguments.scales_out and ScaleRow(quantizer, arguments.scales_out, thread.token, spec.width)
        for y, scale, (column, exists) in zip(results, group_scales, chunks, strict=True):
            target = offset(out, (quantizer.code_bytes(column), 1))
            store(target, encoder.codes(y, scale), spec.code_access(quantizer), exists)
            if scales:
                scales.store(scales.address(column), column, scale.stored, exists)
        if quantizer.layout == "tiled":
            scales.zero_padding(thread.tokens, thread.tile, self.tiles.threads_per_token)


def _sum_of_warps(of_warp: Float32, thread: Uint32, warps: int) -> Float32:
    """Every thread adds them all, which is sooner than another round of shuffles."""
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, warps, 16), warps)
    when(thread % WARP == 0, lambda: shared.__setitem__(thread // WARP, of_warp))
    cute.arch.sync_threads()
    level = [shared[warp] for warp in range(warps)]
    while len(level) > 1:
        level = [reduce(add, level[first : first + 2]) for first in range(0, len(level), 2)]
    return level[0]
