"""Checks each column's layer, and then times it in a graph of several."""

from functools import partial
from typing import Any

from torch import Tensor

from benchmark import peers, timing
from benchmark.chains.columns import LIMIT, Chain, columns
from benchmark.chains.layers import Layer, stack
from benchmark.layer.models import Batch
from benchmark.measure import WrongResultError, are_close, timing_stream

# The columns round in different places, and E4M3 has three bits. A wrong slot or scale is over 0.5.
BF16_TOLERANCE, FP8_TOLERANCE = 2**-5, 2**-3


def warm_up(layer: Layer) -> None:
    """Let every column compile, for every number of tokens."""
    weights = layer.weights("cuda")
    for tokens in layer.tokens:
        checked_columns(layer, weights, tokens)


def checked_columns(layer: Layer, weights: Any, tokens: int) -> dict[str, Chain]:
    """Those that are installed, and take that many tokens."""
    found = {}
    for name, column in columns(layer, "cuda").items():
        if not column.serves(tokens):
            continue
        try:
            if not agrees(column, weights, tokens):
                raise WrongResultError(name)
        except ModuleNotFoundError:
            continue
        found[name] = column
    return found


def agrees(column: Chain, weights: Any, tokens: int) -> bool:
    def outputs(each: Chain) -> list[Tensor]:
        batch = each.model.seeded_batch(tokens, each.device)
        residual = batch.hidden.roll(1, 1)
        return [each.run(batch.hidden, residual, weights, batch), residual, batch.k_cache, batch.v_cache]

    tolerance = FP8_TOLERANCE if column.layer.weight_format else BF16_TOLERANCE
    return are_close(outputs(column), outputs(Chain(column.layer, column.device)), tolerance)


def measure(layer: Layer, tokens: int, blocks: int) -> dict[str, Any]:
    """Microseconds a layer."""
    with timing_stream():
        layers, batch = stack(layer), layer.model.batch(tokens, "cuda")
        runs: dict[str, timing.Work] = {
            name: partial(_run, each, layers, batch) for name, each in checked_columns(layer, layers[0], tokens).items()
        }
        runs[LIMIT] = peers.module("benchmark.chains.limit").reader(layer.weight_bytes * len(layers))
        samples = timing.paired({name: timing.gpu_timer([run], cold=False) for name, run in runs.items()}, blocks)
    times = {name: timing.summarize([time / len(layers) for time in each]) for name, each in samples.items()}
    return {"label": layer.label, "tokens": tokens, "bytes": layer.weight_bytes, "layer": times}


def _run(column: Chain, layers: list[Any], batch: Batch) -> None:
    hidden, residual = batch.hidden, batch.hidden.clone()
    for weights in layers:
        hidden = column.run(hidden, residual, weights, batch)
