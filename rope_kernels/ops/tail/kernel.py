"""The kernel that rotates each head's tail and quantizes the head. The plain op runs the RoPE kernel."""

from functools import partial
from typing import Any

from cutlass import cute

from rope_kernels.dsl.amax import thread_amax, warp_amax
from rope_kernels.dsl.angles import AngleReader, CellAngles
from rope_kernels.dsl.fragments import Fragment, floats, fragment, round_into
from rope_kernels.dsl.heads import head_address
from rope_kernels.dsl.kernel import Kernel, Thread
from rope_kernels.dsl.memory import load, offset, prefetch, store
from rope_kernels.dsl.quantizers import Encoder
from rope_kernels.dsl.rotation import rotate
from rope_kernels.dsl.scales import ScaleRow
from rope_kernels.dsl.select import all_of, when
from rope_kernels.spec import Index


class QuantizedTailKernel(Kernel):
    @property
    def name(self) -> str:
        return f"tail_{self.spec.quantizer.kind}{'_round_trip' * self.spec.round_trip}"

    def work(self, arguments: Any, thread: Thread) -> None:
        spec, tiles, quantizer, head_dim = self.spec, self.tiles, self.spec.quantizer, self.spec.rotation.head_dim

        # Find the work: the same vector in each of a few heads.
        heads, channel, cells = tiles.locate(thread.tile)
        vectors = [fragment(spec.dtype, tiles.vector) for _ in heads]
        columns = [head * head_dim + channel for head, _ in heads]
        read = (channel, spec.dtype.itemsize)
        written = read if spec.round_trip else (quantizer.code_bytes(channel), 1)

        # Set up while the previous kernel still runs.
        sources = [offset(head_address(arguments.q, thread.token, head), read) for head, _ in heads]
        targets = [offset(self._head_out(arguments, thread, head), written) for head, _ in heads]
        width = spec.q_heads * head_dim
        scales = arguments.scales_out and ScaleRow(quantizer, arguments.scales_out, thread.token, width)
        scale_addresses = [scales.address(column) for column in columns if scales]
        for source, (_, exists) in zip(sources, heads, strict=True):
            prefetch(source, all_of(thread.prefetches, exists))
        reader = AngleReader(spec.angles, tiles, arguments, thread, cells)
        self.pdl.wait(*sources, *targets, *scale_addresses, *reader.addresses)

        # Load.
        encoder = Encoder(quantizer, arguments.scale, self.has_fp4)
        for source, vector, (_, exists) in zip(sources, vectors, heads, strict=True):
            load(source, vector, spec.access, exists)
        has_position, angles = reader.read(self.pdl)
        if scales and quantizer.layout == "tiled":
            scales.zero_padding(thread.tokens, thread.tile, tiles.threads_per_token)

        # Rotate the tail, unless this is padding, and round it as the plain op does.
        for place, cell in enumerate(cells):
            when(all_of(has_position, tiles.rotates(cell)), partial(self._rotate, vectors, place, angles[place]))

        # Find each group's scale, and store.
        results = [floats(vector) for vector in vectors]
        group_scales = [encoder.group_scale(warp_amax(thread_amax(y), tiles.lanes)) for y in results]
        for index, (y, scale, (_, exists)) in enumerate(zip(results, group_scales, heads, strict=True)):
            if spec.round_trip:
                round_into(vectors[index], encoder.round_trip(y, scale))
                store(targets[index], vectors[index], spec.access, exists)
            else:
                store(targets[index], encoder.codes(y, scale), spec.code_access(quantizer), exists)
            if scales:
                scales.store(scale_addresses[index], columns[index], scale.stored, exists)

    def _head_out(self, arguments: Any, thread: Thread, head: Index) -> Index:
        spec, run = self.spec, self.spec.heads_per_run
        if run == 1:
            return head_address(arguments.q_out, thread.token, head)
        within = head % run, spec.quantizer.code_bytes(spec.rotation.head_dim)
        return offset(head_address(arguments.q_out, thread.token, head // run), within)

    def _rotate(self, vectors: list[Fragment], place: int, angles: CellAngles) -> None:
        for vector in vectors:
            cell = cute.local_tile(vector, (self.tiles.cell_size,), (place,))
            round_into(cell, rotate(self.spec.rotation, floats(cell), angles))
