"""What the GEMM needs to know of the op that follows it. The device side is in `epilogue_kernels.py`."""

from abc import ABC, abstractmethod
from math import gcd
from typing import Any, ClassVar

from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.spec import Index, Tiling

# The GEMM results that a thread takes, where the geometry allows.
VALUES_PER_THREAD = 8


class Epilogue(ABC):
    """A stand-alone op's spec, whose threads take their inputs from the GEMM. A lane is one of a token's threads.

    Args:
        inputs: The op's tensors that the GEMM's result replaces, with their widths, in the order of the weight's rows.
        is_paired: A lane takes two vectors, as for the halves of a NeoX head or for gate and up.

    Attributes:
        kernel: Its `EpilogueKernel`, named as in `Spec.kernel`.
        values: The GEMM results that each of the `lanes` takes.
        norm_lanes: How many neighbouring lanes add up a head's squares.
    """

    kernel: ClassVar[str]

    def __init__(self, spec: Any, inputs: dict[str, int], *, is_paired: bool, has_norm: bool = False) -> None:
        self.spec, self.inputs = spec, inputs
        self.vector = gcd(spec.widest_vector, VALUES_PER_THREAD // (1 + is_paired))
        self.tiles = spec.tiles(Tiling(self.vector))
        self.lanes, self.values = self.tiles.threads_per_token, self.tiles.bytes_read // spec.dtype.itemsize
        self.norm_lanes = self.tiles.lanes if has_norm else 1

    @staticmethod
    @abstractmethod
    def check(then: Any) -> None:
        """Raise `ValueError` if the op has options that an epilogue cannot serve."""

    @abstractmethod
    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        """The weight row behind one of a lane's values, and whether it has that value. It runs on the GPU too."""


class ActivationEpilogue(Epilogue):
    kernel = "rope_kernels.ops.projection.epilogue_kernels:ActivationEpilogueKernel"

    def __init__(self, spec: ActivationSpec) -> None:
        is_gated = spec.gating != "plain"
        super().__init__(spec, {"x": spec.width * (1 + is_gated)}, is_paired=is_gated)

    @staticmethod
    def check(then: Any) -> None:
        if then.options["quantize"] or then.options["masked"]:
            raise ValueError(f"then must neither quantize nor be masked, got {then!r}")

    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        if self.spec.gating == "halves":
            return lane * self.vector + value % self.vector + value // self.vector * self.spec.width, True
        return lane * self.values + value, True


class FusedEpilogue(Epilogue):
    kernel = "rope_kernels.ops.projection.epilogue_kernels:FusedEpilogueKernel"

    def __init__(self, spec: FusedSpec) -> None:
        head_dim, has_norm = spec.rotation.head_dim, spec.norm.of_qk or spec.norm.of_v
        inputs = {"q": spec.q_heads * head_dim, "k": spec.k_heads * head_dim, "v": spec.k_heads * spec.v_head_dim}
        super().__init__(spec, inputs, is_paired=not spec.rotation.interleaved, has_norm=has_norm)

    @staticmethod
    def check(then: Any) -> None:
        if then.options["cache_dtype"] is None:
            raise ValueError("then must have a cache_dtype, since V is written nowhere else, got None")

    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        spec, tiles = self.spec, self.tiles
        tensor, ((head, _),), (first_cell, *_) = tiles.locate(lane)
        (channel, exists), *second_chunk = tiles.chunks(first_cell + value // tiles.cell_size * tiles.lanes)
        for second_channel, second_exists in second_chunk:
            is_second = value // self.vector % 2
            channel = channel + is_second * (second_channel - channel)
            if second_exists is not True:
                exists = (is_second == 0) & exists | (is_second == 1) & second_exists
        head_dim, after_q, after_k = spec.rotation.head_dim, (tensor >= 1) * 1, (tensor == 2) * 1
        start = (after_q * spec.q_heads + after_k * spec.k_heads) * head_dim
        width = head_dim - after_k * (head_dim - spec.v_head_dim)
        if spec.v_head_dim < head_dim:
            exists = (channel < width) & exists
        return start + head * width + channel + value % self.vector, exists
