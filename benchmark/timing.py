"""Timers. Each takes one sample, in microseconds, and `paired` alternates them so that drift hits all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import cycle

import torch

Work = Callable[[], object]
Timer = Callable[[], Callable[[], float]]  # starts a sample, and returns the way to read it after a synchronize

FLUSH_BYTES = 256 * 2**20


def capture(calls: Sequence[Work], *, keep_outputs: bool = False) -> torch.cuda.CUDAGraph:
    """Capture on the current stream. `keep_outputs` stops a provider that allocates from reusing one warm buffer."""
    graph, outputs = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    try:
        for call in calls:
            outputs.append(call())
            if not keep_outputs:
                outputs.clear()
    finally:
        graph.capture_end()
    return graph


def gpu_timer(calls: Sequence[Work], *, cold: bool, captures: int = 1) -> Timer:
    """GPU time of one call in a graph. Work is queued first, so the replay's own launch is hidden.

    Two captures of the same short calls can differ steadily by a tenth, so samples can rotate through several.
    """
    graphs = [capture(calls, keep_outputs=cold) for _ in range(captures)]
    for graph in graphs:
        graph.replay()  # the first replay uploads the graph
    turns = cycle(graphs)

    def sample() -> Callable[[], float]:
        graph = next(turns)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if cold:
            _flush_buffer().zero_()
        else:
            graph.replay()
        start.record()
        graph.replay()
        end.record()
        return lambda: 1e3 * start.elapsed_time(end) / len(calls)

    return sample


def replay_timer(call: Work) -> Timer:
    """Wall time to replay a graph of one call and wait for it."""
    graph = capture([call])

    def sample() -> Callable[[], float]:
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        elapsed = 1e6 * (time.perf_counter() - start)
        return lambda: elapsed

    return sample


def paired(timers: Mapping[str, Timer], blocks: int) -> dict[str, list[float]]:
    """One sample of each timer a block, in a new order each time. The first block warms up and is dropped."""
    order, shuffler = list(timers), random.Random(0)
    readers: dict[str, list[Callable[[], float]]] = {name: [] for name in timers}
    for _ in range(blocks + 1):
        shuffler.shuffle(order)
        for name in order:
            readers[name].append(timers[name]())
    torch.cuda.synchronize()
    return {name: [read() for read in reads[1:]] for name, reads in readers.items()}


def summarize(samples: Sequence[float]) -> list[float]:
    """The median and the interquartile range."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return [float(f"{median:.4g}"), float(f"{high - low:.2g}")]


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, device="cuda")
