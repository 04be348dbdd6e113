"""Checks each column's layer, and then times it in a graph of several."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmark import timing
from benchmark.layer.columns import COLUMNS, FREE, PARTS, PROJECTIONS, Eager
from benchmark.layer.models import Batch, Model, Weights, stack
from benchmark.measure import WrongResultError, are_close, timing_stream
from benchmark.workload import OURS
from rope_kernels.ops.projection.direct.spec import BLOCK_TOKENS

# Several roundings to BF16, which the columns make in different places. A wrong pairing or slot is over 0.5.
TOLERANCE = 2**-5


def warm_up(model: Model) -> None:
    """Let every column compile. A prefill size goes first, since torch.compile tunes for the first it sees."""
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.automatic_dynamic_shapes = False
    for tokens in sorted({min(max(model.tokens), 512), min(model.tokens)}, reverse=True):
        checked_columns(model, tokens)


def checked_columns(model: Model, tokens: int) -> dict[str, Eager]:
    """Those that are installed and take that many tokens."""
    columns = {}
    for name in COLUMNS:
        if name != PROJECTIONS or tokens <= BLOCK_TOKENS:
            column = _column(name, model)
            try:
                if not agrees(column, stack(model, "cuda")[0], tokens) and name != FREE:
                    raise WrongResultError(name)
                columns[name] = column
            except ModuleNotFoundError:
                continue
    return columns


def agrees(column: Eager, weights: Weights, tokens: int) -> bool:
    def outputs(each: Eager) -> list[Tensor]:
        batch = each.model.seeded_batch(tokens, each.device)
        return [*each.layer(batch.hidden, batch.hidden.roll(1, 1), weights, batch), batch.k_cache, batch.v_cache]

    return are_close(outputs(column), outputs(Eager(column.model, column.device)), TOLERANCE)


def measure(model: Model, tokens: int, blocks: int) -> dict[str, Any]:
    """Microseconds a layer. At decode, also what a projection or its GEMM and op add after a norm."""
    with timing_stream():
        columns, batch, layers = checked_columns(model, tokens), model.batch(tokens, "cuda"), stack(model, "cuda")
        whole = _samples({name: partial(_layers, each, layers, batch) for name, each in columns.items()}, model, blocks)
        case = {"label": model.label, "tokens": tokens, "layer": _summaries(whole)}
        for part in PARTS if PROJECTIONS in columns else ():
            runs = {name: partial(_parts, columns[name], part, layers, batch) for name in (OURS, PROJECTIONS)}
            samples = _samples(runs | {"": partial(_parts, columns[OURS], "", layers, batch)}, model, blocks)
            alone = samples.pop("")
            case[part] = _summaries(
                {n: [a - b for a, b in zip(each, alone, strict=True)] for n, each in samples.items()}
            )
        return case


@cache
def _column(name: str, model: Model) -> Eager:
    return COLUMNS[name](model, "cuda")


def _layers(column: Eager, layers: Sequence[Weights], batch: Batch) -> None:
    hidden, residual = batch.hidden, batch.hidden.clone()
    for weights in layers:
        hidden, residual = column.layer(hidden, residual, weights, batch)


def _parts(column: Eager, part: str, layers: Sequence[Weights], batch: Batch) -> None:
    residual = batch.hidden.clone()
    for weights in layers:
        x, residual = column.norm(batch.hidden, residual, weights.norms[0])
        if part in batch.inputs:
            column.linear(batch.inputs[part], getattr(weights, part))
        elif part:
            getattr(column, part)(x, weights, batch)


def _samples(runs: Mapping[str, timing.Work], model: Model, blocks: int) -> dict[str, list[float]]:
    for run in runs.values():
        run()
    timers = {name: timing.gpu_timer([run], cold=False, captures=3) for name, run in runs.items()}
    return {name: [time / model.layers for time in times] for name, times in timing.paired(timers, blocks).items()}


def _summaries(samples: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    return {name: timing.summarize(times) for name, times in samples.items()}
