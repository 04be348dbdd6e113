"""The command line of a benchmark that times whole layers."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmark import results, runner


def run(
    parser: argparse.ArgumentParser,
    arguments: list[str] | None,
    models: Sequence[Any],
    method: ModuleType,
    blocks: int,
    table: Callable[[list[dict[str, Any]]], str],
) -> None:
    parser.add_argument("--filter", default="", metavar="TEXT", help="only models whose name contains this")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options, start = parser.parse_args(arguments), time.monotonic()
    chosen = [model for model in models if options.filter.lower() in model.label.lower()]
    if not chosen:
        parser.error(f"no model matches: there are {'; '.join(model.label for model in models)}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output must be a file in a folder that exists, got {options.output}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    cases, failures = runner.run(chosen, method, blocks, jobs=len(chosen))
    if options.output and cases:
        results.save(options.output, results.describe_run(options.commit, start), cases)
    print(table(cases))
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))
