"""The chains' table."""

from collections.abc import Sequence
from typing import Any

from benchmark.chains.columns import LIMIT, NOT_CONSTANT, OURS, UNQUANTIZED
from benchmark.markdown import microseconds, ratio, table

OUR_COLUMNS = (OURS, NOT_CONSTANT, UNQUANTIZED)


def chains(cases: Sequence[dict[str, Any]]) -> str:
    rows = []
    for case in cases:
        times = {name: median for name, (median, _) in case["layer"].items()}
        peers = [name for name in times if name not in (*OUR_COLUMNS, LIMIT)]
        best = min((times[name] for name in peers), default=None)
        ratios = [ratio(best / times[name]) if best and name in times else "" for name in OUR_COLUMNS]
        theirs = ", ".join(f"{microseconds(times[name])} ({name})" for name in peers) or "not installed"
        share = f"{times[LIMIT] / times[OURS]:.0%}"
        rows.append([case["label"], case["tokens"], microseconds(times[OURS]), share, theirs, *ratios])
    titles = ["Best peer ÷ ours", "The same, without `constant_weights`", "The same, with 16-bit `x`"]
    return table(["Layer", "Tokens", "Ours, µs", "Limit ÷ ours", "Peers, µs", *titles], rows)
