"""The plugins' environment variables."""

import os
from collections.abc import Collection

SWITCH, DISABLE, ENABLE = "ROPE_KERNELS_PLUGIN", "ROPE_KERNELS_DISABLE", "ROPE_KERNELS_ENABLE"
# `DISABLE` takes these beside a plugin's parts. Without the second, we quantize every input as the engine would.
PDL, FINER_INPUTS = "pdl", "finer_inputs"


def mode() -> str:
    return os.environ.get(SWITCH) or "0"


def is_strict() -> bool:
    return mode() == "strict"


def names_in(variable: str) -> list[str]:
    return [name for word in os.environ.get(variable, "").split(",") if (name := word.strip())]


def asks_for_projections() -> bool:
    return "projections" in names_in(ENABLE)


def require_known(variable: str, known: Collection[str]) -> None:
    if unknown := [name for name in names_in(variable) if name not in known]:
        raise ValueError(f"{variable} takes any of {', '.join(known)}, got {', '.join(unknown)}")
