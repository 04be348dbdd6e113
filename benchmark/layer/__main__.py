"""Time a decoder layer without its attention, as each engine runs it and with our kernels."""

import argparse
from typing import Any

from benchmark.layer import command, measure
from benchmark.layer.columns import COLUMNS
from benchmark.layer.models import MODELS

BLOCKS = 15


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.layer", description=__doc__)
    command.run(parser, arguments, MODELS, measure, BLOCKS, _table)


def _table(cases: list[dict[str, Any]]) -> str:
    lines = [f"{'µs a layer':<16}{'tokens':>7}" + "".join(f"{name:>25}" for name in COLUMNS)]
    for case in cases:
        times = (f"{case['layer'][name][0]:.1f}" if name in case["layer"] else "" for name in COLUMNS)
        lines.append(f"{case['label']:<16}{case['tokens']:>7}" + "".join(f"{each:>25}" for each in times))
    return "\n".join(lines)


if __name__ == "__main__":
    main()
