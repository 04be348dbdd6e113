"""Inputs and a comparison for the checks at start-up, which run a real layer both ways before it is fused."""

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from rope_kernels.integrations.engines.layer_kinds import kind_of
from rope_kernels.integrations.engines.releases import EngineChanged

# Within every limit of a projection, and past them all.
FEW_TOKENS, MANY_TOKENS = 3, 131

# The name of each result, with ours and the engine's.
Results = Iterator[tuple[str, Tensor, Tensor]]

# The checks that have passed in the model that is loading, each with its kind of layer.
passed: set[Hashable] = set()


def once_per_kind(check: Callable[..., Results]) -> Callable[..., None]:
    """Make a check raise unless its results agree. Its first argument is a layer.

    It is skipped for a layer like one that has passed, since checking them all would add a second to a start.
    """

    @wraps(check)
    def require(layer: nn.Module, *args: Any) -> None:
        if (key := (check, kind_of(layer, *args))) not in passed:
            are_telling = [require_same(*results) for results in check(layer, *args)]
            if all(are_telling):
                passed.add(key)

    return require


def noise(*shape: int, like: Tensor) -> Tensor:
    """The same normal values at every start. The engine's own generators do not move."""
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=like.device).to(like)


def positions(tokens: int, rows: int, axes: int, device: torch.device) -> Tensor:
    """Test positions, spread over a table of that many rows and different on each axis."""
    spread = torch.randint(rows, (axes, tokens), generator=torch.Generator().manual_seed(0), device="cpu")
    return spread.squeeze(0).to(device)


def require_same(name: str, ours: Tensor, theirs: Tensor) -> bool:
    """Raise unless the results agree within the engine's extra roundings, which can move an FP8 code a step.

    Returns whether a fault could have shown. Weights that will arrive later may hold zeros, or anything.
    """
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise EngineChanged(f"our {name} is {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}")
    kind, wanted = torch.finfo(theirs.dtype), theirs.float().double()
    error, size = (ours.float() - wanted).norm().item(), wanted.norm().item()
    subnormal_steps = kind.smallest_normal * kind.eps / 2 * wanted.numel() ** 0.5
    if size < inf and not error <= max(2**-6, kind.eps / 2) * size + subnormal_steps:
        raise EngineChanged(f"our {name} differs from the engine's by {error / size:.2g} of its size")
    return bool(subnormal_steps < size < inf)
