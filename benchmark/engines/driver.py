"""What the benchmark asks of an engine. Times are in milliseconds."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from benchmark.engines import accuracy
from benchmark.engines.models import Model

GRAPH_SIZES = [1, 2, 4, 8, 16, 24, 32, 40, 64, 128, 256, 512]
MAX_BATCH, MAX_PROMPT, CACHE_TOKENS = 128, 4096, 20480
# A mixed step decodes for this many requests, and takes in one prompt.
MIXED_BATCH, MIXED_PROMPT = 16, 112
# In one sample, and the most that a batch may be asked for.
STEPS, HOST_BOUND_STEPS, MAX_STEPS = 5, 2, 96


def context_of(batch: int) -> int:
    """The tokens in each request's cache. Large batches have fewer, so that two engines fit on one GPU."""
    return 512 if batch <= 32 else 8192 // batch


class Driver(ABC):
    """One engine, in a process of its own."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    @abstractmethod
    def network(self) -> torch.nn.Module: ...

    @abstractmethod
    def logits(self) -> accuracy.Logits:
        """For `accuracy.batches`, at its `COLUMNS`."""

    @abstractmethod
    def plugin_report(self) -> Any: ...

    @abstractmethod
    def fill(self, batch: int) -> None:
        """Drop all requests, and bring that many new ones to where they decode."""

    @abstractmethod
    def step(self) -> None:
        """Decode a token for each."""

    @abstractmethod
    def time_prefill(self, length: int) -> float:
        """To the first token of one prompt, with no other request."""

    @abstractmethod
    def time_mixed(self) -> float:
        """Of a step that takes in a prompt, after `fill(MIXED_BATCH)`."""

    def faulty_logits(self) -> accuracy.Logits:
        with torch.inference_mode():
            accuracy.plant_fault(self.network, self.model)
        return self.logits()

    def imports_dsl(self) -> bool:
        return "cutlass" in sys.modules

    def pin_to_one_core(self) -> None:
        """The same one for both engines, since cores differ by more than the plugin does."""
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def start_decoding(self, batch: int) -> None:
        self.fill(batch)
        replay = torch.cuda.CUDAGraph.replay
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            self.step()
        self._graph = replays.call_args.args[0] if replays.call_count == 1 else None

    def time_decoding(self) -> dict[str, float]:
        """A whole step by the clock, and the model's CUDA graph alone if the step has one."""
        self.step()  # the other engine has had the GPU
        times = {"step": clock(self.step, STEPS if self._graph else HOST_BOUND_STEPS)}
        if self._graph:  # a replay writes the same values to the same slots
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._graph.replay()
            start.record()
            for _ in range(STEPS):
                self._graph.replay()
            end.record()
            end.synchronize()
            times["graph"] = start.elapsed_time(end) / STEPS
        return times

    def time_prefills(self, length: int) -> dict[str, float]:
        if length < MAX_PROMPT:  # the other engine has had the host's caches
            self.time_prefill(length)
        return {"prefill": self.time_prefill(length)}

    def time_mixed_steps(self) -> dict[str, float]:
        return {"mixed": self.time_mixed()}


def clock(work: Callable[[], object], count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count
