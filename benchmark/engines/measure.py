"""Starts each model's engines, and has them take turns on the GPU."""

import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmark import timing
from benchmark.engines import accuracy, driver
from benchmark.engines.models import Model
from benchmark.engines.worker import Worker

MODES = ("compiled", "eager")
# Beside its weights and its cache: a CUDA context, activations and graphs.
ENGINE_BYTES = 2.5 * 2**30


@dataclass(frozen=True)
class Plan:
    """What to time. Without `rounds`, the outputs are only judged."""

    batches: Sequence[int]
    prefills: Sequence[int]
    mixed: bool
    rounds: int


@dataclass
class Pair:
    """One model in one mode, with the plugin off and on."""

    model: Model
    mode: str
    workers: dict[str, Worker]
    logits: dict[str, accuracy.Logits] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    def gpu_bytes(self) -> float:
        each = self.model.weight_bytes() + self.model.cache_bytes(driver.CACHE_TOKENS) + ENGINE_BYTES
        return len(self.workers) * each

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()


def run(
    engine: str, models: Sequence[Model], modes: Sequence[str], plan: Plan, arguments: dict[str, Any], logs: Path
) -> Iterator[dict[str, Any]]:
    """Yields each model in each mode, or its `failure`. A mode that is not asked for still runs, as the control."""
    pairs = []
    for mode in MODES:
        for number, model in enumerate(models):
            sides = ("off", "on") if mode in modes else ("off",)
            plugins = {side: side == "on" and not model.against_itself for side in sides}
            workers = {side: Worker(engine, on, logs / f"{number}-{mode}-{side}.log") for side, on in plugins.items()}
            pairs.append(Pair(model, mode, workers))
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
        loads = [worker.load(pair.model, pair.mode == "eager", arguments) for worker in pair.workers.values()]
        started.append((loads, {side: worker.submit("logits") for side, worker in pair.workers.items()}))
    for _, logits in started:
        for future in logits.values():
            future.exception()
    for pair, (loads, logits) in zip(group, started, strict=True):
        try:
            for load in loads:
                load.result()
            pair.logits = {side: future.result() for side, future in logits.items()}
            if "on" in pair.workers:
                _measure(pair, plan)
        except Exception:
            logs = ", ".join(str(worker.log) for worker in pair.workers.values())
            yield {"model": pair.model.label, "mode": pair.mode, "failure": f"{traceback.format_exc()}See {logs}"}
        pair.close()


def _measure(pair: Pair, plan: Plan) -> None:
    report = pair.workers["on"].call("plugin_report")
    # An eager engine keeps its own code wherever ours would cost the host more.
    is_active = report.fused if pair.mode == "eager" else any(calls.served for calls in report.calls.values())
    if not (is_active or pair.model.against_itself):
        raise RuntimeError(f"the plugin has done nothing:\n{report}")
    for worker in pair.workers.values():
        worker.call("pin_to_one_core")
    times: dict[str, Any] = {}
    for batch in plan.batches if plan.rounds else ():
        for worker in pair.workers.values():
            worker.call("start_decoding", batch)
        times |= _in_turns(pair, plan.rounds, "time_decoding", label=batch)
    for length in plan.prefills if plan.rounds else ():
        times |= _in_turns(pair, plan.rounds, "time_prefills", length, label=length)
    if plan.mixed and plan.rounds:
        for worker in pair.workers.values():
            worker.call("fill", driver.MIXED_BATCH)
        times |= _in_turns(pair, plan.rounds, "time_mixed_steps", label=driver.MIXED_BATCH + driver.MIXED_PROMPT)
    pair.logits["faulty"] = pair.workers["on"].call("faulty_logits")
    pair.results = {"times": times, "plugin": str(report)}


def _in_turns(pair: Pair, rounds: int, method: str, *arguments: int, label: int) -> dict[str, Any]:
    """Each measure's medians, and the median and interquartile range of its ratios. One round warms up.

    Other work on the host only ever adds time. So each side's faster half counts, and is compared rank by rank.
    """
    samples: dict[str, list[dict[str, float]]] = {"off": [], "on": []}
    for _ in range(rounds + 1):
        for side, worker in pair.workers.items():  # each follows the other, so neither finds its own lines in a cache
            samples[side].append(worker.call(method, *arguments))
    times = {}
    for measure in samples["off"][0]:
        off, on = (sorted(each[measure] for each in samples[side][1:])[: rounds // 2] for side in ("off", "on"))
        speedup = timing.summarize([before / after for before, after in zip(off, on, strict=True)])
        times[f"{measure} {label}"] = {"off": round(median(off), 3), "on": round(median(on), 3), "speedup": speedup}
    return times


def _verdicts(modes: Sequence[Pair], exact: accuracy.Logits) -> Iterator[dict[str, Any]]:
    """Of a model's modes that have not been reported, once each has its control."""
    for pair, other in zip(modes, reversed(modes), strict=True):
        if pair.results and other.logits:
            outputs = accuracy.judge(exact, control=other.logits["off"], **pair.logits)
            yield {"model": pair.model.label, "mode": pair.mode, "outputs": outputs, **pair.results}
            pair.results = {}
