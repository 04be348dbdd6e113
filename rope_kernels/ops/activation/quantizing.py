"""The activation kernels that quantize what the plain one would have stored."""

from functools import reduce
from typing import Any

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.amax import max_bits, row_amax, thread_amax, warp_amax
from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.memory import offset, store
from rope_kernels.dsl.quantizers import Encoder, GroupScale
from rope_kernels.dsl.scales import ScaleRow
from rope_kernels.dsl.select import where
from rope_kernels.ops.activation.kernel import ActivationKernel, Vector
from rope_kernels.spec import Index

# The outputs of each of a thread's vectors, before they are quantized.
Results = list[list[Float32]]


class QuantizingKernel(ActivationKernel):
    def targets(self, arguments: Any, thread: Thread, vectors: list[Vector]) -> list[Index]:
        row = offset(arguments.out.address, (thread.token, arguments.out.row_stride))
        return [offset(row, (self.spec.quantizer.code_bytes(vector.column), 1)) for vector in vectors]


class PerGroupKernel(QuantizingKernel):
    """For the caller's scale, or one for each group. A group lies in neighbouring lanes of one warp."""

    def work(self, arguments: Any, thread: Thread) -> None:
        spec, quantizer = self.spec, self.spec.quantizer

        # Find the work, and set up while the previous kernel still runs.
        vectors = self.vectors(arguments, thread)
        targets = self.targets(arguments, thread, vectors)
        scales = arguments.scales_out and ScaleRow(quantizer, arguments.scales_out, thread.token, spec.width)
        scale_addresses = [scales.address(vector.column) if scales else arguments.scale.address for vector in vectors]
        self.wait(thread, vectors, *targets, *scale_addresses)

        # Load.
        encoder = Encoder(quantizer, arguments.scale, self.has_fp4)
        self.load(vectors)
        if len(vectors) > 1 or quantizer.takes_scale or quantizer.layout == "tiled":
            self.pdl.trigger()
        if quantizer.layout == "tiled" and not spec.masked:
            scales.zero_padding(thread.tokens, thread.tile, self.tiles.threads_per_token)

        # Compute, find each group's scale, and store.
        results = [floats(self.result(vector)) for vector in vectors]
        group_scales = [encoder.group_scale(self.group_amax(thread_amax(y))) for y in results]
        for vector, y, scale, target, at in zip(vectors, results, group_scales, targets, scale_addresses, strict=True):
            store(target, encoder.codes(y, scale), spec.code_access(quantizer), vector.exists)
            if scales:
                scales.store(at, vector.column, scale.stored, vector.exists)

    def group_amax(self, amax: Uint32) -> Uint32:
        return warp_amax(amax, self.tiles.lanes)


class PerTokenKernel(QuantizingKernel):
    """For one scale a row. A row has a block to itself, or a few lanes of one warp."""

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        spec, passes = self.spec, self.tiles.passes

        # Find the work, and set up while the previous kernel still runs.
        vectors = self.vectors(arguments, thread)
        scales = ScaleRow(spec.quantizer, arguments.scales_out, thread.token, spec.width)
        scale_address, targets = scales.address(0), self.targets(arguments, thread, vectors)
        self.wait(thread, vectors, scale_address, targets[0])

        # Compute the row, for its scale. Registers hold the first part of it.
        encoder = Encoder(spec.quantizer, None, self.has_fp4)
        held = self.results(vectors)
        amax = self.amax(vectors, held)
        for part in range(1, passes):
            further = self.vectors(arguments, thread, Uint32(part))
            amax = max_bits(amax, self.amax(further, self.results(further)))
        scale = encoder.group_scale(row_amax(amax, thread.tile, self.tiles.threads_per_token, in_loop=spec.masked))

        # Store, and compute again what the registers could not hold.
        scales.store(scale_address, vectors[0].column, scale.stored, vectors[0].exists)
        self.store(encoder, scale, vectors, held, targets)
        for part in range(1, passes):
            further = self.vectors(arguments, thread, Uint32(part))
            self.store(encoder, scale, further, self.results(further), self.targets(arguments, thread, further))

    def results(self, vectors: list[Vector]) -> Results:
        self.load(vectors)
        self.pdl.trigger()
        return [floats(self.result(vector)) for vector in vectors]

    def amax(self, vectors: list[Vector], results: Results) -> Uint32:
        pairs = zip(vectors, results, strict=True)
        return reduce(max_bits, [where(vector.exists, thread_amax(y), Uint32(0)) for vector, y in pairs])

    def store(
        self, encoder: Encoder, scale: GroupScale, vectors: list[Vector], results: Results, targets: list[Index]
    ) -> None:
        for vector, y, target in zip(vectors, results, targets, strict=True):
            store(target, encoder.codes(y, scale), self.spec.code_access(self.spec.quantizer), vector.exists)
