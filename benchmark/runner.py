"""Runs the cases. Worker processes compile side by side, and then take turns on the GPU."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from multiprocessing import get_context
from typing import Any

from tqdm import tqdm

from benchmark.measure import measure, warm_up
from benchmark.workload import Workload


def run(workloads: Sequence[Workload], blocks: int, jobs: int) -> list[dict[str, Any]]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(min(jobs, len(workloads)))
        ]
        assigned = [(workload, workers[index % len(workers)]) for index, workload in enumerate(workloads)]
        compiling = [worker.submit(warm_up, workload) for workload, worker in assigned]
        for done in tqdm(as_completed(compiling), "compiling", len(compiling), mininterval=1):
            done.result()
        cases = [(workload, tokens, worker) for workload, worker in assigned for tokens in workload.tokens]
        return [
            worker.submit(measure, workload, tokens, blocks).result()
            for workload, tokens, worker in tqdm(cases, "timing", mininterval=1)
        ]
