"""Runs the cases. Worker processes compile side by side, and then take turns on the GPU."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import cycle
from multiprocessing import get_context
from types import ModuleType
from typing import Any, NamedTuple

from tqdm import tqdm


class Outcome(NamedTuple):
    cases: list[dict[str, Any]]
    failures: list[str]


def run(workloads: Sequence[Any], method: ModuleType, blocks: int, jobs: int) -> Outcome:
    """By the `warm_up` and `measure` of `method`. A case that fails and an interrupt both keep what was measured."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    outcome = Outcome([], [])
    workers = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(min(jobs, len(workloads)))]
    assigned = list(zip(workloads, cycle(workers)))
    try:
        compiling = [worker.submit(method.warm_up, workload) for workload, worker in assigned]
        for _ in tqdm(as_completed(compiling), "compiling", len(compiling), mininterval=1):
            pass  # what failed here fails again below, case by case
        cases = [(workload, tokens, worker) for workload, worker in assigned for tokens in workload.tokens]
        for workload, tokens, worker in tqdm(cases, "timing", mininterval=1):
            try:
                outcome.cases.append(worker.submit(method.measure, workload, tokens, blocks).result())
            except Exception as error:
                outcome.failures.append(f"{workload.suite} {workload.label} at {tokens} tokens: {error!r}")
    except KeyboardInterrupt:
        outcome.failures.append("interrupted")
    finally:
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)
    return outcome
