"""Time a decode layer in BF16 and FP8, as our projections and as the GEMMs that the engines run."""

import argparse
import time
from pathlib import Path

import torch

from benchmark import results, runner
from benchmark.chains import measure, report
from benchmark.chains.layers import LAYERS

BLOCKS = 11


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.chains", description=__doc__)
    parser.add_argument("--filter", default="", metavar="TEXT", help="only layers whose label contains this")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options, start = parser.parse_args(arguments), time.monotonic()
    layers = [layer for layer in LAYERS if options.filter.lower() in layer.label.lower()]
    if not layers:
        parser.error(f"no layer matches: there are {'; '.join(layer.label for layer in LAYERS)}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output must be a file in a folder that exists, got {options.output}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    cases, failures = runner.run(layers, measure, BLOCKS, jobs=len(layers))
    if options.output and cases:
        results.save(options.output, results.describe_run(options.commit, start), cases)
    print(report.chains(cases))
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
