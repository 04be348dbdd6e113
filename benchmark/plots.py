"""Time and bandwidth against tokens, for one workload of each op."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmark.results import Case
from benchmark.workload import COPY, EMPTY, OURS

STYLES: dict[str, dict[str, Any]] = {
    OURS: {"color": "crimson", "linewidth": 2.2, "marker": "o", "markersize": 4, "zorder": 3},
    COPY: {"color": "black", "linestyle": "--", "linewidth": 1},
    EMPTY: {"color": "grey", "linestyle": ":"},
}
PEER_COLORS = ("tab:blue", "tab:green", "tab:orange", "tab:purple", "tab:cyan", "tab:brown", "tab:olive", "tab:pink")


def draw(cases: Sequence[Case], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    time_axes, bandwidth_axes = figure.subplots(1, 2)
    tokens, colors = [case.tokens for case in cases], iter(PEER_COLORS)
    for name in cases[0].times():
        style = STYLES.get(name) or {"color": next(colors), "linewidth": 1.2, "marker": "."}
        times = [case.times().get(name, float("nan")) for case in cases]
        time_axes.plot(tokens, times, label=name, **style)
        if name != EMPTY:
            bandwidth_axes.plot(
                tokens, [case.bytes / time / 1e3 for case, time in zip(cases, times, strict=True)], **style
            )
    time_axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="µs (lower is better)")
    bandwidth_axes.set(xscale="log", xlabel="tokens", ylabel="GB/s (higher is better)")
    figure.suptitle(f"{cases[0].suite}: {cases[0].label}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
