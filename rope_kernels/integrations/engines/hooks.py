"""Hooks: functions of ours that wrap an engine's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rope_kernels.integrations.engines.fallbacks import REFUSALS, fall_back, passed_on, served
from rope_kernels.runtime.tracing import is_compiling

# Called with the engine's function, and then with that function's arguments.
Hook = Callable[..., Any]
# Checks that a target can take a hook, and returns what puts it there.
Wrap = Callable[[str, Hook], Callable[[], None]]


@dataclass(frozen=True)
class HookSet:
    """The hooks of one part of a plugin.

    Attributes:
        hooks: By the name of the function that each wraps. One whose target has changed is left out.
        relies_on: Other functions of the engine whose behaviour they all count on.
        all_or_none: They work only together.
    """

    hooks: Mapping[str, Hook]
    relies_on: Sequence[str] = ()
    all_or_none: bool = False


class Swap:
    """A hook that calls `ours` with the engine's arguments. Refused calls and traced ones go to the engine.

    Args:
        when: Says whether ours would gain on this call.
    """

    # Set where the engine is told to reproduce its own bits.
    suspended: ClassVar[bool] = False

    def __init__(self, ours: Callable[..., Any], when: Callable[[], bool] = lambda: True) -> None:
        self._ours, self._when, self._name = ours, when, getattr(ours, "func", ours).__name__

    def __call__(self, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return theirs(*args, **kwargs)
        if self.suspended or not self._when():
            passed_on[self._name] += 1
            return theirs(*args, **kwargs)
        try:
            result = self._ours(*args, **kwargs)
        except REFUSALS as refusal:
            fall_back(self._name, refusal)
        else:
            served[self._name] += 1
            return result
        return theirs(*args, **kwargs)


def inherits(layer: object, base: type, *methods: str) -> bool:
    """Whether a layer runs these methods of `base`. A subclass that overrides one may compute anything."""
    return isinstance(layer, base) and all(
        getattr(getattr(layer, name), "__func__", None) is getattr(base, name) for name in methods
    )
