"""The live engines' tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmark.markdown import ratio, table

Case = dict[str, Any]

HEADINGS = {
    "graph": "Decode GPU time, off ÷ on, by batch",
    "step": "Decode wall time, off ÷ on, by batch",
    "prefill": "Prefill wall time, off ÷ on, by tokens",
    "mixed": "Mixed step's wall time, off ÷ on, by tokens",
}


def failures(case: Case) -> list[str]:
    if "failure" in case:
        return [case["failure"]]
    verdicts = {
        "the outputs are further from FP32 than the engine's own": case["outputs"]["passes"],
        "the comparison did not find a planted fault": case["outputs"]["finds_the_fault"],
    }
    return [f"{message}: {case['outputs']['from_fp32']}" for message, is_good in verdicts.items() if not is_good]


def title(case: Case) -> str:
    name, *options = case["model"].split(",")
    words = {"fp8": "FP8 weights", "block8": "block FP8 weights", "kv8": "FP8 cache", "noise": "off against off"}
    details = [words.get(option, f"{option.partition('=')[2]} layers") for option in options]
    return ", ".join([name, *details])


def speedups(cases: Sequence[Case], kinds: Iterable[str] = HEADINGS) -> str:
    """A table for each kind of measure. The figure after ± is half the interquartile range of the ratios."""
    tables = [measures(cases, HEADINGS[kind], kind) for kind in kinds]
    return "\n\n".join(each for each in tables if each != "None.")


def measures(cases: Sequence[Case], heading: str, *kinds: str) -> str:
    timed = {name for case in cases for name in case["times"] if name.split()[0] in kinds}
    names = sorted(timed, key=lambda name: (kinds.index(name.split()[0]), int(name.split()[1])))
    rows = []
    for case in cases:
        if any(name in case["times"] for name in names):
            label = title(case) + (", eager" if case["mode"] == "eager" else "")
            rows.append([label, *(_cell(case["times"].get(name)) for name in names)])
    return table([heading, *(name.removeprefix(f"{kinds[0]} ") for name in names)], rows)


def outputs(cases: Sequence[Case]) -> str:
    rows = []
    for case in cases:
        from_fp32, from_off = case["outputs"]["from_fp32"], case["outputs"]["from_off"]
        figures = [*from_fp32.values(), *from_off.values()]
        rows.append([f"{title(case)}, {case['mode']}", *(f"{mean:.3f} ({worst:.2f})" for mean, worst in figures)])
    return table(["From FP32", "Off", "Control", "On", "Planted fault", "Control from off", "On from off"], rows)


def _cell(times: dict[str, Any] | None) -> str:
    if times is None:
        return ""
    speedup, spread = times["speedup"]
    return f"{ratio(speedup)} ± {spread / 2:.2f}" if spread >= 0.01 else ratio(speedup)
