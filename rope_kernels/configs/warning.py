"""Tells the caller what was assumed about a config."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_PACKAGE = __name__.partition(".")[0]


class ConfigWarning(UserWarning):
    """`from_config` built an op, but had to assume something that may be wrong for the model.

    The message names the model type or the key, what was assumed, and the constructor keywords that settle it. To
    make it an error, call `warnings.simplefilter("error", rk.ConfigWarning)`.

    Examples:
        >>> import warnings
        >>> config = {"model_type": "new", "num_attention_heads": 8, "head_dim": 64, "rope_theta": 10000}
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", rk.ConfigWarning)
        ...     assumed = rk.RoPEForward.from_config(config, max_positions=64)
        ...     settled = rk.RoPEForward.from_config(config, max_positions=64, interleaved=False)
        >>> [warning.category.__name__ for warning in caught]
        ['ConfigWarning']
    """


@dataclass(frozen=True)
class Assumption:
    """Something that `from_config` assumed, which becomes a `ConfigWarning`."""

    message: str
    keywords: tuple[str, ...]  # Passing them all silences the warning.


def warn(assumed: Iterable[Assumption], overrides: Mapping[str, Any]) -> None:
    for assumption in dict.fromkeys(assumed):
        if open_keywords := [f"{keyword}=" for keyword in assumption.keywords if keyword not in overrides]:
            message = f"{assumption.message} Check it against the model's code, and pass {' and '.join(open_keywords)}"
            warnings.warn(f"{message} to silence this.", ConfigWarning, stacklevel=_first_level_outside())


def _first_level_outside() -> int:
    """Return the `stacklevel`, for this function's caller, of the nearest frame outside the package."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        level, frame = level + 1, frame.f_back
    return level
