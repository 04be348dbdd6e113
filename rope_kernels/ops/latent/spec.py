"""What the latent kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal, NamedTuple

from rope_kernels.ops.indexer.spec import ROLES, IndexerSpec, IndexerTiles
from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import DType, Norm, Quantizer, Tiling
from rope_kernels.tiling import WARP, FillTiles, HeadTiles, ceil_div, whole_warps

NormSpan = Literal["latent", "row"]

# The most of a token's row that one warp keeps in registers. A norm's sum does not leave its warp.
WARP_VALUES = 1024
PACKED_ROTARY_DIM = 64


class PackedRow(NamedTuple):
    """A cache row of FlashMLA's: codes and their scales, and any `k_pe` that is left in BF16.

    Attributes:
        width: A token's bytes.
        scales_last: A page holds all its rows' codes and `k_pe`, and then all their scales.
        plain_dim: The channels that stay in BF16. With none, any `k_pe` is quantized with the latent.
    """

    latent_dim: int
    quantizer: Quantizer
    width: int
    scales_last: bool = False
    plain_dim: int = PACKED_ROTARY_DIM

    @property
    def scale_bytes(self) -> int:
        """Those of a row whose scales are last."""
        return self.width - self.latent_dim - 2 * self.plain_dim

    @property
    def pitch(self) -> int:
        """From one row's codes to the next's, in a page with no gaps."""
        return self.width - self.scales_last * self.scale_bytes

    @property
    def k_pe_offset(self) -> int:
        return self.pitch - 2 * self.plain_dim

    def without_k_pe(self) -> "PackedRow":
        return self._replace(width=self.width - 2 * self.plain_dim, plain_dim=0)


# The values that a thread quantizes at once. Every row of every format starts on a multiple of as many bytes.
PACKED_VECTOR = 16
PACKED_ROWS = {
    "v3.2": PackedRow(512, Quantizer("fp8", 128, power_of_two=True, floor=0.0448), 656),
    "v4": PackedRow(448, Quantizer("fp8", 64, power_of_two=True, floor=1e-4, layout="packed"), 584, scales_last=True),
    "v4.1": PackedRow(448, Quantizer("fp8", 32, power_of_two=True, floor=1e-4, as_bytes=True), 528, plain_dim=0),
    "v4.1-fp4": PackedRow(448, Quantizer("nvfp4", 16), 288, plain_dim=0),
}


@dataclass(frozen=True)
class LatentSpec(RopeSpec):
    """See `LatentRoPEForward`. `rotation` is that of `q_pe` and `k_pe`, all of whose channels rotate, or none.

    Attributes:
        cache: The type of a plain row's elements, or a packed row.
        has_row_outputs: Whether the call has `latent_out` or `k_pe_out`.
        zero_heads: Those of `q_out` after the real ones.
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
    q_norm: bool
    zero_heads: int
    reciprocal_q_scale: bool
    reciprocal_cache_scale: bool
    compress_ratio: int
    indexer: IndexerSpec | None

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
    def q_rms_norm(self) -> Norm:
        return Norm(of_qk=self.q_norm, of_v=False, weighted=False, eps=self.eps, weight_offset=0.0)

    @property
    def q_head_dim(self) -> int:
        return self.nope_dim + self.rotation.rotary_dim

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
        parts = [tiles.k_pe, tiles.q_pe, *([tiles.indexer.q] if tiles.indexer else [])]
        return max(len(self.angles.runs(part.cell_size // 2)[0]) for part in parts)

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
        has_pe = self.rotation.rotary_dim
        return (self.indexer.uses() if self.indexer else dict.fromkeys(ROLES, False)) | {
            "positions": self.rotate,
            "table": self.rotate,
            "k_pe": has_pe,
            "q_pe": self.q_heads and (has_pe or self.q_norm),
            "q_out": self.q_heads,
            "q_nope": self.q_heads and self.nope_dim and not self.q_norm,
            "q_scale": self.q_heads and self.q_dtype is DType.FP8,
            "cache_scale": self.cache is DType.FP8,
            "weight": self.norm,
            "latent_out": self.has_row_outputs,
            "k_pe_out": self.has_row_outputs and has_pe,
        }

    def needs_fp8(self) -> bool:
        return self.cache is not self.dtype or self.q_dtype is not self.dtype or bool(self.indexer)


class LatentTiles:
    """A token's threads are its row's, then Q's, then those of Q's padding and of the indexer. Each part starts a warp.

    A thread of the row has a few vectors of the latent, and as little of `k_pe` as lets all the threads share it. A
    head of Q that is normalized has a warp, divided in the same way. Any other has `q_pe` and `q_nope` apart.

    Attributes:
        q_parts: The tiles of each part of Q, with its first thread.
    """

    def __init__(self, spec: LatentSpec, tiling: Tiling) -> None:
        rotation, heads, packed = spec.rotation, spec.q_heads, spec.packed

        def part(share: Tiling, nope_dim: int | None, count: int, lanes: int | None = None) -> HeadTiles:
            head = replace(rotation, head_dim=nope_dim, rotary_dim=0, interleaved=True) if nope_dim else rotation
            return HeadTiles(spec, share, head, [count], whole_head=True, lanes=lanes)

        def shared_by(lanes: int, widest: int) -> int:
            """The shortest vector with which that many threads cover the rotary channels."""
            return min(widest, (1 + rotation.interleaved) << (ceil_div(rotation.pairs, lanes) - 1).bit_length())

        self.row_threads = lanes = WARP * ceil_div(spec.latent_dim + rotation.rotary_dim, WARP_VALUES)
        self.latent = part(Tiling(PACKED_VECTOR if packed else spec.row_vector), spec.latent_dim, 1, lanes)
        k_vector = shared_by(lanes, spec.row_vector)
        if packed and not packed.plain_dim:  # a thread stores at least two bytes of codes
            k_vector = 4 if packed.quantizer.is_fp4 else 2
        self.k_pe = part(Tiling(k_vector), None, 1, lanes)
        q_lanes = WARP if spec.q_norm else None
        q_vector = shared_by(WARP, tiling.vector) if spec.q_norm else tiling.vector
        self.q_pe = part(replace(tiling, vector=q_vector), None, heads, q_lanes)
        self.q_nope = part(tiling, spec.nope_dim, heads, q_lanes)

        self.threads_per_token, self.q_parts = lanes, []
        widths = [spec.q_head_dim, 0] if spec.q_norm else [rotation.rotary_dim, spec.nope_dim]
        for tiles, width in zip((self.q_pe, self.q_nope), widths, strict=True):
            if heads and width:
                self.q_parts.append((tiles, self._add(tiles.threads_per_token)))
        self.zeros = FillTiles(spec.q_head_dim * spec.q_dtype.itemsize, spec.widest_vector * spec.q_dtype.itemsize)
        self.first_zero = self._add(spec.zero_heads * self.zeros.threads)
        self.indexer = spec.indexer and IndexerTiles(spec.indexer, tiling.repeat)
        self.first_of_indexer = self._add(self.indexer.threads_per_token if self.indexer else 0)

        width = heads * spec.q_head_dim + spec.latent_dim + rotation.rotary_dim
        width += self.indexer.values if self.indexer else 0
        self.bytes_read = ceil_div(width * spec.dtype.itemsize, self.threads_per_token)
        self.bytes_written = self.bytes_read * spec.q_dtype.itemsize // spec.dtype.itemsize
        self.bytes_written += spec.zero_heads * self.zeros.size // self.threads_per_token

    def _add(self, threads: int) -> int:
        """Give a part its warps, and return its first thread."""
        first = self.threads_per_token
        self.threads_per_token += whole_warps(threads)
        return first
