"""How the report writes tables and figures."""

from collections.abc import Iterable, Sequence
from typing import Any


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if len(lines) > 2 else "None."


def microseconds(time: float) -> str:
    return f"{time:.2f}" if time < 10 else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def ratio(value: float) -> str:
    return f"**{value:.2f}×**" if round(value, 2) < 1 else f"{value:.2f}×"


def provenance(runs: dict[str, dict[str, Any]]) -> str:
    """A line for each run, with the results that it gave."""
    lines: dict[str, list[str]] = {}
    for name, run in runs.items():
        versions = ", ".join(" ".join(pair) for pair in run["versions"].items() if pair[1] != "missing")
        line = f"an {run['device']}, on {run['date']}, at commit `{run['commit']}`. CUDA {run['cuda']}, {versions}."
        lines.setdefault(line, []).append(name)
    return "\n".join(f"- {', '.join(names)}: {line}" for line, names in lines.items())
