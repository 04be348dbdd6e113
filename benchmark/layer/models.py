"""The layers' shapes and tensors."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from benchmark.suites.fused import PAGE_SIZE, shuffled_slots
from benchmark.workload import DTYPE, random, text_positions

HEAD_DIM = 128
# Of the QKV weights of all the layers in a graph. It is several times L2.
LEAST_BYTES = 200e6


class Weights(NamedTuple):
    qkv: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    norms: Tensor
    head_norms: Tensor


class Batch(NamedTuple):
    """The layers share one cache, since they only write it. `inputs` are for a plain GEMM that is timed by itself."""

    hidden: Tensor
    positions: Tensor
    slots: Tensor
    k_cache: Tensor
    v_cache: Tensor
    inputs: dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    suite: ClassVar[str] = "layer"
    label: str
    hidden: int
    q_heads: int
    k_heads: int
    intermediate: int
    qk_norm: bool = True
    tokens: tuple[int, ...] = (1, 8, 16, 32, 128, 512, 4096)

    @property
    def widths(self) -> list[int]:
        """Of Q, K and V."""
        return [heads * HEAD_DIM for heads in (self.q_heads, self.k_heads, self.k_heads)]

    @property
    def layers(self) -> int:
        return max(8, round(LEAST_BYTES / (DTYPE.itemsize * self.hidden * sum(self.widths))))

    def weights(self, device: str) -> Weights:
        def matrix(rows: int, columns: int) -> Tensor:
            return random(rows, columns, device=device).mul_(columns**-0.5)

        return Weights(
            matrix(sum(self.widths), self.hidden),
            matrix(self.hidden, self.widths[0]),
            matrix(2 * self.intermediate, self.hidden),
            matrix(self.hidden, self.intermediate),
            *(1 + random(2, width, device=device) / 8 for width in (self.hidden, HEAD_DIM)),
        )

    def seeded_batch(self, tokens: int, device: str) -> Batch:
        torch.manual_seed(0)
        return self.batch(tokens, device)

    def batch(self, tokens: int, device: str) -> Batch:
        slots, pages = shuffled_slots(tokens, PAGE_SIZE, device)
        cache = torch.zeros(2, pages, PAGE_SIZE, self.k_heads, HEAD_DIM, dtype=DTYPE, device=device)
        hidden, attended, gated = (
            random(tokens, width, device=device) for width in (self.hidden, self.widths[0], self.intermediate)
        )
        inputs = {"output": attended, "down": gated}
        return Batch(hidden, text_positions(tokens, device), slots, cache[0], cache[1], inputs)


@cache
def stack(model: Model, device: str) -> list[Weights]:
    return [model.weights(device) for _ in range(model.layers)]


MODELS = [
    Model("Llama-3.1-8B", 4096, 32, 8, 14336, qk_norm=False),
    Model("Qwen3-8B", 4096, 32, 8, 12288),
    Model("Qwen3-32B, TP4", 5120, 16, 2, 6400),
    Model("Qwen3-0.6B", 1024, 16, 8, 3072),
]
