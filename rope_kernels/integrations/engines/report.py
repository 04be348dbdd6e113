"""What a plugin does in this process."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Calls(NamedTuple):
    """A hook's count of calls from Python. A CUDA graph counts once, as it is captured."""

    served: int
    passed_on: int


@dataclass(frozen=True)
class Report:
    """What a plugin has fused, left and served. Printed, it has a line for each kind of module and each hook.

    Attributes:
        fused: What runs there now, by module name.
        left: Why the engine's code runs, by module name, or by the name of a part of the plugin or of a hook.
        calls: For each hook that has been called, the calls that we served and those that went to the engine.
    """

    fused: dict[str, str]
    left: dict[str, str]
    calls: dict[str, Calls]

    def __str__(self) -> str:
        calls = [f"{name}: {served} served, {passed_on} passed on" for name, (served, passed_on) in self.calls.items()]
        sections = {"Fused": summary(self.fused), "Left to the engine": summary(self.left), "Calls": calls}
        return "\n".join("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())


def summary(outcomes: dict[str, str]) -> list[str]:
    """One line for the modules that differ only in their layer's number."""
    patterns = (".".join("*" if word.isdigit() else word for word in name.split(".")) for name in outcomes)
    counts = Counter(zip(patterns, outcomes.values(), strict=True))
    return [f"{name}{f' ({count})' if '*' in name else ''}: {outcome}" for (name, outcome), count in counts.items()]
