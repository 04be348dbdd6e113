"""How fast each pair of channels rotates: a base and an optional scaling."""

from dataclasses import dataclass

import torch

from rope_kernels.checks.options import integer, positive
from rope_kernels.tables.scalings import DynamicNTK, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN, unscaled

__all__ = [
    "DynamicNTK",
    "Frequencies",
    "Linear",
    "Llama3",
    "LongRoPE",
    "Proportional",
    "Scaling",
    "YaRN",
    "pair_frequencies",
    "table_amplitude",
]


@dataclass(frozen=True)
class Frequencies:
    """The angle that each pair of channels rotates by, per position.

    Pair `i` has the frequency `1 / theta ** (2 * i / rotary_dim)`, which `scaling` may then change. Instances are
    immutable and hashable, and compare by value.

    Args:
        theta: The base, `rope_theta` in a model's config.
        scaling: A `Linear`, `DynamicNTK`, `Llama3`, `YaRN`, `LongRoPE` or `Proportional`, or `None` for no scaling.

    Raises:
        TypeError: If `theta` is not a number or `scaling` is not one of the above.
        ValueError: If `theta` is not positive and finite, or is at most 1 with `YaRN`.

    Examples:
        >>> rk.Frequencies(500_000)
        Frequencies(theta=500000.0, scaling=None)
        >>> rk.Frequencies(scaling=rk.Linear(factor=4))
        Frequencies(theta=10000.0, scaling=Linear(factor=4.0))
    """

    theta: float = 10000.0
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "theta", positive("theta", self.theta))
        if self.scaling is not None and not isinstance(self.scaling, Scaling):
            raise TypeError(
                "scaling must be None or an instance of Linear, DynamicNTK, Llama3, YaRN, LongRoPE or Proportional, "
                f"got {self.scaling!r}"
            )
        if isinstance(self.scaling, YaRN) and self.theta <= 1:  # YaRN divides by ln(theta).
            raise ValueError(f"theta must be greater than 1 with YaRN, got {self.theta}")


def pair_frequencies(frequencies: Frequencies, rotary_dim: int, max_positions: int) -> torch.Tensor:
    """Return the radians per position of each pair, as float32 `[rotary_dim / 2]` on the CPU.

    Raises:
        ValueError: If the frequencies do not fit the geometry, or overflow float32.
    """
    rotary_dim = integer("rotary_dim", rotary_dim, minimum=2, multiple_of=2)
    max_positions = integer("max_positions", max_positions)
    with torch.autocast("cpu", enabled=False):
        if frequencies.scaling is None:
            values = unscaled(frequencies.theta, rotary_dim)
        else:
            values = frequencies.scaling._pair_frequencies(frequencies.theta, rotary_dim, max_positions)
    if not torch.isfinite(values * (max_positions - 1)).all():
        raise ValueError(f"frequencies must give finite float32 angles for rotary_dim={rotary_dim}, got {frequencies}")
    return values


def table_amplitude(frequencies: Frequencies) -> float:
    """Return the number that multiplies every cosine and sine."""
    return 1.0 if frequencies.scaling is None else frequencies.scaling._amplitude()
