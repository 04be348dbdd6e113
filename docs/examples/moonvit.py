"""A random-weight MoonViT with Kimi K3's geometry, over images of different sizes, with one prepared op."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import rope_kernels as rk

LAYERS, HIDDEN, MLP_WIDTH, HEADS, HEAD_DIM = 27, 1024, 4096, 12, 128

Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 3 * HEADS * HEAD_DIM))
        self.project = nn.Linear(HEADS * HEAD_DIM, HIDDEN)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, MLP_WIDTH), nn.GELU("tanh"), nn.Linear(MLP_WIDTH, HIDDEN)
        )

    def forward(self, x: Tensor, rotate: Rotate) -> Tensor:
        q, k, v = self.qkv(x).view(-1, 3, HEADS, HEAD_DIM).unbind(1)
        q, k, v = (heads.transpose(0, 1)[None] for heads in (*rotate(q, k), v))
        x = x + self.project(nn.functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        return x + self.mlp(x)


def fused(rope: rk.VisionRoPEForward, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    rope.execute(q, k, q_out=q, k_out=k, positions=positions)
    return q, k


def unfused(freqs_cis: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    q, k = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * freqs_cis[:, None] for x in (q, k))
    return torch.view_as_real(q).flatten(-2).bfloat16(), torch.view_as_real(k).flatten(-2).bfloat16()


def complex_table(positions: Tensor) -> Tensor:
    frequencies = 1 / 10000 ** (torch.arange(0, HEAD_DIM, 4, device=positions.device) / HEAD_DIM)
    angles = (positions.flip(1)[:, None, :] * frequencies[:, None]).flatten(1)
    return torch.polar(torch.ones_like(angles), angles)


class Run(NamedTuple):
    output: Tensor
    milliseconds: float


@torch.no_grad()
def encode(blocks: nn.ModuleList, patches: Tensor, rotate: Rotate) -> Run:
    times = []
    for _ in range(7 if patches.is_cuda else 1):
        start, x = time.perf_counter(), patches
        for block in blocks:
            x = block(x, rotate)
        x[0, 0].item()  # waits for the device
        times.append(1e3 * (time.perf_counter() - start))
    return Run(x, statistics.median(times))


def prepare(device: str) -> rk.VisionRoPEForward:
    rope = rk.VisionRoPEForward(num_heads=HEADS, head_dim=HEAD_DIM, frequencies=rk.Frequencies(), max_positions=512)
    return rope.prepare(device)


def main(rope: rk.VisionRoPEForward, device: str) -> list[float]:
    with torch.device(device):
        blocks = nn.ModuleList(Block().bfloat16() for _ in range(LAYERS))
    similarities = []
    for grid in [(1, 16, 16), (1, 26, 38), (1, 64, 64), (2, 64, 96)] if device == "cuda" else [(1, 2, 3), (2, 3, 2)]:
        positions = rk.grid_positions([grid], device=device)
        patches = torch.randn(len(positions), HIDDEN, dtype=torch.bfloat16, device=device)
        ours = encode(blocks, patches, partial(fused, rope, positions))
        stock = encode(blocks, patches, partial(unfused, complex_table(positions)))
        similarities.append(
            torch.cosine_similarity(*(run.output.double().flatten() for run in (ours, stock)), dim=0).item()
        )
        print(f"{grid}: {ours.milliseconds:.2f} ms, unfused {stock.milliseconds:.2f} ms, cosine {similarities[-1]:.6f}")
    return similarities


if __name__ == "__main__":
    target = "cuda" if torch.cuda.is_available() else "cpu"
    main(prepare(target), target)
