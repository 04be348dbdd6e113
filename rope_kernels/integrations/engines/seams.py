"""Seams: the places where an engine's code is swapped for ours, and the checks that they have not moved."""

import hashlib
import importlib
import inspect
import logging
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch.compiler import is_compiling

import rope_kernels as rk

SWITCH = "ROPE_KERNELS_PLUGIN"
# An op raises these before it writes anything, so the engine's code can still run.
REFUSALS = (TypeError, ValueError, rk.NotServedError)

# Called with the engine's function, and then with that function's arguments.
Hook = Callable[..., Any]
# Checks that a target can take a hook, and returns what puts it there.
Wrap = Callable[[str, Hook], Callable[[], None]]

_logger = logging.getLogger("rope_kernels")
_refused: set[str] = set()


@dataclass(frozen=True)
class Seam:
    """Hooks that are installed together or not at all.

    Attributes:
        hooks: By the name of the function that each wraps.
        sources: The fingerprint of every function whose behaviour the hooks reproduce or count on.
    """

    hooks: Mapping[str, Hook]
    sources: Mapping[str, str] = field(default_factory=dict)


def switched_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def install(package: str, names: Iterable[str], wrap: Wrap) -> list[str]:
    """Install the `SEAM` of each of these modules, and return the names of those that the engine still has."""
    installed = []
    for name in names:
        try:
            seam = importlib.import_module(f"{package}.{name}").SEAM
            require_sources(seam.sources)
            for apply in [wrap(target, hook) for target, hook in seam.hooks.items()]:
                apply()
        except Exception as error:  # another version of an engine can fail in any way
            _logger.warning("rope_kernels leaves the seam %r to the engine: %s", name, error)
        else:
            installed.append(name)
    return installed


def fingerprint(*functions: Callable[..., Any]) -> str:
    return _digest(*map(inspect.unwrap, functions))


def require_sources(sources: Mapping[str, str]) -> None:
    for name, known in sources.items():
        if (found := fingerprint(pkgutil.resolve_name(name))) != known:
            raise ValueError(f"{name} has changed: its fingerprint is {found}, not {known}")


def inherits(layer: object, base: type, *methods: str) -> bool:
    """Whether a layer runs these methods of `base`. A subclass that overrides one may compute anything."""
    return isinstance(layer, base) and all(
        getattr(getattr(layer, name), "__func__", None) is getattr(base, name) for name in methods
    )


def instead(ours: Callable[..., Any]) -> Hook:
    """A hook that calls `ours` with the engine's arguments. Refused calls and traced ones go to the engine."""
    return partial(_call_instead, ours)


def report_refusal(seam: str, refusal: Exception) -> None:
    if seam not in _refused:
        _refused.add(seam)
        _logger.warning("rope_kernels leaves some calls of %s to the engine, the first because: %s", seam, refusal)


def _call_instead(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling():
        try:
            return ours(*args, **kwargs)
        except REFUSALS as refusal:
            report_refusal(getattr(ours, "func", ours).__name__, refusal)
    return theirs(*args, **kwargs)


@cache
def _digest(*functions: Callable[..., Any]) -> str:
    words = [word for function in functions for word in inspect.getsource(function).split()]
    return hashlib.sha256("".join(words).encode()).hexdigest()[:8]
