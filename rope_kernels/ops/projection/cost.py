"""Chooses a projection's mainloop and tile. Nothing is timed, so every start on one kind of GPU gives the same bits."""

from rope_kernels.ops.projection.direct.spec import DirectSpec
from rope_kernels.ops.projection.ring.spec import MAX_ROWS, RingSpec
from rope_kernels.ops.projection.spec import ProjectionSpec
from rope_kernels.spec import Gpu


def fastest(direct: DirectSpec, gpu: Gpu) -> ProjectionSpec:
    """This spec, or a ring for the same projection if that should be the faster on this GPU."""
    if not gpu.has_wgmma or not (direct.weight_format or direct.constant_weights):
        return direct
    rings = [direct.with_mainloop(RingSpec, rows, split) for rows in range(32, MAX_ROWS + 1, 16) for split in (1, 2, 4)]
    rings = [ring for ring in rings if ring.is_possible()]
    return min(rings, key=lambda ring: (abs(ring.blocks - gpu.sm_count + 4), ring.split_k), default=direct)
