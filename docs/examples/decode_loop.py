"""A decode loop over one attention layer: a CUDA graph for each padded batch size, and a paged cache."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import rope_kernels as rk

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128
PAGE_SIZE, PAGES_PER_SEQUENCE, MAX_BATCH = 4, 4, 4
MAX_LENGTH = PAGE_SIZE * PAGES_PER_SEQUENCE


class Decoder:
    def __init__(self, device: str) -> None:
        self.op = rk.FusedRoPEForward(
            num_heads=Q_HEADS,
            num_kv_heads=KV_HEADS,
            head_dim=HEAD_DIM,
            frequencies=rk.Frequencies(1e6),
            max_positions=MAX_LENGTH,
            cache_dtype=torch.bfloat16,
        ).prepare(device)
        values = {"dtype": torch.bfloat16, "device": device}
        self.weight = 1 + torch.randn(HEAD_DIM, **values) / 8
        self.cache = torch.zeros(2, MAX_BATCH * PAGES_PER_SEQUENCE, PAGE_SIZE, KV_HEADS, HEAD_DIM, **values)
        # A graph reads and writes fixed addresses, so each step copies its inputs into these.
        self.qkv = torch.zeros(MAX_BATCH, Q_HEADS + 2 * KV_HEADS, HEAD_DIM, **values)
        self.positions, self.slots = torch.full((2, MAX_BATCH), -1, device=device)
        self.pages = torch.zeros(MAX_BATCH, PAGES_PER_SEQUENCE, dtype=torch.int64, device=device)
        self.attended = torch.zeros(MAX_BATCH, Q_HEADS, HEAD_DIM, **values)
        self.steps = {batch: self.capture(batch) for batch in (1, 2, MAX_BATCH)}

    def forward(self, batch: int) -> None:
        q, k, v = self.qkv[:batch].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        positions, slots, (k_cache, v_cache) = self.positions[:batch], self.slots[:batch], self.cache
        self.op.execute(
            q, k, v, positions=positions, q_out=q, q_weight=self.weight, k_weight=self.weight,
            k_cache=k_cache, v_cache=v_cache, slots=slots,
        )  # fmt: skip
        # An engine has a paged attention kernel here.
        keys, values = self.cache[:, self.pages[:batch]].flatten(2, 3).transpose(2, 3)
        seen = torch.arange(MAX_LENGTH, device=q.device) <= positions.clamp(min=0)[:, None, None, None]
        self.attended[:batch] = scaled_dot_product_attention(q[:, :, None], keys, values, seen, enable_gqa=True)[
            :, :, 0
        ]

    def capture(self, batch: int) -> Callable[[], None]:
        if not self.qkv.is_cuda:
            return lambda: self.forward(batch)
        self.forward(batch)  # torch's attention needs a warm-up before a capture, though the op does not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.forward(batch)
        return graph.replay

    def step(self, qkv: Tensor, position: int, pages: Tensor) -> Tensor:
        """One token of each live sequence. The padding rows keep position and slot -1, so they cache nothing."""
        live = len(qkv)
        self.positions.fill_(-1)
        self.slots.fill_(-1)
        self.qkv[:live], self.pages[:live], self.positions[:live] = qkv, pages, position
        self.slots[:live] = pages[:, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        self.steps[min(batch for batch in self.steps if batch >= live)]()
        return self.attended[:live].clone()


def whole_sequence(decoder: Decoder, qkv: Tensor) -> Tensor:
    """Causal attention over one sequence in plain FP32 PyTorch, with no cache."""
    q, k, v = qkv.float().transpose(0, 1).split([Q_HEADS, KV_HEADS, KV_HEADS])
    cos, sin = (half.repeat(1, 2) for half in decoder.op.table[: len(qkv)].chunk(2, dim=1))
    q, k = (torch.rms_norm(x, [HEAD_DIM], decoder.weight.float(), 1e-6) for x in (q, k))
    q, k = (x * cos + torch.cat([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], dim=-1) * sin for x in (q, k))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)


def main(device: str) -> float:
    decoder, lengths = Decoder(device), [16, 11, 7, 3]
    qkv = torch.randn(MAX_BATCH, MAX_LENGTH, Q_HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    pages = torch.randperm(MAX_BATCH * PAGES_PER_SEQUENCE, device=device).view(MAX_BATCH, -1)
    decoded = torch.zeros(MAX_BATCH, MAX_LENGTH, Q_HEADS, HEAD_DIM, device=device)
    for position in range(MAX_LENGTH):
        live = sum(length > position for length in lengths)
        decoded[:live, position] = decoder.step(qkv[:live, position], position, pages[:live])
    expected = torch.cat([whole_sequence(decoder, qkv[row, :length]) for row, length in enumerate(lengths)])
    actual = torch.cat([decoded[row, :length] for row, length in enumerate(lengths)])
    error = ((actual - expected).norm() / expected.norm()).item()
    print(f"decoded {sum(lengths)} tokens: relative error {error:.4f} against uncached FP32 attention")
    return error


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
