"""The activation kernels that quantize what the plain one would have stored."""

from functools import reduce
from typing import Any

from cutlass import Float32, Uint32, cute

from rope_kernels.dsl.fragments import floats
from rope_kernels.dsl.kernel import Thread
from rope_kernels.dsl.largest import across_block, across_lanes, larger, largest_of
from rope_kernels.dsl.memory import offset, store
from rope_kernels.dsl.quantizers import Encoder, Step
from rope_kernels.dsl.scales import ScaleRow
from rope_kernels.dsl.select import where
from rope_kernels.ops.activation.kernel import ActivationKernel, Vector
from rope_kernels.spec import Index
from rope_kernels.tiling import WARP


class QuantizingKernel(ActivationKernel):
    @property
    def name(self) -> str:
        return f"{self.spec.formula.name}_{self.spec.quantizer.kind}"

    def targets(self, arguments: Any, thread: Thread, vectors: list[Vector]) -> list[Index]:
        row = offset(arguments.out.address, (thread.token, arguments.out.row_stride))
        return [offset(row, (self.spec.quantizer.code_bytes(vector.column), 1)) for vector in vectors]


class GroupKernel(QuantizingKernel):
    """For the caller's scale, or one for each group. A group lies in neighbouring lanes of one warp."""

    def work(self, arguments: Any, thread: Thread) -> None:
        spec, quantizer = self.spec, self.spec.quantizer

        # Find the work, and set up while the previous kernel still runs.
        vectors = self.vectors(arguments, thread)
        targets = self.targets(arguments, thread, vectors)
        scales = arguments.scales_out and ScaleRow(quantizer, arguments.scales_out, thread.token, spec.width)
        places = [scales.address(vector.column) if scales else arguments.scale.address for vector in vectors]
        self.wait(thread, vectors, *targets, *places)

        # Load.
        encoder = Encoder(quantizer, arguments.scale, self.has_fp4)
        self.load(vectors)
        if len(vectors) > 1 or quantizer.takes_scale or quantizer.layout == "tiled":
            self.handshake.release()
        if quantizer.layout == "tiled" and not spec.masked:
            scales.zero_padding(thread.tokens, thread.tile, self.tiles.threads_per_token)

        # Compute, find each group's scale, and store.
        results = [floats(self.result(vector)) for vector in vectors]
        steps = [encoder.step(across_lanes(largest_of(y), self.tiles.lanes)) for y in results]
        for vector, y, step, target, place in zip(vectors, results, steps, targets, places, strict=True):
            store(target, encoder.codes(y, step), spec.code_access(quantizer), vector.exists)
            if scales:
                scales.store(place, vector.column, step.stored, vector.exists)


class TokenKernel(QuantizingKernel):
    """For one scale a row. A row has a block to itself, or a few lanes of one warp."""

    @cute.jit
    def work(self, arguments: Any, thread: Thread) -> None:
        spec, passes = self.spec, self.tiles.passes

        # Find the work, and set up while the previous kernel still runs.
        vectors = self.vectors(arguments, thread)
        scales = ScaleRow(spec.quantizer, arguments.scales_out, thread.token, spec.width)
        place, targets = scales.address(0), self.targets(arguments, thread, vectors)
        self.wait(thread, vectors, place, targets[0])

        # Compute the row, for its scale. Registers hold the first part of it.
        encoder = Encoder(spec.quantizer, None, self.has_fp4)
        held = self.results(vectors)
        largest = self.largest(vectors, held)
        for part in range(1, passes):
            further = self.vectors(arguments, thread, Uint32(part))
            largest = larger(largest, self.largest(further, self.results(further)))
        step = encoder.step(self.across_row(largest, thread))

        # Store, and compute again what the registers could not hold.
        scales.store(place, vectors[0].column, step.stored, vectors[0].exists)
        self.store(encoder, step, vectors, held, targets)
        for part in range(1, passes):
            again = self.vectors(arguments, thread, Uint32(part))
            self.store(encoder, step, again, self.results(again), self.targets(arguments, thread, again))

    def results(self, vectors: list[Vector]) -> list[list[Float32]]:
        self.load(vectors)
        self.handshake.release()
        return [floats(self.result(vector)) for vector in vectors]

    def largest(self, vectors: list[Vector], results: list[list[Float32]]) -> Uint32:
        pairs = zip(vectors, results, strict=True)
        return reduce(larger, [where(vector.exists, largest_of(y), Uint32(0)) for vector, y in pairs])

    def across_row(self, largest: Uint32, thread: Thread) -> Uint32:
        threads = self.tiles.threads_per_token
        if threads <= WARP:
            return across_lanes(largest, threads)
        return across_block(largest, thread.tile, threads, again=self.spec.masked)

    def store(
        self, encoder: Encoder, step: Step, vectors: list[Vector], results: list[list[Float32]], targets: list[Index]
    ) -> None:
        for vector, y, target in zip(vectors, results, targets, strict=True):
            store(target, encoder.codes(y, step), self.spec.code_access(self.spec.quantizer), vector.exists)
