"""Time a live vLLM or SGLang with the plugin off and on, and judge its outputs against an FP32 model."""

import argparse
import importlib.util
import json
import tempfile
import time
from pathlib import Path

import torch
from tqdm import tqdm

from benchmark import results
from benchmark.engines import driver, measure, report
from benchmark.engines.models import MODELS, OPTIONS, Model

MAX_ROUNDS = 11  # each takes steps from the same requests


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmark.engines", description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    names = f"{', '.join(MODELS)} or a config.json, and after commas any of {OPTIONS}"
    parser.add_argument("models", nargs="*", default=["Qwen3-8B"], metavar="MODEL", help=names)
    parser.add_argument("--modes", nargs="+", choices=measure.MODES, default=measure.MODES)
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 8, 16, 32, 64, 128], metavar="N")
    parser.add_argument("--prefills", nargs="*", type=int, default=[16, 128, 1024, 4096], metavar="TOKENS")
    parser.add_argument("--mixed", action=argparse.BooleanOptionalAction, default=True, help="time a mixed step")
    parser.add_argument("--rounds", type=int, default=10, help="0 only judges the outputs")
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="a side's engines, for host-bound steps")
    parser.add_argument("--arguments", type=json.loads, default={}, metavar="JSON", help="more of the engine's own")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="for the engines' logs; by default a temporary one")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options = parser.parse_args(arguments)
    try:
        options.models = [Model.parse(text) for text in dict.fromkeys(options.models)]
    except ValueError as error:
        parser.error(str(error))
    if options.engine == "sglang" and any(model.fp8_weights == "block8" for model in options.models):
        parser.error("block8 is for vLLM, since SGLang takes blocks only from a checkpoint")
    for name, most in (("batches", driver.MAX_BATCH), ("prefills", driver.MAX_PROMPT)):
        if not all(0 < size <= most for size in getattr(options, name)):
            parser.error(f"--{name} must be from 1 to {most}, got {getattr(options, name)}")
    if options.rounds and not 4 <= options.rounds <= MAX_ROUNDS:
        parser.error(f"--rounds must be 0 or from 4 to {MAX_ROUNDS}, got {options.rounds}")
    if options.processes < 1:
        parser.error(f"--processes must be at least 1, got {options.processes}")
    if not isinstance(options.arguments, dict):
        parser.error(f"--arguments must be a JSON object, got {options.arguments!r}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output must be a file in a folder that exists, got {options.output}")
    if not (torch.cuda.is_available() and importlib.util.find_spec(options.engine)):
        parser.error(f"the benchmark needs a CUDA device, and {options.engine} installed")
    return options


def main(arguments: list[str] | None = None) -> None:
    options, start = parse(arguments), time.monotonic()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="engine-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    plan = measure.Plan(options.batches, options.prefills, options.mixed, options.rounds, options.processes)
    outcomes = measure.run(options.engine, options.models, options.modes, plan, options.arguments, logs)
    cases, failures = [], []
    for case in tqdm(outcomes, "engines", len(options.models) * len(set(options.modes)), mininterval=1):
        failures += [f"{case['model']}, {case['mode']}: {failure}" for failure in report.failures(case)]
        if "failure" not in case:
            cases.append(case)
        if options.output and cases:
            run = results.describe_run(options.commit, start) | {
                "engine": options.engine,
                "arguments": options.arguments,
            }
            results.save(options.output, run, cases)
    print(report.speedups(cases), report.outputs(cases), sep="\n\n")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
