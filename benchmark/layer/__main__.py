"""Time a decoder layer without its attention, as each engine runs it and with our kernels."""

import argparse
import time
from pathlib import Path

import torch

from benchmark import results, runner
from benchmark.layer import measure
from benchmark.layer.columns import COLUMNS
from benchmark.layer.models import MODELS

BLOCKS = 15


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.layer", description=__doc__)
    parser.add_argument("--filter", default="", metavar="TEXT", help="only models whose name contains this")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options, start = parser.parse_args(arguments), time.monotonic()
    models = [model for model in MODELS if options.filter.lower() in model.label.lower()]
    if not models:
        parser.error(f"no model matches: there are {'; '.join(model.label for model in MODELS)}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output must be a file in a folder that exists, got {options.output}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    cases, failures = runner.run(models, measure, BLOCKS, jobs=len(models))
    if options.output and cases:
        results.save(options.output, results.describe_run(options.commit, start), cases)
    print(f"{'µs a layer':<16}{'tokens':>7}" + "".join(f"{name:>25}" for name in COLUMNS))
    for case in cases:
        times = (f"{case['layer'][name][0]:.1f}" if name in case["layer"] else "" for name in COLUMNS)
        print(f"{case['label']:<16}{case['tokens']:>7}" + "".join(f"{each:>25}" for each in times))
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
