"""What the fused kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from math import gcd

from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import DType, Norm, Tiling
from rope_kernels.tiling import HeadTiles


@dataclass(frozen=True)
class FusedSpec(RopeSpec):
    """A rotation with a norm before it and a cache write after it, each optional. See `FusedRoPEForward`."""

    norm: Norm
    weight_dtype: DType
    q_dtype: DType
    cache_dtype: DType | None
    v_head_dim: int
    per_head_scales: bool
    padding_slot: int | None
    q_gate: bool
    v_multiplier: float
    v_out: bool

    kernel = "rope_kernels.ops.fused.kernel:FusedKernel"

    @property
    def quantizes_q(self) -> bool:
        return self.q_dtype is not self.dtype

    @property
    def quantizes_cache(self) -> bool:
        return self.cache_dtype not in (None, self.dtype)

    @property
    def reads_v(self) -> bool:
        return self.v_out or self.cache_dtype is not None

    @property
    def heads(self) -> list[int]:
        """Those of each input. A gate counts as a head of Q, so that the threads go through a row in its order."""
        q_heads, *others = super().heads
        return [q_heads * (1 + self.q_gate), *others, *others * self.reads_v]

    @property
    def widest_vector(self) -> int:
        return gcd(super().widest_vector, self.v_head_dim)

    def tiles(self, tiling: Tiling) -> HeadTiles:
        has_norm = self.norm.of_qk or self.norm.of_v
        return HeadTiles(self, tiling, self.rotation, self.heads, whole_head=self.whole_head, has_norm=has_norm)

    def tilings(self) -> tuple[Tiling, ...]:
        """The weights, angles and addresses cost as many registers as a head, so large launches share them among heads.

        The vector never changes, since it fixes the order of the norm's sum.
        """
        vector = self.widest_vector
        registers = self.tiles(Tiling(vector)).bytes_read // min(4, vector * self.dtype.itemsize)
        most = max(1, min(4, self.q_heads, 32 // registers))
        middle = Tiling(vector, repeat=2, max_threads_per_sm=3000)
        if self._fits_80_registers:  # a sixth block saves a wave
            middle = replace(middle, threads=128, min_blocks_per_sm=6)
        small, large = Tiling(vector, max_threads_per_sm=768, late_trigger=True), Tiling(vector, repeat=most)
        return (small, middle, large) if most > 2 else (small, large)

    def uses(self) -> dict[str, object]:
        rotates, cache = self.rotation.rotary_dim, self.quantizes_cache
        scales = {"k_scale": cache, "v_scale": cache, "q_scale": self.quantizes_q}
        return {"positions": rotates, "table": rotates, **scales, "gate_out": self.q_gate, "v_out": self.v_out}

    def needs_fp8(self) -> bool:
        return self.quantizes_q or self.quantizes_cache

    @property
    def _fits_80_registers(self) -> bool:
        """Whether two heads a thread do. Each further option needs some of its own."""
        is_whole = self.rotation.rotary_dim == self.rotation.head_dim == self.v_head_dim
        has_extras = self.needs_fp8() or self.q_gate or self.v_out or self.v_multiplier != 1
        return is_whole and self.widest_vector == 8 and self.angles.axes == 1 and not has_extras
