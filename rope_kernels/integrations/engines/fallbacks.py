"""Which errors hand a call back to the engine, and the count of the calls that went each way."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import rope_kernels as rk
from rope_kernels.checks.errors import ShapeError
from rope_kernels.integrations.engines import settings


class Unsupported(Exception):
    """A case that the plugin leaves to the engine on purpose, in strict mode too. The message says why."""


class PluginError(RuntimeError):
    """Strict mode's error, for what would otherwise be a warning and the engine's own code."""


# Each is raised before anything is written. Any other error is a fault of ours, and reaches the engine.
REFUSALS = (Unsupported, rk.NotServedError, ShapeError)

logger = logging.getLogger("rope_kernels")
served: Counter[str] = Counter()
passed_on: Counter[str] = Counter()
_logged: set[tuple[str, bool]] = set()
_is_checking = False


def unplanned(message: str, cause: BaseException | None = None) -> None:
    """Warn that the engine's code runs where ours should, or in strict mode raise."""
    if settings.is_strict():
        raise PluginError(f"{settings.SWITCH}=strict, but {message}") from cause
    logger.warning("%s", message)


def fall_back(hook: str, refusal: Exception) -> None:
    """Count a refused call, which the caller then gives to the engine. A hook logs its first of each kind."""
    if _is_checking:
        raise refusal
    is_planned = isinstance(refusal, Unsupported)
    if (hook, is_planned) not in _logged or (not is_planned and settings.is_strict()):
        message = f"rope_kernels leaves a call of {hook} to the engine: {refusal}"
        if is_planned:
            logger.info("%s", message)
        else:
            unplanned(message, refusal)
        _logged.add((hook, is_planned))
    passed_on[hook] += 1


@contextmanager
def checking() -> Iterator[None]:
    """The context of the checks at start-up. In it a refusal is raised, and no call is counted."""
    global _is_checking
    counters, _is_checking = [(counter, counter.copy()) for counter in (served, passed_on)], True
    try:
        yield
    finally:
        _is_checking = False
        for counter, before in counters:
            counter.clear()
            counter.update(before)
