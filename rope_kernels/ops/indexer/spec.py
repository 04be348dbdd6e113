"""What the indexer's kernel computes, and how its threads share that."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import Quantizer, Tiling
from rope_kernels.tiling import WARP, FillTiles, HeadTiles, whole_warps

KeyScales = Literal["fp32", "ue8m0"]

HEAD_DIM = 128
QUANTIZER = Quantizer("fp8", HEAD_DIM, power_of_two=True, floor=1e-4)
# A token's bytes in the cache: its codes, and one word for their scale.
ROW_BYTES = HEAD_DIM + 4
# The channels of a head that one thread has. K has a whole warp, since its norm is the longest wait.
Q_CELL, K_CELL = 8, HEAD_DIM // WARP
# The kernel's arguments have this before their names, so that they can stand beside the latent op's.
PREFIX = "index_"
Q_TENSORS, K_TENSORS = ("q", "q_out", "weights", "weights_out"), ("k", "k_weight", "k_bias", "cache", "slots")
ROLES = tuple(PREFIX + name for name in (*Q_TENSORS, *K_TENSORS, "topk_out"))


@dataclass(frozen=True)
class IndexerSpec(RopeSpec):
    """See `IndexerRoPEForward`."""

    weight_scale: float
    cache_scales: KeyScales | None
    eps: float
    topk: int

    kernel = "rope_kernels.ops.indexer.kernel:IndexerKernel"

    @property
    def widest_vector(self) -> int:
        return self.vector(Q_CELL)

    def vector(self, cell: int) -> int:
        """A cell of NeoX pairs is two vectors."""
        return cell if self.rotation.interleaved else cell // 2

    @property
    def angle_vector(self) -> int:
        return Q_CELL // 2

    def tiles(self, tiling: Tiling) -> Any:
        return IndexerTiles(self, tiling.repeat)

    def tilings(self) -> tuple[Tiling, ...]:
        plain = Tiling(self.widest_vector, late_trigger=True)
        small, middle = replace(plain, max_threads_per_sm=300), replace(plain, repeat=2, max_threads_per_sm=2400)
        return small, middle, replace(plain, repeat=4)

    def uses(self) -> dict[str, object]:
        return {PREFIX + name: self.cache_scales for name in K_TENSORS} | {f"{PREFIX}topk_out": self.topk}

    def needs_fp8(self) -> bool:
        return True


class IndexerTiles:
    """A token's threads are those of K, then those of Q, then those that clear the top-k. Each part starts a warp."""

    def __init__(self, spec: IndexerSpec, repeat: int) -> None:
        def heads(count: int, cell: int, repeat: int) -> HeadTiles:
            return HeadTiles(spec, Tiling(spec.vector(cell), repeat), spec.rotation, [count], whole_head=True)

        self.k, self.q, self.topk = heads(1, K_CELL, 1), heads(spec.q_heads, Q_CELL, repeat), FillTiles(4 * spec.topk)
        self.first_q = WARP * bool(spec.cache_scales)
        self.first_topk = self.first_q + whole_warps(self.q.threads_per_token)
        self.threads_per_token = self.first_topk + whole_warps(self.topk.threads)
        self.values = (spec.q_heads + bool(spec.cache_scales)) * HEAD_DIM
        self.bytes_read = max(1, self.values * spec.dtype.itemsize // self.threads_per_token)
        self.bytes_written = (self.values + self.topk.size) // self.threads_per_token
