"""Write docs/performance.md, its plots and the README's headline from benchmark/results/."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from benchmark import plots, results, targets
from benchmark.results import Case, mean_speedup
from benchmark.workload import COPY, HUGE, OURS, WITHOUT_PDL

ROOT = Path(__file__).parents[1]
HEADLINE = re.compile(r"(?<=<!-- headline -->\n).*(?=\n<!-- /headline -->)", re.DOTALL)
TITLES = {
    "rope": "RoPE",
    "vision": "Vision RoPE",
    "tail": "Tail RoPE",
    "activation": "Activations",
    "fused": "Fused",
    "quantized": "Quantized",
    "latent": "MLA prologue",
}


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if len(lines) > 2 else "None."


def microseconds(time: float) -> str:
    return f"{time:.2f}" if time < 10 else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def ratio(value: float) -> str:
    return f"**{value:.2f}×**" if round(value, 2) < 1 else f"{value:.2f}×"


def headline(cases: Sequence[Case]) -> str:
    rows = []
    for title, label, sizes in [
        ("RoPE, Llama-3.1-8B", targets.LLAMA, (1, 16384)),
        ("Norm + RoPE + cache, Qwen3-8B", targets.QWEN, (1, 16384)),
        ("Vision RoPE, Kimi K3", "MoonViT 12x128, in place, positions", (256, 16384)),
        ("Tail RoPE, DeepSeek-V4.1", "query TP1 64x512, compressed", (1, 16384)),
        ("`silu_and_mul`, width 28672", "silu_and_mul 28672", (1, 16384)),
        ("`situ_and_mul`, width 3072", "situ_and_mul 3072", (1, 16384)),
        ("`silu_and_mul` to FP8, width 18432", "SiLU to FP8/128, columns, 18432", (1, 16384)),
        ("The same for 32 masked experts, width 2048", "masked SiLU to FP8/128, 32x512x2048", (1, 16384)),
    ]:
        for case in (case for case in targets.named(cases, label) if case.tokens in sizes):
            vllm = ratio(case.speedup(over="vLLM")) if "vLLM" in case.warm else ""
            fastest = f"{ratio(case.speedup())} ({case.fastest_peer()})"
            rows.append([title, case.tokens, microseconds(case.times()[OURS]), vllm, fastest])
    return table(["Op", "Tokens", "µs", "Against vLLM", "Against the fastest peer"], rows)


def summary(cases: Sequence[Case]) -> str:
    rows = []
    for name, (belongs, _) in targets.GROUPS.items():
        if not (group := list(filter(belongs, cases))):
            continue
        spans = [
            (mean_speedup(group, each), min(case.speedup(each) for case in group)) for each in ("gpu", "warm", "cold")
        ]
        rows.append([name, len(group), *(f"{ratio(mean)} ({ratio(worst)})" for mean, worst in spans)])
    return table(["Group", "Cases", "Headline", "Warm L2", "Cold L2"], rows)


def losses(cases: Sequence[Case]) -> str:
    rows = []
    for measure in ("warm", "cold"):
        for case in cases:
            if case.speedup(measure) < targets.NOISE:
                times, peer = case.times(measure), case.fastest_peer(measure)
                figures = [
                    microseconds(times[OURS]),
                    f"{microseconds(times[peer])} ({peer})",
                    ratio(case.speedup(measure)),
                ]
                rows.append([case.suite, case.label, case.tokens, measure, *figures])
    return table(["Suite", "Case", "Tokens", "L2", "Ours", "Fastest peer", "Ratio"], rows)


def below_copy(cases: Sequence[Case]) -> str:
    rows = [
        [case.suite, case.label, case.tokens, f"{case.speedup(over=COPY):.1%}", ratio(case.speedup())]
        for case in targets.below_copy(cases)
    ]
    return table(["Suite", "Case", "Tokens", "Of a copy", "Against the fastest peer"], rows)


def quantized_against_copy(cases: Sequence[Case]) -> str:
    rows = []
    for label, group in groupby((case for case in cases if case.suite == "quantized"), lambda case: case.label):
        rows.append([label, *(f"{case.speedup(over=COPY):.0%}" for case in group if case.tokens >= 1024)])
    return (
        table(["Tokens", 1024, 4096, 16384], rows) if rows else "**This suite has no results, so no speed is claimed.**"
    )


def timed_suites(cases: Sequence[Case]) -> dict[str, str]:
    return {suite: TITLES[suite] for suite in dict.fromkeys(case.suite for case in cases)}


def between_gemms(cases: Sequence[Case]) -> str:
    rows = []
    for case in cases:
        if case.gemms:
            times, peer, excess = case.times("gemms"), case.fastest_peer("gemms"), targets.gemm_excess(case)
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
    return table(["Suite", "Case", "Tokens", "Ours", "With `pdl=False`", "Best peer", "Difference"], rows)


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
    titles = {(suite, ours): title for title, suite, ours, _ in targets.HOST_CALLS}
    rows = []
    for suite, calls in host["calls"].items():
        for name in sorted(calls, key=lambda name: (suite, name) not in titles):
            rows.append(
                [TITLES[suite], titles.get((suite, name), name), *(f"{time:.1f}" for time, _ in calls[name].values())]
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
    return table(["Model", "Variant", "ms a step", "Launches", "Against stock"], rows)


def provenance(runs: dict[str, dict[str, Any]]) -> str:
    """A line for each run, with the results that it gave."""
    lines: dict[str, list[str]] = {}
    for name, run in runs.items():
        versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
        line = f"an {run['device']}, on {run['date']}, at commit `{run['commit']}`. CUDA {run['cuda']}, {versions}."
        lines.setdefault(line, []).append(name)
    return "\n".join(f"- {', '.join(names)}: {line}" for line, names in lines.items())


def scaling(cases: Sequence[Case]) -> str:
    rows = []
    for huge in (case for case in cases if case.tokens == HUGE):
        (usual,) = targets.named(cases, huge.label, 16384, 16384)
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
        sections.append(f"### {title}\n\n![{plots.PLOTTED[suite]}](plots/{suite}.png)\n\n{table(header, rows)}")
    return "\n\n".join(sections)


def page(runs: dict[str, dict[str, Any]], cases: Sequence[Case], host: dict[str, Any], decode: dict[str, Any]) -> str:
    judged = [*targets.verdicts(cases), *targets.host_verdicts(host)]
    verdicts = [[each.target, each.measured, {True: "met", False: "**missed**", None: ""}[each.met]] for each in judged]
    left_out = {(case.suite, case.label, *reason): None for case in cases for reason in case.left_out.items()}
    return Template(Path(__file__).with_name("performance.template.md").read_text(encoding="utf-8")).substitute(
        runs=provenance(runs | {"host": host["run"]}),
        cases=len(cases),
        summary=summary(cases),
        targets=table(["Target", "Measured", ""], verdicts),
        losses=losses(cases),
        below_copy=below_copy(cases),
        quantized=quantized_against_copy(cases),
        gemms=between_gemms(cases),
        host=host_calls(host),
        many_calls=host["many_calls"]["calls"],
        growth=f"{host['many_calls']['growth_kib']:.0f}",
        slowest=f"{host['many_calls']['slowest_ms']:.2f}",
        starts=starts(host),
        decode=decode_steps(decode),
        decode_device=decode["run"]["device"],
        decode_versions=" and ".join(f"{name} {version}" for name, version in decode["run"]["versions"].items()),
        replay=replays(cases),
        scaling=scaling(cases),
        every_case=every_case(cases),
        left_out=table(["Suite", "Case", "Peer", "Why"], left_out),
    )


def documents() -> dict[Path, str]:
    runs, cases = results.load(results.CURRENT)
    readme = HEADLINE.sub(lambda _: headline(cases), (ROOT / "README.md").read_text(encoding="utf-8"))
    return {
        ROOT / "docs" / "performance.md": page(
            runs, cases, *(results.read(results.CURRENT, name) for name in ("host", "decode"))
        ),
        ROOT / "README.md": readme,
    }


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
        plots.draw(targets.named(cases, plots.PLOTTED[suite], high=16384), ROOT / "docs" / "plots" / f"{suite}.png")


if __name__ == "__main__":
    main()
