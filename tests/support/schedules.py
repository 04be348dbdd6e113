"""Runs an op on a schedule that it would not choose."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from rope_kernels.ops.projection import cost
from rope_kernels.ops.projection.ring.spec import RingSpec
from rope_kernels.runtime import schedule

THREADS = 96  # never chosen, since it is no power of two
BLOCKS = 3  # so few that a masked kernel loops many times


@contextmanager
def forced(tiling):
    """For the ops that the block prepares. A spec that lacks the tiling gets its last."""

    def choose(spec, tokens, sm_count):
        chosen = tiling if tiling in spec.tilings() else spec.tilings()[-1]
        blocks = BLOCKS if chosen.persistent_threads_per_sm else schedule.MAX_BLOCKS
        return schedule.Schedule(chosen, chosen.threads or THREADS, schedule.MAX_BLOCKS, blocks)

    with mock.patch.object(schedule, "schedule", side_effect=choose) as chosen:
        yield
    chosen.assert_called()


def on_direct(sm_count=132):
    """A projection that the block prepares gets the direct mainloop, as on any GPU but Hopper."""
    return mock.patch.object(cost, "fastest", lambda direct, gpu: replace(direct, sm_count=sm_count))


def crowded():
    """It also gets the tile configs of a weight too large for one wave."""
    return on_direct(sm_count=0)


def on_ring(rows=None, split_k=None):
    """It gets the ring with that tile. With none, it gets the first that can run, or else the direct mainloop."""

    def choose(direct, gpu):
        tiles = [(rows, split_k)] if rows else [(each, split) for each in range(96, 257, 16) for split in (2, 1)]
        rings = [spec for spec in (direct.with_mainloop(RingSpec, *tile) for tile in tiles) if spec.is_possible()]
        assert rings or not rows, "the ring cannot have that tile"
        return rings[0] if rings and gpu.has_wgmma else direct

    return mock.patch.object(cost, "fastest", choose)


MAINLOOPS = {"direct": on_direct, "ring": on_ring}
