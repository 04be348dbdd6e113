"""Time an engine's start with the plugin off and on: its imports, its weights, its compiling and its CUDA graphs."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmark import results
from benchmark.engines.models import Model
from benchmark.engines.worker import Worker


def start(options: argparse.Namespace, side: str) -> dict[str, Any]:
    (folder := options.folder / side).mkdir(parents=True, exist_ok=True)
    is_cold, began = not any(folder.iterdir()), time.monotonic()
    with closing(Worker(options.engine, side == "on", folder / "engine.log", folder)) as worker:
        worker.load(options.model, options.eager, options.arguments).result()
        seconds = round(time.monotonic() - began, 2)
        worker.call("logits")  # which would compile any kernel that the start has not
        served = sum(calls.served for calls in worker.call("plugin_report").calls.values())
        return {"cold": is_cold, "seconds": seconds, "served": served, "imports_dsl": worker.call("imports_dsl")}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.engines.start", description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("model", type=Model.parse, help="as in benchmark.engines")
    parser.add_argument("--folder", type=Path, required=True, help="for the engine's own cache, and its logs")
    parser.add_argument("--starts", type=int, default=3, help="in each, both engines start side by side")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--arguments", type=json.loads, default={}, metavar="JSON", help="more of the engine's own")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options, began, cases, sides = parser.parse_args(arguments), time.monotonic(), [], ("off", "on")
    for _ in range(options.starts):
        with ThreadPoolExecutor(len(sides)) as threads:
            outcomes = dict(zip(sides, threads.map(partial(start, options), sides), strict=True))
        cases.append({"model": options.model.label, "eager": options.eager, **outcomes})
        print(cases[-1])
        if options.output:
            run = results.describe_run(options.commit, began) | {"arguments": options.arguments}
            results.save(options.output, run, cases)


if __name__ == "__main__":
    main()
