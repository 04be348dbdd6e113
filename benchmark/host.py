"""Time the host's side: an eager call as an engine makes it, memory over many calls, and a process's start."""

import argparse
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from benchmark import results, timing
from benchmark.groups import LLAMA, QWEN
from benchmark.suites import SUITES
from benchmark.timing import Timer, Work
from benchmark.workload import OURS, Buffers, Provider, Workload

WORKLOADS = {"rope": LLAMA, "fused": QWEN, "activation": "silu_and_mul 2048"}
CALLS, BLOCKS, ROWS = 100, 11, 4096
# The first row and the token count of a state's nth call.
STATES: dict[str, Callable[[int], tuple[int, int]]] = {
    "The same tensors": lambda call: (0, 64),
    "New addresses": lambda call: (2 * call, 64),
    "A new token count": lambda call: (2 * call, 2 + call),
}
MANY_CALLS = 100_000

FIRST_RESULT = """
import time, torch
q, k = torch.zeros(16, 40, 128, dtype=torch.bfloat16).cuda().split([32, 8], dim=1)
print(time.time())
import rope_kernels as rk
geometry = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}
start = time.perf_counter()
rk.RoPEForward(**geometry).prepare()
print(time.perf_counter() - start)
op = rk.RoPEForward(**geometry, frequencies=rk.Frequencies(5e5), max_positions=131072).prepare()
op.execute(q, k, positions=torch.tensor(range(16)).cuda(), q_out=q, k_out=k)
torch.cuda.synchronize()
print(time.time())
"""


def window(buffers: Buffers, first: int, tokens: int) -> Buffers:
    rows = {name: getattr(buffers, name) for name in ("x", "out", "positions", "slots") if hasattr(buffers, name)}
    return Buffers(**vars(buffers) | {name: tensor[first : first + tokens] for name, tensor in rows.items()})


def calls_of(bind: Callable[[Buffers], Work], buffers: Buffers, state: str) -> Iterator[Work]:
    return (bind(window(buffers, *STATES[state](call))) for call in count())


def timer(calls: Iterator[Work]) -> Timer:
    """Each sample takes the next calls, so none is made twice."""

    def sample() -> Callable[[], float]:
        block = list(islice(calls, CALLS))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in block:
            call()
        elapsed = 1e6 * (time.perf_counter() - start) / CALLS
        return lambda: elapsed

    return sample


def eager_calls(workload: Workload) -> dict[str, dict[str, list[float]]]:
    """By provider and then by state, the median and the spread in microseconds."""
    buffers = workload.buffers(ROWS, "cuda")
    timers: dict[str, Timer] = {}
    providers: dict[str, Provider] = {OURS: workload.ours, **workload.peers(), **workload.host_calls()}
    for name, bind in providers.items():
        try:
            bind(window(buffers, 0, 64))()
        except ModuleNotFoundError:
            continue
        timers |= {f"{name}|{state}": timer(calls_of(bind, buffers, state)) for state in STATES}
    figures: dict[str, dict[str, list[float]]] = {}
    for key, samples in timing.paired(timers, BLOCKS).items():
        name, state = key.split("|")
        figures.setdefault(name, {})[state] = timing.summarize(samples)
    return figures


def many_calls(workload: Workload) -> dict[str, float]:
    """How far resident memory grows, and the slowest call, when no two calls have the same rows."""
    buffers, slowest = workload.buffers(ROWS, "cuda"), 0.0
    binds = [workload.ours, *(bind for name, bind in workload.host_calls().items() if name.startswith("rk."))]
    for call in range(-1000, MANY_CALLS):
        if call == 0:
            resident, slowest = _resident_bytes(), 0.0
        run = binds[call % len(binds)](window(buffers, call % 2999, 2 + call % 499))
        start = time.perf_counter()
        run()
        slowest = max(slowest, time.perf_counter() - start)
    return {"calls": MANY_CALLS, "growth_kib": (_resident_bytes() - resident) / 1024, "slowest_ms": 1e3 * slowest}


def starts(pairs: int) -> dict[str, dict[str, float]]:
    """With an empty cache and a filled one: seconds to the first result, to start torch, and in a tableless prepare."""
    samples: dict[str, list[tuple[float, ...]]] = {"cold": [], "cached": []}
    for _ in range(pairs):
        with tempfile.TemporaryDirectory() as folder:
            for kind in samples.values():
                start, environment = time.time(), os.environ | {"ROPE_KERNELS_CACHE": folder}
                output = subprocess.check_output([sys.executable, "-c", FIRST_RESULT], env=environment, text=True)
                ready, prepare, end = map(float, output.split())
                kind.append((end - start, ready - start, prepare))
    medians = {kind: map(statistics.median, zip(*runs, strict=True)) for kind, runs in samples.items()}
    return {
        kind: dict(zip(("first_result", "torch", "prepare"), values, strict=True)) for kind, values in medians.items()
    }


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.host", description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    parser.add_argument("--starts", type=int, default=3, choices=range(1, 10), help="pairs of processes to time")
    options, start = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    chosen = {
        suite: each for suite, label in WORKLOADS.items() for each in SUITES[suite].workloads if each.label == label
    }
    gc.disable()  # a collection would land in a call's time
    with torch.inference_mode():
        measured: dict[str, Any] = {"calls": {suite: eager_calls(workload) for suite, workload in chosen.items()}}
        measured["many_calls"] = many_calls(chosen["rope"])
    measured["starts"] = starts(options.starts)
    text = json.dumps({"run": results.describe_run(options.commit, start), **measured})
    print(text)
    if options.output:
        options.output.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
