"""Checks each provider's output on one case, then takes the measures."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from benchmark import timing
from benchmark.timing import Timer, Work
from benchmark.workload import (
    COMPILED,
    COPY,
    EAGER,
    EMPTY,
    MAX_DECODE_TOKENS,
    OURS,
    WITHOUT_PDL,
    Buffers,
    Call,
    Provider,
    Workload,
    random,
    unwritten,
)

BYTES_PER_GRAPH = 600e6
MAX_LAUNCHES = 100
HIDDEN_SIZE = 4096
MAX_GEMM_TOKENS = 4096


class WrongResultError(Exception):
    pass


_REASONS = {
    ModuleNotFoundError: "missing",
    NotImplementedError: "not built for the case",
    WrongResultError: "wrong result",
}


def are_close(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> bool:
    """Each tensor as a whole, relative to its size."""
    pairs = ((got.float(), wanted.float()) for got, wanted in zip(outputs, expected, strict=True))
    return all(bool((got - wanted).norm() < tolerance * wanted.norm()) for got, wanted in pairs)


def warm_up(workload: Workload) -> None:
    """Let every provider compile. A prefill size goes first, since torch.compile tunes for the first it sees."""
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.automatic_dynamic_shapes = False
    for tokens in sorted({min(max(workload.tokens), 1024), min(workload.tokens)}, reverse=True):
        valid_providers(workload, workload.providers(), tokens, "cuda")
    if workload.between_gemms:
        replace(workload, pdl=False).op("cuda")
    torch.cuda.empty_cache()


def valid_providers(
    workload: Workload, providers: Mapping[str, Provider], tokens: int, device: str
) -> tuple[dict[str, Provider], dict[str, str]]:
    """The providers that give the right result, and for each of the others why it is left out."""
    valid, left_out = {}, {}
    torch.manual_seed(0)
    expected = workload.eager(workload.buffers(tokens, device))()
    for name, provider in providers.items():
        torch.manual_seed(0)
        buffers = workload.buffers(tokens, device)
        if hasattr(buffers, "out"):
            buffers.out.fill_(torch.nan)
        try:
            if not workload.agrees(provider(buffers)(), expected, buffers):
                raise WrongResultError
            valid[name] = provider
        except Exception as error:
            if name == OURS:
                raise
            left_out[name] = _REASONS.get(type(error), "refused the case")
            if left_out[name] == "refused the case":
                print(
                    f"{name} refused {workload.label} at {tokens} tokens: {str(error).strip()[:200]}", file=sys.stderr
                )
    return valid, left_out


def measure(workload: Workload, tokens: int, blocks: int) -> dict[str, Any]:
    with timing_stream():
        return _measure(workload, tokens, blocks)


@contextmanager
def timing_stream() -> Iterator[None]:
    gc.disable()  # a collection would land in a host time, or free a graph during a capture
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_stream()):
            yield
    finally:
        gc.enable()
        torch.cuda.empty_cache()


def _measure(workload: Workload, tokens: int, blocks: int) -> dict[str, Any]:
    providers, left_out = valid_providers(workload, workload.providers(), tokens, "cuda")
    size = workload.bytes_moved(tokens)
    launches = int(min(MAX_LAUNCHES, max(2, BYTES_PER_GRAPH // size)))
    sets = [workload.buffers(tokens, "cuda") for _ in range(launches)]
    calls: dict[str, Sequence[Work]] = {name: [bind(buffers) for buffers in sets] for name, bind in providers.items()}
    # Eager PyTorch is many kernels a call and never near the best, so a shorter graph serves.
    if EAGER in calls:
        calls[EAGER] = calls[EAGER][: max(1, launches // 10)]
    first = {name: bound[0] for name, bound in calls.items()}
    calls |= _limits(size, launches)
    # Inductor's loads pin their lines in L2, even through a flush. On shared buffers the next provider would gain.
    warm = {name: [bound[-1 if name == COMPILED else 0]] * len(bound) for name, bound in calls.items()}
    captures = 3 if tokens <= MAX_DECODE_TOKENS else 1
    # One kind of graph at a time, since each holds its providers' temporaries.
    timers: dict[str, Callable[[], Mapping[str, Timer]]] = {
        "warm": lambda: {name: timing.gpu_timer(bound, cold=False, captures=captures) for name, bound in warm.items()},
        "cold": lambda: {name: timing.gpu_timer(bound, cold=True) for name, bound in calls.items()},
        "replay": lambda: {name: timing.replay_timer(call) for name, call in first.items()},
    }
    case = {"suite": workload.suite, "label": workload.label, "tokens": tokens, "bytes": size, "left_out": left_out}
    for kind, group in timers.items():
        samples = timing.paired(group(), blocks if kind in ("warm", "cold") else min(blocks, 5))
        if size > BYTES_PER_GRAPH:
            torch.cuda.empty_cache()
        case[kind] = figures = {name: timing.summarize(times) for name, times in samples.items()}
        if COPY in figures:
            figures[COPY] = min(figures[COPY], figures.pop("negation"))
    if workload.between_gemms and tokens <= MAX_GEMM_TOKENS:
        compared = {**providers, WITHOUT_PDL: replace(workload, pdl=False).ours}
        added = between_gemms(
            {name: bind(sets[0]) for name, bind in compared.items() if name != EAGER}, sets[0], 3 * blocks
        )
        case["gemms"] = {name: timing.summarize(times) for name, times in added.items()}
    return case


def between_gemms(calls: Mapping[str, Call], buffers: Buffers, blocks: int) -> dict[str, list[float]]:
    """The time that each call adds between the GEMM that writes its input and the one that reads its output."""
    tokens, width = buffers.x.shape
    hidden, up = random(tokens, HIDDEN_SIZE, device="cuda"), random(width, HIDDEN_SIZE, device="cuda") / 64
    outputs = next(iter(calls.values()))()
    down, result = random(HIDDEN_SIZE, outputs[0][0].numel(), device="cuda"), torch.empty_like(hidden)

    def layer(call: Call) -> None:
        torch.mm(hidden, up.T, out=buffers.x)
        torch.mm(call()[0].flatten(1), down.T, out=result)

    timers: dict[str, Timer] = {}
    for name, call in {**calls, "": lambda: outputs}.items():
        layer(call)
        timers[name] = timing.gpu_timer([partial(layer, call)] * (8 if tokens <= 256 else 2), cold=False, captures=3)
    samples = timing.paired(timers, blocks)
    alone = samples.pop("")
    return {name: [time - base for time, base in zip(times, alone, strict=True)] for name, times in samples.items()}


def _limits(size: int, launches: int) -> dict[str, Sequence[Work]]:
    """Moving as many bytes by torch's copy and by its negation, of which the faster counts, and an empty kernel."""
    elements = -(-size // 256) * 64
    pairs = list(
        zip(random(launches, elements, device="cuda"), unwritten(launches, elements, device="cuda"), strict=True)
    )
    limits: dict[str, Sequence[Work]] = {
        COPY: [partial(target.copy_, source) for source, target in pairs],
        "negation": [partial(torch.neg, source, out=target) for source, target in pairs],
        EMPTY: [partial(torch.cuda._sleep, 0)] * MAX_LAUNCHES,
    }
    for calls in limits.values():
        calls[0]()
    return limits


@cache
def _stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default stream."""
    return torch.cuda.Stream()
