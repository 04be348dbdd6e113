"""The results, one file an op, and the ratios that are read from them."""

import json
import subprocess
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from benchmark import peers
from benchmark.suites import SUITES
from benchmark.workload import MAX_DECODE_TOKENS, NOT_PEERS, OURS

CURRENT = Path(__file__).with_name("results")
ENGINES = CURRENT / "engines"


@dataclass(frozen=True)
class Case:
    """Each measure maps a provider to its [median, interquartile range] in microseconds."""

    suite: str
    label: str
    tokens: int
    bytes: int
    left_out: dict[str, str]
    warm: dict[str, list[float]]
    cold: dict[str, list[float]]
    replay: dict[str, list[float]]
    gemms: dict[str, list[float]] | None = None

    def times(self, measure: str = "gpu") -> dict[str, float]:
        """Medians. `"gpu"` is the headline: a warm L2 at decode sizes, and a cold one above."""
        if measure == "gpu":
            measure = "warm" if self.tokens <= MAX_DECODE_TOKENS else "cold"
        return {name: figures[0] for name, figures in (getattr(self, measure) or {}).items()}

    def fastest_peer(self, measure: str = "gpu") -> str:
        times = self.times(measure)
        return min((name for name in times if name not in NOT_PEERS), key=times.__getitem__)

    def speedup(self, measure: str = "gpu", over: str | None = None) -> float:
        times = self.times(measure)
        return times[over or self.fastest_peer(measure)] / times[OURS]


def mean_speedup(cases: Iterable[Case], measure: str = "gpu") -> float:
    return geometric_mean(case.speedup(measure) for case in cases)


def median_time(cases: Iterable[Case], measure: str, provider: str) -> float:
    """Over the cases that have this provider, and 0 if none has."""
    return median([case.times(measure)[provider] for case in cases if provider in case.times(measure)] or [0.0])


def describe_run(commit: str | None, start: float) -> dict[str, Any]:
    """Where and when a run took place. `start` is on the monotonic clock."""
    return {
        "device": torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        "versions": peers.versions(),
        "commit": commit or _current_commit(),
        "date": date.today().isoformat(),
        "seconds": round(time.monotonic() - start),
    }


def _current_commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def save(path: Path, run: dict[str, Any], cases: list[dict[str, Any]]) -> None:
    """One line a case, written whole or not at all. A folder gets a file for each op that has cases."""
    if path.is_dir():
        for suite in dict.fromkeys(case["suite"] for case in cases):
            save(path / f"{suite}.json", run, [case for case in cases if case["suite"] == suite])
        return
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(f'{{"run":{json.dumps(run)},\n"cases":[\n{lines}\n]}}\n', encoding="utf-8")
    partial.replace(path)


def load(folder: Path) -> tuple[dict[str, dict[str, Any]], list[Case]]:
    """The run of each suite that has been timed, and all their cases."""
    stored = {suite: read(folder, suite) for suite in SUITES if (folder / f"{suite}.json").exists()}
    cases = [Case(**case) for each in stored.values() for case in each["cases"]]
    return {suite: each["run"] for suite, each in stored.items()}, cases


def read(folder: Path, name: str) -> Any:
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))


def engine_runs(pattern: str) -> list[dict[str, Any]]:
    """The stored engine results whose names match, in the order of those names."""
    return [read(ENGINES, path.stem) for path in sorted(ENGINES.glob(f"{pattern}.json"))]
