"""Runs an op on a schedule that it would not choose."""

from contextlib import contextmanager
from unittest import mock

from rope_kernels import plan
from rope_kernels.arguments import Grid
from rope_kernels.schedule import Schedule
from rope_kernels.tiling import ceil_div, tiles

THREADS = 96  # never chosen, since it is no power of two


@contextmanager
def forced(tiling):
    """The block must make one new plan, by calling a newly prepared op."""

    def schedule(spec, tokens, sm_count):
        blocks = ceil_div(tokens * tiles(spec, tiling).threads_per_token, THREADS)
        return Schedule(tiling, Grid(THREADS, blocks, blocks, tokens))

    with mock.patch.object(plan, "schedule", side_effect=schedule) as choose:
        yield
    choose.assert_called_once()
