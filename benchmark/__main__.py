"""Time every op beside its peers, and print each case's ratio to the fastest one."""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmark import measure, results, runner
from benchmark.suites import BY_MODEL, SUITES
from benchmark.workload import COPY, OURS, Workload


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog="python -m benchmark", description=__doc__)
    options.add_argument("--suite", nargs="+", choices=SUITES | BY_MODEL, help="only these ops, or the models")
    options.add_argument("--filter", default="", metavar="TEXT", help="only workloads whose label contains this")
    options.add_argument("--tokens", nargs="+", type=int, help="only these of each workload's token counts")
    options.add_argument("--quick", action="store_true", help="a few workloads of each op, at two sizes")
    options.add_argument("--list", action="store_true", help="list the selected cases, and time nothing")
    options.add_argument("--output", type=Path, metavar="PATH", help="a JSON file, or a folder for one file an op")
    options.add_argument("--commit", help="the commit to record, outside a git checkout")
    options.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    return options


def select(options: argparse.Namespace) -> list[Workload]:
    selected = []
    for suite in options.suite or SUITES:
        for workload in (SUITES | BY_MODEL)[suite].workloads:
            tokens = tuple(count for count in workload.tokens if not options.tokens or count in options.tokens)
            if options.quick:
                tokens = tuple(count for count in tokens if count in (tokens[0], 4096))
            representative = workload.between_gemms or workload.quick or options.filter or not options.quick
            if tokens and representative and options.filter.lower() in workload.label.lower():
                selected.append(replace(workload, tokens=tokens))
    return selected


def print_table(cases: list[results.Case]) -> None:
    print(f"{'case':<56}{'tokens':>7}{'µs':>9}{'copy':>9}{'peer':>9}{'ratio':>7}  fastest peer")
    for case in cases:
        times, peer = case.times(), case.fastest_peer()
        figures = "".join(f"{times[name]:>9.2f}" for name in (OURS, COPY, peer))
        print(f"{case.suite + ' ' + case.label:<56}{case.tokens:>7}{figures}{case.speedup():>7.2f}  {peer}")
    for line in sorted({f"{name}: {reason}" for case in cases for name, reason in case.left_out.items()}):
        print(f"left out of some cases: {line}")


def main(arguments: list[str] | None = None) -> None:
    command = parser()
    options = command.parse_args(arguments)
    workloads = select(options)
    if not workloads:
        command.error("no case matches: --list alone shows them all")
    if options.list:
        for workload in workloads:
            print(workload.suite, workload.label, list(workload.tokens))
        return
    if options.jobs < 1:
        command.error(f"--jobs must be at least 1, got {options.jobs}")
    if options.output and not options.output.parent.is_dir():
        command.error(f"--output must be a folder, or a file in one that exists, got {options.output}")
    if not torch.cuda.is_available():
        command.error("the benchmark needs a CUDA device")
    start = time.monotonic()
    cases, failures = runner.run(workloads, measure, blocks=5 if options.quick else 9, jobs=options.jobs)
    if options.output and cases:
        results.save(options.output, results.describe_run(options.commit, start), cases)
    print_table([results.Case(**case) for case in cases])
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
