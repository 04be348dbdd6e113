"""Write the manual's pages on performance, their plots and the README's tables from benchmark/results/."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from benchmark import groups, plots, results
from benchmark.chains import report as chains_report
from benchmark.engines import page as engines
from benchmark.layer import report as layer_report
from benchmark.markdown import microseconds, provenance, ratio, table
from benchmark.results import Case, mean_speedup
from benchmark.suites import SUITES
from benchmark.workload import COMPILED, COPY, HUGE, OURS, WITHOUT_PDL

ROOT = Path(__file__).parents[1]
# Each is the template of the page at the same place under docs/.
TEMPLATES = Path(__file__).with_name("pages")
NOTICE = "<!-- Written by `python -m benchmark.report` from benchmark/pages/{} and benchmark/results/. -->\n"
README_TABLE = re.compile(r"(<!-- (\w+) -->\n).*?(?=\n<!-- /\2 -->)", re.DOTALL)


def kernels(cases: Sequence[Case]) -> str:
    """A few ops by themselves, for the README."""
    rows = []
    for title, label, sizes in [
        ("RoPE, Llama-3.1-8B", groups.LLAMA, (1, 16384)),
        ("Norm + RoPE + cache, Qwen3-8B", groups.QWEN, (1, 16384)),
        ("MLA prologue, DeepSeek-V3.2 at TP8", "Q in place, norm, v3.2, 16 heads", (1, 16384)),
        ("Vision RoPE, Kimi K3", "MoonViT 12x128, in place, positions", (256, 16384)),
        ("`silu_and_mul`, width 28672", "silu_and_mul 28672", (1, 16384)),
        ("`silu_and_mul` to FP8, width 18432", "SiLU to FP8/128, columns, 18432", (1, 16384)),
    ]:
        for case in (case for case in groups.named(cases, label) if case.tokens in sizes):
            fastest = f"{ratio(case.speedup())} ({case.fastest_peer()})"
            rows.append(
                [title, case.tokens, microseconds(case.times()[OURS]), ratio(case.speedup(over=COMPILED)), fastest]
            )
    return table(["Op", "Tokens", "Our time, µs", "torch.compile's time ÷ ours", "Fastest peer's time ÷ ours"], rows)


def summary(cases: Sequence[Case]) -> str:
    rows = []
    for name, belongs in groups.GROUPS.items():
        if not (group := list(filter(belongs, cases))):
            continue
        spans = [
            (mean_speedup(group, each), min(case.speedup(each) for case in group)) for each in ("gpu", "warm", "cold")
        ]
        rows.append([name, len(group), *(f"{ratio(mean)} ({ratio(worst)})" for mean, worst in spans)])
    return table(["Group", "Cases", "Fastest peer ÷ ours", "The same, warm L2", "The same, cold L2"], rows)


def losses(cases: Sequence[Case]) -> str:
    rows = []
    for measure in ("warm", "cold"):
        for case in cases:
            if case.speedup(measure) < groups.NOISE:
                times, peer = case.times(measure), case.fastest_peer(measure)
                figures = [
                    microseconds(times[OURS]),
                    f"{microseconds(times[peer])} ({peer})",
                    ratio(case.speedup(measure)),
                ]
                rows.append([case.suite, case.label, case.tokens, measure, *figures])
    return table(["Suite", "Case", "Tokens", "L2", "Ours", "Fastest peer", "Peer ÷ ours"], rows)


def below_copy(cases: Sequence[Case]) -> str:
    rows = [
        [case.suite, case.label, case.tokens, f"{case.speedup(over=COPY):.1%}", ratio(case.speedup())]
        for case in groups.below_copy(cases)
    ]
    return table(["Suite", "Case", "Tokens", "Copy ÷ ours", "Fastest peer ÷ ours"], rows)


def fp4_against_copy(cases: Sequence[Case]) -> str:
    rows = []
    for label, group in groupby(filter(groups.labelled("SiLU to FP4"), cases), lambda case: case.label):
        rows.append([label, *(f"{case.speedup(over=COPY):.0%}" for case in group if case.tokens >= 1024)])
    return table(["Tokens", 1024, 4096, 16384], rows)


def timed_suites(cases: Sequence[Case]) -> dict[str, str]:
    return {suite: SUITES[suite].title for suite in dict.fromkeys(case.suite for case in cases)}


def between_gemms(cases: Sequence[Case]) -> str:
    rows = []
    for case in cases:
        if case.gemms:
            times, peer, excess = case.times("gemms"), case.fastest_peer("gemms"), groups.gemm_excess(case)
            ours = f"{microseconds(times[OURS])} ± {case.gemms[OURS][1] / 2:.2f}"
            others = [microseconds(times[WITHOUT_PDL]), f"{microseconds(times[peer])} ({peer})"]
            rows.append(
                [
                    case.suite,
                    case.label,
                    case.tokens,
                    ours,
                    *others,
                    f"**+{excess:.2f}**" if excess > 0 else f"{excess:.2f}",
                ]
            )
    return table(["Suite", "Case", "Tokens", "Ours", "With `pdl=False`", "Best peer", "Ours less the peer"], rows)


def replays(cases: Sequence[Case]) -> str:
    rows = []
    for suite, title in timed_suites(cases).items():
        smallest = [
            next(group)
            for _, group in groupby((case for case in cases if case.suite == suite), lambda case: case.label)
        ]
        names = dict.fromkeys(name for case in smallest for name in case.replay)
        medians = {name: results.median_time(smallest, "replay", name) for name in names}
        ours = medians.pop(OURS)
        rows.append([title, f"{ours:.1f}", ", ".join(f"{name} {time:.1f}" for name, time in medians.items())])
    return table(["Suite", "Ours", "Peers"], rows)


def host_calls(host: dict[str, Any]) -> str:
    titles, rows = groups.HOST_CALLS, []
    for suite, calls in host["calls"].items():
        for name in sorted(calls, key=lambda name: (suite, name) not in titles):
            rows.append(
                [
                    SUITES[suite].title,
                    titles.get((suite, name), name),
                    *(f"{time:.1f}" for time, _ in calls[name].values()),
                ]
            )
    return table(["Op", "Call", *host["calls"]["rope"][OURS]], rows)


def starts(host: dict[str, Any]) -> str:
    rows = []
    for kind, title in (("cold", "Empty"), ("cached", "Filled by an earlier process")):
        seconds = host["starts"][kind]
        rows.append([title, f"{seconds['first_result']:.2f}", f"{seconds['torch']:.2f}", f"{seconds['prepare']:.3f}"])
    return table(
        ["Disk cache", "To the first result", "Of which torch and CUDA start", "`prepare` with no table"], rows
    )


def decode_steps(decode: dict[str, Any]) -> str:
    rows = []
    for row in decode["variants"]:
        (time, spread), speedup = row["ms"], f"{row['speedup']:.3f}×" if "speedup" in row else ""
        rows.append([row["model"], row["variant"], f"{time:.3f} ± {spread / 2:.3f}", row["launches"], speedup])
    return table(["Model", "Variant", "ms a step", "Launches", "Stock ÷ variant"], rows)


def scaling(cases: Sequence[Case]) -> str:
    rows = []
    for huge in (case for case in cases if case.tokens == HUGE):
        (usual,) = groups.named(cases, huge.label, 16384, 16384)
        rows.append(
            [huge.suite, huge.label, *(f"{1e3 * case.times()[OURS] / case.tokens:.2f}" for case in (usual, huge))]
        )
    return table(["Suite", "Case", "16384 tokens", f"{HUGE} tokens"], rows)


def every_case(cases: Sequence[Case]) -> str:
    sections = []
    for suite, title in timed_suites(cases).items():
        members = [case for case in cases if case.suite == suite and case.tokens != HUGE]
        rows = []
        for label, group in groupby(members, lambda case: case.label):
            sized = list(group)
            cells = [f"{microseconds(case.times()[OURS])}, {ratio(case.speedup())}" for case in sized]
            rows.append([label, *cells, ", ".join(dict.fromkeys(case.fastest_peer() for case in sized))])
        header = ["Tokens", *dict.fromkeys(case.tokens for case in members), "Fastest peers"]
        sections.append(f"## {title}\n\n![{SUITES[suite].plotted}](../plots/{suite}.png)\n\n{table(header, rows)}")
    return "\n\n".join(sections)


def fields(runs: dict[str, dict[str, Any]], cases: Sequence[Case]) -> dict[str, object]:
    """What the templates take from the kernels' results."""
    layer, chains, host, decode = (
        results.read(results.CURRENT, name) for name in ("layer", "chains", "host", "decode")
    )
    left_out = {(case.suite, case.label, *reason): None for case in cases for reason in case.left_out.items()}
    return {
        "runs": provenance({"layer": layer["run"], **runs, "host": host["run"]}),
        "layers": layer_report.layers(layer["cases"]),
        "projections": layer_report.projections(layer["cases"]),
        "chains": chains_report.chains(chains["cases"]),
        "chains_run": provenance({"chains": chains["run"]}),
        "cases": len(cases),
        "summary": summary(cases),
        "losses": losses(cases),
        "below_copy": below_copy(cases),
        "fp4": fp4_against_copy(cases),
        "gemms": between_gemms(cases),
        "host": host_calls(host),
        "many_calls": host["many_calls"]["calls"],
        "growth": f"{host['many_calls']['growth_kib']:.0f}",
        "slowest": f"{host['many_calls']['slowest_ms']:.2f}",
        "starts": starts(host),
        "decode": decode_steps(decode),
        "decode_device": decode["run"]["device"],
        "decode_versions": " and ".join(f"{name} {version}" for name, version in decode["run"]["versions"].items()),
        "replay": replays(cases),
        "scaling": scaling(cases),
        "every_case": every_case(cases),
        "left_out": table(["Suite", "Case", "Peer", "Why"], left_out),
    }


def documents() -> dict[Path, str]:
    runs, cases = results.load(results.CURRENT)
    tables = {"engines": engines.headline(), "kernels": kernels(cases)}
    readme = README_TABLE.sub(
        lambda match: match[1] + tables[match[2]], (ROOT / "README.md").read_text(encoding="utf-8")
    )
    written, values = {ROOT / "README.md": readme}, {**fields(runs, cases), **engines.fields()}
    for path in sorted(TEMPLATES.rglob("*.md")):
        name, template = path.relative_to(TEMPLATES), Template(path.read_text(encoding="utf-8"))
        written[ROOT / "docs" / name] = NOTICE.format(name) + template.substitute(values)
    return written


def main() -> None:
    try:
        written = documents()
    except (KeyError, ValueError) as error:
        raise SystemExit(
            f"{results.CURRENT} must hold a whole run of each op with every peer installed: {error!r}"
        ) from error
    for path, text in written.items():
        path.write_text(text, encoding="utf-8")
    _, cases = results.load(results.CURRENT)
    for suite in timed_suites(cases):
        plots.draw(groups.named(cases, SUITES[suite].plotted, high=16384), ROOT / "docs" / "plots" / f"{suite}.png")


if __name__ == "__main__":
    main()
