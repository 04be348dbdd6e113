"""The tables of docs/models.md. Each engine's test fills its own, from real layers and the stored times."""

import os
import re
from importlib import metadata
from typing import NamedTuple

from benchmark import results
from benchmark.markdown import table
from benchmark.workload import OURS
from tests.integrations.engines.launches import Launches

PAGE = results.CURRENT.parents[1] / "docs" / "models.md"
WRITE = "ROPE_KERNELS_WRITE_DOCS"
SUITES = ("models", "mla")
FEW_TOKENS = 32
# The form of the attention's weights as each is usually served. Only the experts of Nemotron and gpt-oss are in FP4.
_FORMS = {"MiMo V2": "block", "Hy3": "static", "Qwen3.5": "block", "Qwen3-Next": "block"}
_FORMS |= dict.fromkeys(["Nemotron 3", "gpt-oss", "Gemma 4"])
GQA = [(model, form, fp8_cache) for model, form in _FORMS.items() for fp8_cache in (False, True)]


class Row(NamedTuple):
    """`before` and `after` count launches, and `workload` is the label of the benchmark's."""

    model: str
    precision: str
    fused: str
    before: int | None
    after: int | None
    workload: str | None


def precision(form, fp8_cache):
    return ", ".join("FP8" if is_fp8 else "BF16" for is_fp8 in (form, fp8_cache))


def count(step):
    step()  # whatever is made once
    with Launches() as launches:
        step()
    return len(launches.names)


def outcome(report):
    """What the report says of the model's attention layer. Token limits depend on the GPU and the real sizes."""
    names = [name for name in report.fused if "KV write" in report.fused[name]]
    if not names:
        return f"Nothing: {report.left['layer']}"
    text = re.sub(r" up to \d+ tokens", "", report.fused[names[0]])
    return re.sub(r", without the QKV projection \(.*\)", "", text[0].upper() + text[1:])


def gains(engine, workload):
    """Over the engine's own kernels: the range for a few tokens, and for more."""
    stored = [results.read(results.CURRENT, name) for name in SUITES if (results.CURRENT / f"{name}.json").exists()]
    cases = [results.Case(**case) for each in stored for case in each["cases"] if case["label"] == workload]
    ratios = {True: [], False: []}
    for case in cases:
        times = case.times()
        if theirs := [time for name, time in times.items() if name.startswith(engine)]:
            ratios[case.tokens <= FEW_TOKENS].append(min(theirs) / times[OURS])
    return [
        " to ".join(dict.fromkeys(f"{bound(each):.2f}×" for bound in (min, max))) if each else "not measured"
        for each in ratios.values()
    ]


def check(engine, releases, rows):
    """Hold the page to these rows, or write them there. It is for the oldest served release."""
    assert [row for row in rows if row.before is not None and row.after > row.before] == []
    if metadata.version(releases.package) != releases.tested[0]:
        return
    header = ["Model", "Weights, cache", "Fused", "Launches", f"Gain, 1 to {FEW_TOKENS} tokens", "Gain, more"]
    cells = [
        [*row[:3], "unchanged" if row.before is None else f"{row.before} → {row.after}", *gains(engine, row.workload)]
        for row in rows
    ]
    page = PAGE.read_text(encoding="utf-8")
    (old,) = re.findall(rf"## {engine}\n\n(?:\|.*\n)+", page)
    new = f"## {engine}\n\n{table(header, cells)}\n"
    if os.environ.get(WRITE):
        PAGE.write_text(page.replace(old, new), encoding="utf-8")
    else:
        assert old == new, f"run this test with {WRITE}=1"
