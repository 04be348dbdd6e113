"""The shape of a launch, as a pure function of the work and the device's SM count."""

from functools import cache
from typing import NamedTuple

from rope_kernels.spec import Index, Spec
from rope_kernels.tiling import WARP, Tiling, ceil_div, threads_per_token

MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 512


class Schedule(NamedTuple):
    tiling: Tiling
    threads: int
    blocks: int


@cache
def tilings(spec: Spec) -> tuple[Tiling, ...]:
    """The tilings that `prepare` compiles, from the one for the smallest launches to the one for the largest."""
    return (Tiling(spec.widest_vector, 1, 2, 1), Tiling(spec.widest_vector, 2))


def schedule(spec: Spec, tokens: int, sm_count: int) -> Schedule:
    for tiling in tilings(spec):
        total = tokens * threads_per_token(spec, tiling)
        if total <= 1024 * sm_count:
            break
    threads = 256
    while threads > WARP and total < threads * sm_count:
        threads //= 2
    blocks = ceil_div(total, threads)
    if blocks > MAX_BLOCKS:
        raise ValueError(f"{tokens} tokens need {blocks} blocks, and one launch has at most {MAX_BLOCKS}: split them")
    return Schedule(tiling, threads, blocks)


def locate(block: Index, thread: Index, threads: Index, threads_per_token: int) -> tuple[Index, Index]:
    """A thread's token, and its tile within that token."""
    index = block * threads + thread
    token = index // threads_per_token
    return token, index - token * threads_per_token
