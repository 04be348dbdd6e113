"""The rules that stretch RoPE to longer contexts.

Every formula keeps transformers' order of float32 operations. A frequency that is off in its last bit moves the
table's far rows by thousandths, so an algebraically equal rewrite is not equal here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rope_kernels.checks.options import flag, integer, positive


def _float32(values: float | Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _pair_indices(rotary_dim: int) -> torch.Tensor:
    return torch.arange(rotary_dim // 2, dtype=torch.float32, device="cpu")


def _positions_per_radian(theta: float | torch.Tensor, rotary_dim: int) -> torch.Tensor:
    return theta ** (2 * _pair_indices(rotary_dim) / rotary_dim)


def unscaled(theta: float | torch.Tensor, rotary_dim: int) -> torch.Tensor:
    """Return plain RoPE's frequencies."""
    return 1.0 / _positions_per_radian(theta, rotary_dim)


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    """Return YaRN's correction of the attention temperature."""
    return 0.1 * mscale * math.log(factor) + 1.0 if factor > 1 else 1.0


def _positive_numbers(name: str, values: Any) -> tuple[float, ...]:
    if hasattr(values, "tolist"):  # A tensor or an array.
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r}")
    if not values:
        raise ValueError(f"{name} must have one entry for each pair, got none")
    return tuple(positive(f"{name}[{index}]", value) for index, value in enumerate(values))


class Scaling(ABC):
    """The common type of the scalings that `Frequencies` accepts."""

    @abstractmethod
    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor: ...

    def _amplitude(self) -> float:
        return 1.0

    def _check(self, check: Callable[[str, Any], object], *fields: str) -> None:
        """Replace each field by its checked, plain value, so that equal scalings print and hash alike."""
        for field in fields:
            object.__setattr__(self, field, check(field, getattr(self, field)))


@dataclass(frozen=True, kw_only=True)
class Linear(Scaling):
    """Position interpolation: every frequency is divided by `factor`.

    Args:
        factor: How many times longer the context becomes.

    Raises:
        TypeError: If `factor` is not a number.
        ValueError: If `factor` is not positive and finite.

    Examples:
        >>> rk.Frequencies(1e6, rk.Linear(factor=8)).scaling
        Linear(factor=8.0)
    """

    factor: float

    def __post_init__(self) -> None:
        self._check(positive, "factor")

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        return unscaled(theta, rotary_dim) / self.factor


@dataclass(frozen=True, kw_only=True)
class DynamicNTK(Scaling):
    """NTK-aware scaling: theta is multiplied by `growth ** (rotary_dim / (rotary_dim - 2))`.

    Give either `alpha`, which is the growth itself, or `factor` and `original_max_positions`. The growth is then
    `factor * max_positions / original_max_positions - (factor - 1)`, and 1 for a table no longer than the original
    context. It follows the op's `max_positions` and not the batch, so a token always gets the same angles.

    Args:
        factor: How fast theta grows with the table's length.
        original_max_positions: The context length of training, `max_position_embeddings` in a config.
        alpha: A fixed growth, as in Hunyuan.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If a value is not positive, or the arguments are not exactly one of the two forms.

    Examples:
        >>> rk.DynamicNTK(factor=2, original_max_positions=2048)
        DynamicNTK(factor=2.0, original_max_positions=2048, alpha=None)
        >>> rk.DynamicNTK(alpha=1000).alpha
        1000.0
    """

    factor: float | None = None
    original_max_positions: int | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        given = (self.factor is not None, self.original_max_positions is not None, self.alpha is not None)
        if given == (True, True, False):
            self._check(positive, "factor")
            self._check(integer, "original_max_positions")
        elif given == (False, False, True):
            self._check(positive, "alpha")
        else:
            raise ValueError(f"DynamicNTK takes either factor and original_max_positions, or alpha alone, got {self}")

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        if rotary_dim == 2:
            raise ValueError("rotary_dim must be at least 4 with DynamicNTK, got 2")
        exponent = rotary_dim / (rotary_dim - 2)
        if self.alpha is not None:
            return unscaled(theta * self.alpha**exponent, rotary_dim)
        assert self.factor is not None
        assert self.original_max_positions is not None
        if max_positions <= self.original_max_positions:
            return unscaled(theta, rotary_dim)
        # A running model takes the length from its positions tensor, so its theta grows in float32.
        growth = self.factor * _float32(max_positions) / self.original_max_positions - (self.factor - 1)
        return unscaled(theta * growth**exponent, rotary_dim)


@dataclass(frozen=True, kw_only=True)
class Llama3(Scaling):
    """Llama 3.1's scaling: slow pairs are divided by `factor`, fast ones are kept, and those between are blended.

    Args:
        factor: What the slow pairs are divided by.
        original_max_positions: The context length before the extension.
        low_freq_factor: A pair that makes fewer turns than this in the original context is slow.
        high_freq_factor: A pair that makes more turns than this is fast. Llama 4 sets the two equal.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If a value is not positive, or `high_freq_factor` is below `low_freq_factor`.

    Examples:
        >>> llama_3_1 = rk.Frequencies(500_000, rk.Llama3(factor=8, original_max_positions=8192))
        >>> llama_3_1.scaling.high_freq_factor
        4.0
    """

    factor: float
    original_max_positions: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        self._check(positive, "factor", "low_freq_factor", "high_freq_factor")
        self._check(integer, "original_max_positions")
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor must be at least low_freq_factor ({self.low_freq_factor}), "
                f"got {self.high_freq_factor}"
            )

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        context, low, high = self.original_max_positions, self.low_freq_factor, self.high_freq_factor
        plain = unscaled(theta, rotary_dim)
        wavelength = 2 * math.pi / plain
        scaled = plain / self.factor
        if high > low:
            weight = (context / wavelength - low) / (high - low)
            blended = (1 - weight) * plain / self.factor + weight * plain
            scaled = torch.where(wavelength > context / low, scaled, blended)
        return torch.where(wavelength < context / high, plain, scaled)


@dataclass(frozen=True, kw_only=True)
class YaRN(Scaling):
    """YaRN: a ramp over the pairs from unscaled to divided by `factor`, and an amplitude on cosine and sine.

    Args:
        factor: How many times longer the context becomes.
        original_max_positions: The context length before the extension.
        beta_fast: The ramp starts at the pair that makes this many turns in the original context.
        beta_slow: The ramp ends at the pair that makes this many.
        truncate: Whether both ends are rounded outwards to whole pairs. gpt-oss does not round.
        amplitude: Multiplies cosine and sine. `None` means `0.1 * ln(factor) + 1`, or 1 if `factor` is at most 1.
            DeepSeek's models need 1.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If a value is not positive, or `beta_fast` is below `beta_slow`.

    Examples:
        >>> gpt_oss = rk.Frequencies(150_000, rk.YaRN(factor=32, original_max_positions=4096, truncate=False))
        >>> gpt_oss.scaling.beta_fast
        32.0
    """

    factor: float
    original_max_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float | None = None

    def __post_init__(self) -> None:
        self._check(positive, "factor", "beta_fast", "beta_slow")
        self._check(integer, "original_max_positions")
        self._check(flag, "truncate")
        if self.amplitude is not None:
            self._check(positive, "amplitude")
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast must be at least beta_slow ({self.beta_slow}), got {self.beta_fast}")

    def _ramp(self, theta: float, rotary_dim: int) -> torch.Tensor:
        start, end = (
            rotary_dim * math.log(self.original_max_positions / (turns * 2 * math.pi)) / (2 * math.log(theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, rotary_dim - 1)
        if start == end:  # A step, which a ramp of no length would turn into 0/0.
            end += 0.001
        return ((_pair_indices(rotary_dim) - start) / (end - start)).clamp(0, 1)

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        periods = _positions_per_radian(theta, rotary_dim)
        kept = 1 - self._ramp(theta, rotary_dim)
        return 1.0 / (self.factor * periods) * (1 - kept) + 1.0 / periods * kept

    def _amplitude(self) -> float:
        return yarn_amplitude(self.factor) if self.amplitude is None else self.amplitude


@dataclass(frozen=True, kw_only=True)
class LongRoPE(Scaling):
    """LongRoPE, as in Phi-3: each pair is divided by a factor of its own.

    An op whose `max_positions` exceeds `original_max_positions` uses the long factors at every position, and any
    other the short ones. The choice never depends on the batch.

    Args:
        factor: How many times longer the context becomes. It only sets the default amplitude.
        original_max_positions: The context length before the extension.
        short_factors: One divisor for each of the `rotary_dim / 2` pairs. Stored as a tuple.
        long_factors: Likewise, for a longer table.
        amplitude: Multiplies cosine and sine. `None` means `sqrt(1 + ln(factor) / ln(original_max_positions))`, or 1
            if `factor` is at most 1.

    Raises:
        TypeError: If an argument is of the wrong kind.
        ValueError: If a value is not positive, or the two lists differ in length.

    Examples:
        >>> rk.LongRoPE(factor=32, original_max_positions=4096, short_factors=[1, 1], long_factors=[1, 30]).long_factors
        (1.0, 30.0)
    """

    factor: float
    original_max_positions: int
    short_factors: Sequence[float]
    long_factors: Sequence[float]
    amplitude: float | None = None

    def __post_init__(self) -> None:
        self._check(positive, "factor")
        # The amplitude divides by the logarithm of the length.
        self._check(lambda name, value: integer(name, value, minimum=2), "original_max_positions")
        self._check(_positive_numbers, "short_factors", "long_factors")
        if self.amplitude is not None:
            self._check(positive, "amplitude")
        if len(self.short_factors) != len(self.long_factors):
            raise ValueError(
                "short_factors and long_factors must have the same length, "
                f"got {len(self.short_factors)} and {len(self.long_factors)}"
            )

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        if len(self.long_factors) != rotary_dim // 2:
            raise ValueError(
                f"short_factors and long_factors must have rotary_dim / 2 = {rotary_dim // 2} entries, "
                f"got {len(self.long_factors)}"
            )
        divisors = self.long_factors if max_positions > self.original_max_positions else self.short_factors
        return 1.0 / (_float32(divisors) * _positions_per_radian(theta, rotary_dim))

    def _amplitude(self) -> float:
        if self.amplitude is not None:
            return self.amplitude
        return math.sqrt(1 + math.log(self.factor) / math.log(self.original_max_positions)) if self.factor > 1 else 1.0


@dataclass(frozen=True, kw_only=True)
class Proportional(Scaling):
    """Gemma-4's partial rotation: the fastest pairs rotate and the others have frequency 0.

    The exponent and the pairing still span the whole head, so leave the op's `rotary_dim` at `head_dim`.

    Args:
        fraction: The share of the pairs that rotate, above 0 and at most 1. `partial_rotary_factor` in a config.
        factor: What their frequencies are divided by.

    Raises:
        TypeError: If an argument is not a number.
        ValueError: If a value is not positive, or `fraction` is above 1.

    Examples:
        >>> rk.Frequencies(1e6, rk.Proportional(fraction=0.25)).scaling
        Proportional(fraction=0.25, factor=1.0)
    """

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        self._check(positive, "fraction", "factor")
        if self.fraction > 1:
            raise ValueError(f"fraction must be at most 1, got {self.fraction}")

    def _pair_frequencies(self, theta: float, rotary_dim: int, max_positions: int) -> torch.Tensor:
        turning = int(self.fraction * rotary_dim // 2)
        # Slice before the power: torch's vector and scalar loops round differently, and the length picks the loop.
        values = 1.0 / theta ** (2 * _pair_indices(rotary_dim)[:turning] / rotary_dim)
        return torch.nn.functional.pad(values, (0, rotary_dim // 2 - turning)) / self.factor
