"""Compile the kernels that models will need into a folder for ROPE_KERNELS_PREBUILT. It needs no GPU."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from tqdm.contrib.concurrent import process_map

import rope_kernels as rk
from rope_kernels.commands.model_ops import CACHES, DTYPES, Serving, model_ops
from rope_kernels.integrations.engines import forecast, settings
from rope_kernels.runtime import compiler, description, prebuilt
from rope_kernels.runtime.compiler import Architecture, Variant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several = partial(add, nargs="+")
    add("configs", nargs="*", metavar="CONFIG", help="a model's config.json, or its folder")
    add(
        "--out",
        type=lambda name: Path(name).expanduser(),
        required=True,
        metavar="FOLDER",
        help="the kernels that it has already are kept",
    )
    several("--arch", required=True, help="such as sm_90a or sm_100a")
    several("--sms", type=_count, default=[None], metavar="N", help="a GPU's SMs; by default 132 for sm_90a")
    several("--tp", type=_count, default=[1], metavar="N", help="ranks of tensor parallelism")
    several("--weights", choices=forecast.WEIGHTS, help="by default as the config says")
    several("--kv-cache", choices=CACHES, default=["auto"], help="by default as the config says")
    add("--dtype", choices=DTYPES, help="by default as the config says")
    add("--engine", nargs="*", choices=forecast.ENGINES, default=forecast.ENGINES, help="by default both plugins")
    several("--op", default=[], metavar="JSON", help="an op, as the error for a missing kernel gives it")
    add("--jobs", type=_count, default=len(os.sched_getaffinity(0)), metavar="N", help="processes that compile")


def main(options: argparse.Namespace) -> int:
    try:
        variants = list(dict.fromkeys(needed_variants(options)))
        if missing := [each for each in variants if not prebuilt.has(options.out, each.key)]:
            compiler.require_dsl()
            options.out.mkdir(parents=True, exist_ok=True)
            workers, prebuild = min(options.jobs, len(missing)), partial(compiler.prebuild, options.out)
            process_map(prebuild, missing, max_workers=workers, chunksize=1, desc="kernels")
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error
    print(f"{options.out} has all {len(variants)} kernels, of which {len(missing)} are new.")
    return 0


def needed_variants(options: argparse.Namespace) -> Iterator[Variant]:
    if not (options.configs or options.op):
        raise ValueError("there is nothing to build: name a CONFIG or an --op")
    named = [_restore(text) for text in options.op]
    launched = [Architecture.of_gpu(Architecture.named(name).number) for name in options.arch]
    for arch, sms in product(launched, options.sms):
        for op in named:
            yield from _variants(op, arch, sms)
        # As in the plugins, which have been timed on Hopper alone.
        projects = arch.name == "sm_90a" or settings.asks_for_projections()
        for config, tp_size, cache in product(options.configs, options.tp, options.kv_cache):
            serving = Serving(options.engine, tp_size, options.dtype, cache, options.weights, projects)
            for op in model_ops(config, serving):
                with suppress(rk.NotServedError):  # nor would it run there
                    yield from _variants(op, arch, sms)


def _variants(op: rk.Forward, arch: Architecture, sms: int | None) -> list[Variant]:
    variants = op._distinct_variants(arch, sms)
    for variant in variants:
        variant.require_supported()
    return variants


def _restore(text: str) -> rk.Forward:
    try:
        op = description.restore(text)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise ValueError(f"--op must be as the error for a missing kernel gives it, but {error}") from error
    if not isinstance(op, rk.Forward):
        raise ValueError(f"--op must be as the error for a missing kernel gives it, got {text}")
    return op


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text}")
    return int(text)
