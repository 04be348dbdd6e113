"""What the GEMM needs to know of the op that follows it. The device side is in `epilogue_kernels.py`."""

from abc import ABC, abstractmethod
from math import gcd
from typing import Any

from rope_kernels.ops.activation.language import Formula
from rope_kernels.ops.activation.spec import ActivationSpec
from rope_kernels.ops.fused.spec import FusedSpec
from rope_kernels.spec import Index, Tiling

# The GEMM results that a thread takes, where the geometry allows.
VALUES_PER_THREAD = 8
IDENTITY = Formula("plain", "plain", (), (0,))
KERNELS = "rope_kernels.ops.projection.epilogue_kernels"


class Epilogue(ABC):
    """A stand-alone op's spec, whose threads take their inputs from the GEMM. A lane is one of a token's threads.

    Args:
        inputs: The op's tensors that the GEMM's result replaces, with their widths, in the order of the weight's rows.
        vector: The neighbouring GEMM results that a lane takes at a time.

    Attributes:
        kernel: Its `EpilogueKernel`, named as in `Spec.kernel`.
        values: The GEMM results that each of the `lanes` takes.
        reduced_lanes: How many neighbouring lanes add up a head's squares, or find a group's amax.
        run_starts: The first weight row of each part, such as gate and up, that the lanes go through side by side.
        unit_lanes: The fewest lanes that need no others, and whose rows are neighbours in each of those parts.
        unit_rows: How many rows they have in all, or 0 if that varies.
        has_own_loads: It waits for memory before it needs the GEMM's results.
        is_identity: It only stores them.
    """

    kernel: str
    values: int
    reduced_lanes: int
    run_starts: tuple[int, ...] = (0,)
    unit_lanes: int
    unit_rows: int
    has_own_loads = is_identity = False

    def __init__(self, spec: Any, inputs: dict[str, int], vector: int) -> None:
        self.spec, self.inputs, self.vector = spec, inputs, vector
        self.tiles = spec.tiles(Tiling(vector))
        self.lanes, self.values = self.tiles.threads_per_token, self.tiles.bytes_read // spec.dtype.itemsize

    @staticmethod
    @abstractmethod
    def check(then: Any) -> None:
        """Raise `ValueError` if the op has options that an epilogue cannot serve."""

    @abstractmethod
    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        """The weight row behind one of a lane's values, and whether it has that value. It runs on the GPU too."""


class ActivationEpilogue(Epilogue):
    def __init__(self, spec: ActivationSpec) -> None:
        parts = 1 if spec.gating == "plain" else 2
        # A group must fit in a warp, however narrow the accesses are.
        vector = gcd(spec.width if spec.quantizer else spec.widest_vector, VALUES_PER_THREAD // parts)
        super().__init__(spec, {"x": spec.width * parts}, vector)
        self.kernel = f"{KERNELS}:{'Quantizing' if spec.quantizer else 'Activation'}EpilogueKernel"
        self.is_identity = spec.formula == IDENTITY and not spec.quantizer
        self.run_starts = (0, spec.width) if spec.gating == "halves" else (0,)
        self.reduced_lanes = self.unit_lanes = self.tiles.lanes
        self.unit_rows = self.unit_lanes * self.values

    @staticmethod
    def check(then: Any) -> None:
        if then.options["masked"]:
            raise ValueError(f"then must not be masked, got {then!r}")
        if (quantize := then.options["quantize"]) and quantize._quantizer().is_per_token:
            raise ValueError(
                f"then must not have a scale for each token, since no block sees a whole row, got {quantize}: "
                "quantize in groups, as FP8(128) does"
            )

    def weight_row(self, lane: Index, value: Index) -> tuple[Index, Index]:
        if self.spec.gating == "halves":
            return lane * self.vector + value % self.vector + value // self.vector * self.spec.width, True
        return lane * self.values + value, True


class FusedEpilogue(Epilogue):
    kernel = f"{KERNELS}:FusedEpilogueKernel"
    has_own_loads = True

    def __init__(self, spec: FusedSpec) -> None:
        head_dim, has_norm = spec.rotation.head_dim, spec.norm.of_qk or spec.norm.of_v
        inputs = {"q": spec.heads[0] * head_dim, "k": spec.k_heads * head_dim, "v": spec.k_heads * spec.v_head_dim}
        halves = 1 if spec.rotation.interleaved else 2
        super().__init__(spec, inputs, gcd(spec.widest_vector, VALUES_PER_THREAD // halves))
        self.reduced_lanes = self.tiles.lanes if has_norm else 1
        self.unit_lanes, self.unit_rows = self.tiles.lanes, head_dim if spec.v_head_dim == head_dim else 0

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
        start = (after_q * spec.heads[0] + after_k * spec.k_heads) * head_dim
        width = head_dim - after_k * (head_dim - spec.v_head_dim)
        if spec.v_head_dim < head_dim:
            exists = (channel < width) & exists
        return start + head * width + channel + value % self.vector, exists
