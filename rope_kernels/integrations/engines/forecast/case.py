"""What each part of the forecast is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.configs import ConfigSource
from rope_kernels.configs.layers import Layer
from rope_kernels.integrations.engines.calls import prepared

ENGINES = ("vllm", "sglang")
META = torch.device("meta")

# Gives an op, or raises `Unsupported`.
Prepare = Callable[[], rk.Forward]


@dataclass(frozen=True)
class Case:
    """One type of a model's layers, as one engine serves it.

    Attributes:
        weights: A key of `WEIGHTS`.
        projects: Whether projections and norms will be on.
    """

    engine: str
    config: ConfigSource
    layer: Layer
    dtype: torch.dtype
    cache_dtype: torch.dtype
    weights: str
    projects: bool

    @property
    def is_vllm(self) -> bool:
        return self.engine == "vllm"

    @property
    def like(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=META)

    @property
    def table_dtypes(self) -> tuple[torch.dtype, ...]:
        """An engine's table of angles has either, by which of its kernels would read it."""
        return self.dtype, torch.float32

    def prepare(self, kind: type[rk.Forward], **options: Any) -> Prepare:
        return partial(prepared, kind, self.like, **options)
