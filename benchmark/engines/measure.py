"""Starts each model's engines, and has them take turns on the GPU."""

import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, product
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmark import timing
from benchmark.engines import accuracy, driver
from benchmark.engines.models import Model
from benchmark.engines.worker import Worker

MODES, SIDES = ("compiled", "eager"), ("off", "on")
# Beside its weights and its cache: a CUDA context, activations and graphs.
ENGINE_BYTES = 2.5 * 2**30


@dataclass(frozen=True)
class Plan:
    """What to time. Without `rounds`, the outputs are only judged. Each side has `processes` engines."""

    batches: Sequence[int]
    prefills: Sequence[int]
    mixed: bool
    rounds: int
    processes: int = 1


@dataclass
class Pair:
    """One model in one mode, with the plugin off and on. The first engine of each side is the one that is judged."""

    model: Model
    mode: str
    sides: dict[str, list[Worker]]
    logits: dict[str, accuracy.Logits] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def workers(self) -> list[Worker]:
        """In the order of their turns. Each follows the other side, so none finds its own lines in a cache."""
        return [worker for turn in zip(*self.sides.values(), strict=True) for worker in turn]

    def gpu_bytes(self) -> float:
        each = self.model.weight_bytes() + self.model.cache_bytes(driver.CACHE_TOKENS) + ENGINE_BYTES
        return len(self.workers) * each

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


def run(
    engine: str, models: Sequence[Model], modes: Sequence[str], plan: Plan, arguments: dict[str, Any], logs: Path
) -> Iterator[dict[str, Any]]:
    """Yields each model in each mode, or its `failure`. A mode that is not asked for still runs, as the control."""
    pairs = []
    for mode in MODES:
        for number, model in enumerate(models):
            sides = {}
            for side, count in (dict.fromkeys(SIDES, plan.processes) if mode in modes else {"off": 1}).items():
                plugin, name = side == "on" and not model.against_itself, f"{number}-{mode}-{side}"
                sides[side] = [Worker(engine, plugin, logs / f"{name}-{copy}.log") for copy in range(count)]
            pairs.append(Pair(model, mode, sides))
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            exact = {model.label: process.submit(accuracy.fp32_logits, model, "cuda").result() for model in models}
        for group in _groups_that_fit(pairs):
            yield from _run_group(group, plan, arguments)
            for pair in group:
                yield from _verdicts([each for each in pairs if each.model is pair.model], exact[pair.model.label])
    finally:
        for pair in pairs:
            pair.close()


def _groups_that_fit(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Engines start much sooner side by side."""
    free = torch.cuda.get_device_properties(0).total_memory
    groups: list[tuple[list[Pair], list[float]]] = []
    for pair in pairs:
        needed = pair.gpu_bytes()
        group = next((each for each in groups if sum(each[1]) + needed <= free), None)
        if group is None:
            groups.append(group := ([], []))
        group[0].append(pair)
        group[1].append(needed)
    return [members for members, _ in groups]


def _run_group(group: Sequence[Pair], plan: Plan, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Nothing is timed until all have started."""
    started = []
    for pair in group:
        loads = [worker.load(pair.model, pair.mode == "eager", arguments) for worker in pair.workers]
        started.append((loads, {side: workers[0].submit("logits") for side, workers in pair.sides.items()}))
    for loads, logits in started:
        for future in [*loads, *logits.values()]:
            future.exception()
    for pair, (loads, logits) in zip(group, started, strict=True):
        try:
            for load in loads:
                load.result()
            pair.logits = {side: future.result() for side, future in logits.items()}
            if "on" in pair.sides:
                _measure(pair, plan)
        except Exception:
            logs = ", ".join(str(worker.log) for worker in pair.workers)
            yield {"model": pair.model.label, "mode": pair.mode, "failure": f"{traceback.format_exc()}See {logs}"}
        pair.close()


def _measure(pair: Pair, plan: Plan) -> None:
    judged = pair.sides["on"][0]
    report = judged.call("plugin_report")
    has_served = any(calls.served for calls in report.calls.values())
    # An eager engine keeps its own code wherever ours would cost the host more, which may be everywhere.
    is_active = "plugin" not in report.left if pair.mode == "eager" else has_served
    if not (is_active or pair.model.against_itself):
        raise RuntimeError(f"the plugin has done nothing:\n{report}")
    for worker in pair.workers:
        worker.call("pin_to_one_core")
    times: dict[str, Any] = {}
    for batch in plan.batches if plan.rounds else ():
        for worker in pair.workers:
            worker.call("start_decoding", batch)
        times |= _in_turns(pair, plan.rounds, "time_decoding", label=batch)
    for length in plan.prefills if plan.rounds else ():
        times |= _in_turns(pair, plan.rounds, "time_prefills", length, label=length)
    if plan.mixed and plan.rounds:
        for worker in pair.workers:
            worker.call("fill", driver.MIXED_BATCH)
        times |= _in_turns(pair, plan.rounds, "time_mixed_steps", label=driver.MIXED_BATCH + driver.MIXED_PROMPT)
    pair.logits["faulty"] = judged.call("faulty_logits")
    pair.results = {"times": times, "processes": plan.processes, "plugin": str(report)}


def _in_turns(pair: Pair, rounds: int, method: str, *arguments: int, label: int) -> dict[str, Any]:
    """Each measure's comparison. One round warms up."""
    samples: dict[Worker, list[dict[str, float]]] = {worker: [] for worker in pair.workers}
    for _, worker in product(range(rounds + 1), samples):
        samples[worker].append(worker.call(method, *arguments))
    times = {}
    for measure in samples[pair.workers[0]][0]:
        off, on = ([[each[measure] for each in samples[worker][1:]] for worker in pair.sides[side]] for side in SIDES)
        times[f"{measure} {label}"] = compare(off, on)
    return times


def compare(off: Sequence[Sequence[float]], on: Sequence[Sequence[float]]) -> dict[str, Any]:
    """From each process's rounds, each side's median, and the median and interquartile range of the ratios.

    Other work on the host only ever adds time. So the faster half of a process's rounds counts, and is compared rank by
    rank with that of each process on the other side.
    """
    off, on = ([sorted(rounds)[: len(rounds) // 2] for rounds in side] for side in (off, on))
    ratios = [before / after for both in product(off, on) for before, after in zip(*both, strict=True)]
    medians = {side: round(median(chain(*times)), 3) for side, times in zip(SIDES, (off, on), strict=True)}
    return medians | {"speedup": timing.summarize(ratios)}


def _verdicts(modes: Sequence[Pair], exact: accuracy.Logits) -> Iterator[dict[str, Any]]:
    """Of a model's modes that have not been reported, once each has its control."""
    for pair, other in zip(modes, reversed(modes), strict=True):
        if pair.results and other.logits:
            outputs = accuracy.judge(exact, control=other.logits["off"], **pair.logits)
            yield {"model": pair.model.label, "mode": pair.mode, "outputs": outputs, **pair.results}
            pair.results = {}
