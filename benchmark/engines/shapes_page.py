"""The tables of `benchmark.shapes`, from its stored results."""

from statistics import geometric_mean
from typing import Any

from benchmark import results
from benchmark.markdown import ratio, table

TOKENS = ("1", "8", "16", "32", "64", "128")
EPILOGUES = {"prologue": "QKV", "gate": "Gate and up", "plain": "Plain"}
# Whether the weight is FP8, and the place of the projection among a case's times.
FORMS = {"BF16, constant": (False, 1), "BF16": (False, 2), "FP8, constant": (True, 1)}


def tables() -> str:
    runs = results.engine_runs("shapes-*")
    return "\n\n".join(table([f"{run['run']['device']}, by tokens", *TOKENS], _rows(run["cases"])) for run in runs)


def _rows(cases: list[dict[str, Any]]) -> list[list[str]]:
    rows = []
    for form, (is_fp8, place) in FORMS.items():
        for epilogue, title in EPILOGUES.items():
            group = [case["times"] for case in cases if (case["is_fp8"], case["epilogue"]) == (is_fp8, epilogue)]
            cells = [_cell([times.get(tokens, []) for times in group], place) for tokens in TOKENS]
            rows.append([f"{form}: {title}", *cells])
    return rows


def _cell(shapes: list[list[float]], place: int) -> str:
    ratios = [times[0] / times[place] for times in shapes if place < len(times)]
    return f"{ratio(geometric_mean(ratios))} ({ratio(min(ratios))})" if ratios else ""
