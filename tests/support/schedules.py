"""Runs an op on a schedule that it would not choose."""

from contextlib import contextmanager
from unittest import mock

from rope_kernels.ops.projection import spec as projection_spec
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


def crowded():
    """A projection that the block prepares gets the tile configs of a weight too large for one wave."""
    return mock.patch.multiple(projection_spec, SMS=0, CLUSTERED_SMS=0)
