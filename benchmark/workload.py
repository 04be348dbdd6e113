"""A workload is one geometry of one op, with every provider's way to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

import rope_kernels as rk

OURS, COPY, EMPTY = "rope_kernels", "copy", "empty launch"
WITHOUT_PDL = "rope_kernels, pdl=False"
NOT_PEERS = (OURS, COPY, EMPTY, WITHOUT_PDL)
COMPILED, EAGER = "torch.compile", "eager"
DTYPE = torch.bfloat16
TABLE_ROWS = 32768
MAX_DECODE_TOKENS = 128
# About ten times a large prefill, to show that time stays linear. It is also a square image.
HUGE = 400**2

Buffers = SimpleNamespace
Call = Callable[[], Sequence[Tensor]]
Provider = Callable[[Buffers], Call]


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """A provider binds one set of buffers, outside the timing, and its call returns the tensors that it wrote.

    `buffers.x` is the packed `[tokens, width]` input, as a GEMM would leave it. `--quick` runs the workloads that are
    `quick` or are timed `between_gemms`.
    """

    suite: ClassVar[str]
    label: str
    tokens: tuple[int, ...]
    between_gemms: bool = False
    quick: bool = False
    pdl: bool = True

    @abstractmethod
    def construct(self) -> rk.Forward: ...

    @abstractmethod
    def buffers(self, tokens: int, device: str) -> Buffers: ...

    @abstractmethod
    def bytes_moved(self, tokens: int) -> int:
        """The least that any kernel must read and write, angles included."""

    @abstractmethod
    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """The job in plain PyTorch, from `x` and `formula_inputs`."""

    @abstractmethod
    def ours(self, buffers: Buffers) -> Call: ...

    @abstractmethod
    def peers(self) -> dict[str, Provider]: ...

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The formula's further inputs: those with a leading token axis, then the others."""
        return (), ()

    def agrees(self, outputs: Sequence[Tensor], expected: Sequence[Tensor], buffers: Buffers) -> bool:
        """Wide enough for the peers that round their intermediate values, and far too narrow for a wrong result."""
        return all(
            torch.allclose(
                output.float().reshape(wanted.shape),
                wanted.float(),
                rtol=2**-3 if wanted.element_size() == 1 else 2**-6,
                atol=2**-4,
            )
            for output, wanted in zip(outputs, expected, strict=True)
        )

    def host_calls(self) -> dict[str, Provider]:
        """Further ways to do the job, which differ only on the host."""
        return {}

    def op(self, device: torch.device | str) -> Any:
        return _prepared(self, torch.device(device).type)

    def eager(self, buffers: Buffers) -> Call:
        per_token, others = self.formula_inputs(buffers)
        return partial(self.formula, buffers.x, *per_token, *others)

    def compiled(self, buffers: Buffers) -> Call:
        """Compiled as engines do it: once for a geometry, with a dynamic token count."""
        per_token, others = self.formula_inputs(buffers)
        for tensor in (buffers.x, *per_token):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return partial(_compiled(self), buffers.x, *per_token, *others)

    def providers(self) -> dict[str, Provider]:
        return {OURS: self.ours, **self.peers(), COMPILED: self.compiled, EAGER: self.eager}


def as_heads(x: Tensor, head_dim: int) -> Tensor:
    return torch.unflatten(x, 1, (-1, head_dim))


def split_heads(x: Tensor, head_dim: int, *counts: int) -> Sequence[Tensor]:
    return torch.split(as_heads(x, head_dim), list(counts), dim=1)


def returning(outputs: Sequence[Tensor], function: Callable[..., object], /, *args: object, **kwargs: object) -> Call:
    def call() -> Sequence[Tensor]:
        function(*args, **kwargs)
        return outputs

    return call


def random(*shape: int, device: str) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=device)


def unwritten(*shape: int, device: str) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=device)


@cache
def text_positions(tokens: int, device: str) -> Tensor:
    """Scattered, as in a decode batch, and consecutive at prefill sizes. Layers share them."""
    if tokens > MAX_DECODE_TOKENS:
        return torch.arange(tokens, device=device) % TABLE_ROWS
    return torch.randint(TABLE_ROWS, (tokens,), generator=torch.Generator().manual_seed(0)).to(device)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """[tokens, heads, width] turned by [tokens, width / 2] angles, in FP32."""
    x, cos, sin = x.float(), cos[:, None], sin[:, None]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [(a * cos - b * sin).to(DTYPE), (b * cos + a * sin).to(DTYPE)]
    return torch.stack(turned, dim=-1).flatten(-2) if interleaved else torch.cat(turned, dim=-1)


@cache
def _prepared(workload: Workload, device: str) -> rk.Forward:
    return workload.construct().prepare(device)


@cache
def _compiled(workload: Workload) -> Callable[..., Sequence[Tensor]]:
    return torch.compile(workload.formula, fullgraph=True)
