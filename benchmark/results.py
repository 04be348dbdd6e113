"""The results file, and the ratios that are read from it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmark.workload import MAX_DECODE_TOKENS, NOT_PEERS, OURS

CURRENT = Path(__file__).with_name("results.json")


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
    host: dict[str, list[float]]
    gemms: dict[str, list[float]] | None = None

    def times(self, measure: str = "gpu") -> dict[str, float]:
        """Medians. `"gpu"` is the headline: a warm L2 at decode sizes, and a cold one above."""
        if measure == "gpu":
            measure = "warm" if self.tokens <= MAX_DECODE_TOKENS else "cold"
        return {name: time for name, (time, _) in (getattr(self, measure) or {}).items()}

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


def save(path: Path, run: dict[str, Any], cases: list[dict[str, Any]]) -> None:
    """One line a case, written whole or not at all."""
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(f'{{"run":{json.dumps(run)},\n"cases":[\n{lines}\n]}}\n', encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> tuple[dict[str, Any], list[Case]]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return stored["run"], [Case(**case) for case in stored["cases"]]
