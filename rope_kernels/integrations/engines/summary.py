"""The log line that says what was swapped in a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import rope_kernels as rk


def swap_layers(layers: Iterable[Any], swap: Callable[[Any], None], seams: Sequence[str]) -> str:
    """Try `swap` on each attention layer, and describe the outcome. A layer on which it raises is left as it is."""
    outcomes: Counter[str] = Counter()
    for layer in layers:
        try:
            swap(layer)
        except Exception as error:  # a model's own code can fail in any way
            outcomes[f"{type(layer).__name__} left to the engine ({error})"] += 1
        else:
            outcomes[f"{type(layer).__name__} fused"] += 1
    described = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return f"rope_kernels {rk.__version__} swapped: {', '.join(seams)}. Attention layers: {described or 'none fused'}."
