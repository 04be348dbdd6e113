"""The chains' table."""

from collections.abc import Sequence
from typing import Any

from benchmark.chains.columns import NOT_CONSTANT, OURS, UNQUANTIZED
from benchmark.markdown import microseconds, ratio, table

OUR_COLUMNS = (OURS, NOT_CONSTANT, UNQUANTIZED)


def chains(cases: Sequence[dict[str, Any]]) -> str:
    rows = []
    for case in cases:
        times = {name: median for name, (median, _) in case["layer"].items()}
        peer = next((name for name in times if name not in OUR_COLUMNS), None)
        ratios = [ratio(times[peer] / times[name]) if peer and name in times else "" for name in OUR_COLUMNS]
        rate = f"{case['bytes'] / times[OURS] / 1e6:.2f}"
        theirs = f"{microseconds(times[peer])} ({peer})" if peer else "not installed"
        rows.append([case["label"], case["tokens"], microseconds(times[OURS]), rate, theirs, *ratios])
    titles = ["Peer ÷ ours", "The same, without `constant_weights`", "The same, with 16-bit `x`"]
    return table(["Layer", "Tokens", "Ours, µs", "TB/s of weights", "Peer, µs", *titles], rows)
