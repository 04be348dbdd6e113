"""What the hooks' workloads share: the values that a kernel must give, and how its outputs are read back."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark.suites.fused import EPS, shuffled_slots
from benchmark.suites.latent.common import FP8, PAGE_SIZE, TABLE
from benchmark.suites.latent.in_place import V4Row
from benchmark.suites.tail import TAIL, angle_table
from benchmark.workload import OURS, Buffers, Call, Provider, Workload, random, rotated, text_positions

SCALE = 0.03125


@dataclass(frozen=True, kw_only=True)
class Hook(Workload):
    """There is no provider in plain PyTorch: `exact` only gives the values, before any quantizer or cache."""

    suite = "mla"
    tokens: tuple[int, ...] = (1, 8, 32, 256, 4096)
    heads: int = 0
    cache_format: Any = None

    @abstractmethod
    def exact(self, b: Buffers) -> Sequence[Tensor]: ...

    @abstractmethod
    def decoded(self, outputs: Sequence[Tensor], b: Buffers) -> Sequence[Tensor]:
        """The same values, from what a provider returns."""

    @abstractmethod
    def bytes_a_token(self) -> int: ...

    def construct(self) -> rk.Forward:
        raise TypeError("a hook finds its own op")

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        raise TypeError("a hook has only its exact values")

    def providers(self) -> dict[str, Provider]:
        return {OURS: self.ours, **self.peers()}

    def eager(self, buffers: Buffers) -> Call:
        return lambda: [values.double() for values in self.exact(buffers)]

    def agrees(self, outputs: Sequence[Tensor], expected: Sequence[Tensor], buffers: Buffers) -> bool:
        """Each token of each output is within FP8's rounding."""
        values = outputs if outputs[0].dtype is torch.float64 else self.decoded(outputs, buffers)
        pairs = [(got.flatten(1), wanted.flatten(1)) for got, wanted in zip(values, expected, strict=True)]
        return all(bool(((got - wanted).norm(dim=1) <= 2**-4 * wanted.norm(dim=1)).all()) for got, wanted in pairs)

    def bytes_moved(self, tokens: int) -> int:
        return tokens * self.bytes_a_token()

    @property
    def is_static(self) -> bool:
        return isinstance(self.cache_format, rk.StaticFP8)

    def step(self, tokens: int, width: int, device: str) -> Buffers:
        """A cache with rows of that many channels, and what a step has for every layer."""
        slots, pages = shuffled_slots(tokens, PAGE_SIZE, device)
        return Buffers(
            cache=rk.latent_cache(pages, PAGE_SIZE, cache_format=self.cache_format, width=width, device=device),
            slots=slots,
            positions=text_positions(tokens, device),
            table=angle_table(TABLE, device),
            scale=_scalar(SCALE, device),
            reciprocal=_scalar(1 / SCALE, device),
        )

    def row_bytes(self, width: int) -> int:
        """Those read and written for a cached row."""
        return 2 * width + rk.latent_cache(1, 1, cache_format=self.cache_format, width=width, device="meta").nbytes

    def rows(self, cache: Tensor, slots: Tensor) -> Tensor:
        """As attention reads them."""
        if self.cache_format == "v4.1":
            codes, scales = cache[slots // PAGE_SIZE, slots % PAGE_SIZE].split([512, 16], dim=1)
            return torch.mul(codes.view(FP8).float(), (scales - 127.0).exp2().repeat_interleave(32, dim=1))
        latent_dim = 448 if self.cache_format == "v4" else 512
        reader = V4Row(label="", latent_dim=latent_dim, cache_format=self.cache_format)
        return self.unscaled(reader.read(cache, slots))

    def unscaled(self, y: Tensor) -> Tensor:
        return y.float() * (SCALE if self.is_static else 1)


def normed(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return torch.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), EPS)


def turned(x: Tensor, b: Buffers, start: int | None = None, interleaved: bool = True, sign: int = 1) -> Tensor:
    """`[tokens, heads, ·]` with 64 channels rotated: by default the last."""
    start, (cos, sin) = x.shape[2] - TAIL if start is None else start, b.table[b.positions].chunk(2, dim=1)
    before, part, after = x.float().tensor_split([start, start + TAIL], dim=2)
    return torch.cat([before, rotated(part, cos, sign * sin, interleaved), after], dim=2)


def norm_weight(width: int, device: str) -> Tensor:
    return 1 + random(width, device=device) / 8


@cache
def _scalar(value: float, device: str) -> Tensor:
    return torch.full((1,), value, device=device)
