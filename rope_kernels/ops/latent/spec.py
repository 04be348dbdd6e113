"""What the latent kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal, NamedTuple

from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import DType, Norm, Quantizer, Tiling
from rope_kernels.tiling import WARP, HeadTiles, ceil_div

NormSpan = Literal["latent", "row"]

# The most of a token's row that one warp keeps in registers. A norm's sum does not leave its warp.
WARP_VALUES = 1024


class PackedRow(NamedTuple):
    """A cache row of FlashMLA's: the latent's codes and scales, with `k_pe` left in BF16.

    Attributes:
        width: A token's bytes.
        scales_last: A page holds all its rows' codes and `k_pe`, and then all their scales.
    """

    latent_dim: int
    quantizer: Quantizer
    width: int
    scales_last: bool

    @property
    def scale_bytes(self) -> int:
        return self.width - self.latent_dim - 2 * PACKED_ROTARY_DIM

    @property
    def pitch(self) -> int:
        """From one row's codes to the next's, in a page with no gaps."""
        return self.width - self.scales_last * self.scale_bytes

    @property
    def k_pe_offset(self) -> int:
        return self.pitch - 2 * PACKED_ROTARY_DIM


PACKED_ROTARY_DIM = 64
# The codes that a thread stores at once. Every row of either format starts on a multiple of it.
PACKED_VECTOR = 16
PACKED_ROWS = {
    "v3.2": PackedRow(512, Quantizer("fp8", 128, power_of_two=True, floor=0.0448), 656, scales_last=False),
    "v4": PackedRow(448, Quantizer("fp8", 64, power_of_two=True, floor=1e-4, layout="packed"), 584, scales_last=True),
}


@dataclass(frozen=True)
class LatentSpec(RopeSpec):
    """See `LatentRoPEForward`. `rotation` is that of `q_pe` and `k_pe`, all of whose channels rotate, or none.

    Attributes:
        cache: The type of a plain row's elements, or a packed row.
        has_row_outputs: Whether the call has `latent_out` or `k_pe_out`.
    """

    latent_dim: int
    nope_dim: int
    norm: NormSpan | None
    eps: float
    q_dtype: DType
    cache: DType | PackedRow
    has_row_outputs: bool
    padding_slot: int | None
    rotate: bool

    kernel = "rope_kernels.ops.latent.kernel:LatentKernel"

    @property
    def packed(self) -> PackedRow | None:
        return self.cache if isinstance(self.cache, PackedRow) else None

    @property
    def normed_width(self) -> int:
        return self.latent_dim + (self.norm == "row") * self.rotation.rotary_dim

    @property
    def rms_norm(self) -> Norm:
        return Norm(of_qk=bool(self.norm), of_v=False, weighted=bool(self.norm), eps=self.eps, weight_offset=0.0)

    @property
    def widest_vector(self) -> int:
        """The elements in the widest access of Q."""
        return gcd(super().widest_vector, self.nope_dim)

    @property
    def row_vector(self) -> int:
        """The elements in the widest access of the latent, `k_pe` and a plain cache."""
        return gcd(super().widest_vector, self.latent_dim)

    @property
    def angle_vector(self) -> int:
        tiles = self.tiles(Tiling(self.widest_vector))
        return max(len(self.angles.runs(part.cell_size // 2)[0]) for part in (tiles.k_pe, tiles.q_pe))

    def tiles(self, tiling: Tiling) -> Any:
        return LatentTiles(self, tiling)

    def tilings(self) -> tuple[Tiling, ...]:
        """The tilings differ in Q's share alone, since the row's share fixes the order of the norm's sum."""
        plain = Tiling(self.widest_vector, late_trigger=True)
        small = replace(plain, max_threads_per_sm=300)
        if not self.q_heads:  # a few rows are all latency, and finish sooner when they spread over more SMs
            return replace(small, max_threads_per_sm=32, threads=WARP), plain
        if self.norm:  # the row's warp waits on its sum, so small blocks and an early trigger pay here
            small = replace(small, late_trigger=False, threads=2 * WARP)
        if self.q_heads <= 2:
            return small, replace(plain, repeat=self.q_heads)
        return small, replace(plain, repeat=2, max_threads_per_sm=2400), replace(plain, repeat=4)

    def uses(self) -> dict[str, object]:
        return {
            "positions": self.rotate,
            "table": self.rotate,
            "q_pe": self.q_heads,
            "q_out": self.q_heads,
            "q_nope": self.q_heads and self.nope_dim,
            "q_scale": self.q_heads and self.q_dtype is DType.FP8,
            "cache_scale": self.cache is DType.FP8,
            "weight": self.norm,
            "latent_out": self.has_row_outputs,
            "k_pe_out": self.has_row_outputs,
        }

    def needs_fp8(self) -> bool:
        return self.cache is not self.dtype or self.q_dtype is not self.dtype


class LatentTiles:
    """A token's threads are its row's, then those of `q_pe`, then those of `q_nope`. Each part starts a warp.

    A thread of the row has a few vectors of the latent, and as little of `k_pe` as lets all the threads share it.

    Attributes:
        q_parts: The tiles of each part of Q, with its first thread.
    """

    def __init__(self, spec: LatentSpec, tiling: Tiling) -> None:
        rotation, heads = spec.rotation, spec.q_heads

        def part(share: Tiling, nope_dim: int | None, count: int, lanes: int | None = None) -> HeadTiles:
            head = replace(rotation, head_dim=nope_dim, rotary_dim=0, interleaved=True) if nope_dim else rotation
            return HeadTiles(spec, share, head, [count], whole_head=True, lanes=lanes)

        self.row_threads = lanes = WARP * ceil_div(spec.latent_dim + rotation.rotary_dim, WARP_VALUES)
        pairs = 1 << (ceil_div(rotation.pairs, lanes) - 1).bit_length()
        self.latent = part(Tiling(PACKED_VECTOR if spec.packed else spec.row_vector), spec.latent_dim, 1, lanes)
        self.k_pe = part(Tiling(min(spec.row_vector, pairs * (1 + rotation.interleaved))), None, 1, lanes)
        self.q_pe = part(tiling, None, heads)

        self.threads_per_token, self.q_parts = lanes, []
        for tiles in (self.q_pe, part(tiling, spec.nope_dim, heads))[: bool(heads) + bool(spec.nope_dim)]:
            self.q_parts.append((tiles, self.threads_per_token))
            self.threads_per_token += ceil_div(tiles.threads_per_token, WARP) * WARP
        width = heads * (spec.nope_dim + rotation.rotary_dim) + spec.latent_dim + rotation.rotary_dim
        self.bytes_read = ceil_div(width * spec.dtype.itemsize, self.threads_per_token)
        self.bytes_written = self.bytes_read * spec.q_dtype.itemsize // spec.dtype.itemsize
