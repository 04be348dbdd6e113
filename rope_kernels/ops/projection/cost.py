"""Chooses a projection's mainloop and tile. Nothing is timed, so every start on one kind of GPU gives the same bits."""

from dataclasses import replace

from rope_kernels.ops.projection.direct.spec import DirectSpec
from rope_kernels.ops.projection.ring.spec import MAX_ROWS, MMA_ROWS, RingSpec
from rope_kernels.ops.projection.spec import ProjectionSpec, usable_sms
from rope_kernels.spec import BOX_BYTES, Gpu
from rope_kernels.tiling import ceil_div

# Bytes a microsecond for each SM of a Hopper GPU: its share of memory, what its ring can take in from L2, and the
# FP8 codes that it can convert.
MEMORY_RATE, RING_RATE, WIDENING_RATE = 24e3, 72e3, 30e3
# Microseconds for each further block of a cluster, and for a grid that leaves the next kernel's blocks no room.
SPLIT_COST, CROWDING_COST = 0.3, 1.5
# From this many bytes of weights a block, a deeper ring gains more than the next kernel's early start.
LONG_BLOCK_BYTES = 384 * 1024
LONG_ROW = 7168
# One tile serves every number of tokens, since its split fixes the bits. It is chosen for these.
WEIGHED_TOKENS = (8, 32, 64)


def fastest(direct: DirectSpec, gpu: Gpu) -> ProjectionSpec:
    """This spec, or a ring for the same projection if that should be the faster on this GPU."""
    if not gpu.has_wgmma or not (direct.weight_format or direct.constant_weights or _has_long_rows(direct)):
        return direct
    return next(iter(ranked_rings(direct, gpu.sm_count)), direct)


def ranked_rings(spec: ProjectionSpec, sm_count: int) -> list[RingSpec]:
    """Every ring that can run the projection, from the fastest."""
    tiles = [(rows, split_k) for split_k in (1, 2, 3, 4, 6, 8) for rows in range(16, MAX_ROWS + 1, 16)]
    rings = [ring for tile in tiles if (ring := spec.with_mainloop(RingSpec, *tile)).is_possible()]
    rings.sort(key=lambda ring: sum(ring_time(ring, sm_count, tokens) for tokens in WEIGHED_TOKENS))
    return [replace(ring, has_own_sm=_gains_by_own_sm(ring, sm_count)) for ring in rings]


def ring_time(ring: RingSpec, sm_count: int, tokens: int) -> float:
    """An estimate in microseconds, less what every tile costs alike."""
    from_memory = ring.out_features * ring.in_features * ring.weight_dtype.itemsize / (MEMORY_RATE * sm_count)
    k_block = (ring.rows * BOX_BYTES + tokens * ring.block_columns * ring.x_dtype.itemsize) / RING_RATE
    if ring.weight_format and not ring.x_quantizer:
        k_block = max(k_block, ceil_div(ring.rows, MMA_ROWS) * MMA_ROWS * BOX_BYTES / WIDENING_RATE)
    busiest_sm = ceil_div(ring.blocks, usable_sms(sm_count, ring.split_k)) * ring.k_blocks * k_block
    # A soft maximum, since the two overlap less well as they come close.
    streaming: float = (from_memory**4 + busiest_sm**4) ** 0.25
    return streaming + SPLIT_COST * (ring.split_k - 1) + CROWDING_COST * (ring.blocks > sm_count)


def _has_long_rows(spec: ProjectionSpec) -> bool:
    """With no early start, a ring is half a microsecond behind at one token, unless it gains by its split."""
    return spec.in_features >= LONG_ROW or spec.in_features >= max(LONG_ROW // 2, 3 * spec.out_features)


def _gains_by_own_sm(ring: RingSpec, sm_count: int) -> bool:
    is_long = ring.rows * ring.k_blocks * BOX_BYTES >= LONG_BLOCK_BYTES
    return is_long and ring.blocks <= usable_sms(sm_count, ring.split_k)
