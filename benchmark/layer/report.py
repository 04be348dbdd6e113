"""The layer's tables."""

from collections.abc import Sequence
from typing import Any

from benchmark.layer.columns import FREE, PARTS, PROJECTIONS, SGLANG, VLLM
from benchmark.markdown import microseconds, ratio, table
from benchmark.workload import OURS, WITHOUT_PDL

Cases = Sequence[dict[str, Any]]

TITLES = {
    SGLANG: "vLLM ÷ SGLang",
    OURS: "vLLM ÷ our ops",
    WITHOUT_PDL: "vLLM ÷ our ops with `pdl=False`",
    PROJECTIONS: "vLLM ÷ our projections",
    FREE: "vLLM ÷ no prologue or gate",
}


def layers(cases: Cases) -> str:
    rows = []
    for case in cases:
        times = {name: median for name, (median, _) in case["layer"].items()}
        ratios = [ratio(times[VLLM] / times[name]) if name in times else "" for name in TITLES]
        rows.append([case["label"], case["tokens"], microseconds(times[VLLM]), *ratios])
    return table(["Layer", "Tokens", "vLLM, µs", *TITLES.values()], rows)


def projections(cases: Cases) -> str:
    def cell(part: dict[str, list[float]]) -> str:
        return f"{microseconds(part[PROJECTIONS][0])}, {ratio(part[OURS][0] / part[PROJECTIONS][0])}"

    rows = [[case["label"], case["tokens"], *(cell(case[part]) for part in PARTS)] for case in cases if "qkv" in case]
    return table(["Layer", "Tokens", *PARTS.values()], rows)
