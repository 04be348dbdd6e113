"""The tensors of latent attention as engines hold them, the prologue in PyTorch, and the check of a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark.suites.fused import EPS, shuffled_slots
from benchmark.suites.tail import TABLES, TAIL, angle_table
from benchmark.workload import DTYPE, TABLE_ROWS, Buffers, Call, Workload, random, returning, rotated, text_positions

FP8 = torch.float8_e4m3fn
TABLE = "compressed"
PAGE_SIZE = 64
# The channels of a projected head that come before those that turn.
STILL = 128
# For each packed format, the values that share a scale, and the least that their largest counts as.
GROUPS = {"v3.2": (128, 0.0448), "v4": (64, 1e-4)}


@dataclass(frozen=True, kw_only=True)
class Latent(Workload):
    """`x` is the latent and `k_pe`. Each provider returns the cache, and then Q if there is one."""

    suite = "latent"
    tokens: tuple[int, ...] = (1, 16, 64, 256, 1024, 4096, 16384)
    heads: int = 0
    latent_dim: int = 512
    nope_dim: int = 0
    norm: Any = None
    cache_format: Any = None

    @property
    def is_static(self) -> bool:
        return isinstance(self.cache_format, rk.StaticFP8)

    def construct(self) -> rk.Forward:
        return rk.LatentRoPEForward(
            num_heads=self.heads,
            latent_dim=self.latent_dim,
            nope_dim=self.nope_dim,
            norm=self.norm,
            eps=EPS,
            q_format=self.cache_format if self.is_static else None,
            cache_format=self.cache_format,
            frequencies=TABLES[TABLE],
            max_positions=TABLE_ROWS,
            pdl=self.pdl,
        )

    def buffers(self, tokens: int, device: str) -> Buffers:
        """A latent that an earlier kernel has normalized is a tensor of its own, except in DeepSeek V4."""
        x, (slots, pages) = (
            random(tokens, self.latent_dim + TAIL, device=device),
            shuffled_slots(tokens, PAGE_SIZE, device),
        )
        return Buffers(
            x=x,
            latent=x[:, :-TAIL] if self.norm or self.cache_format == "v4" else x[:, :-TAIL].contiguous(),
            k_pe=x[:, -TAIL:],
            weight=1 + random(self.latent_dim + TAIL * (self.norm == "row"), device=device) / 8,
            cache=rk.latent_cache(pages, PAGE_SIZE, cache_format=self.cache_format, device=device),
            positions=text_positions(tokens, device),
            slots=slots,
            table=angle_table(TABLE, device),
            scale=_one(device),
            **self.queries(tokens, device),
        )

    def queries(self, tokens: int, device: str) -> dict[str, Tensor | None]:
        """`q_pe`, `q_nope` and `q_out`."""
        raise NotImplementedError

    def bytes_moved(self, tokens: int) -> int:
        row = rk.latent_cache(1, 1, cache_format=self.cache_format, device="meta").nbytes
        q = self.heads * (self.nope_dim + TAIL) * (3 if self.is_static else 4)
        return tokens * (q + 2 * (self.latent_dim + TAIL) + row + 4 * TAIL)

    def ours(self, buffers: Buffers) -> Call:
        scale = buffers.scale if self.is_static else None
        return returning(
            self.outputs(buffers),
            self.op(buffers.x.device).execute,
            *(buffers.q_pe, buffers.latent, buffers.k_pe),
            **{name: getattr(buffers, name) for name in ("positions", "q_out", "cache", "slots", "q_nope")},
            weight=buffers.weight if self.norm else None,
            q_scale=scale,
            cache_scale=scale,
        )

    def outputs(self, buffers: Buffers) -> list[Tensor]:
        return [buffers.cache, *[buffers.q_out] * bool(self.heads)]

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        queries = [q for q in (buffers.q_pe, buffers.q_nope) if q is not None]
        pages = buffers.cache if buffers.cache.is_contiguous() else buffers.cache._base
        return [buffers.positions, buffers.slots, pages, *queries], [buffers.table, buffers.weight, buffers.scale]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        positions, slots, pages, *queries, table, weight, scale = inputs
        (cos, sin), row = table[positions].chunk(2, dim=1), x.float()
        if self.norm:
            normed = torch.rms_norm(row[:, : len(weight)], [len(weight)], weight.float(), EPS)
            row = torch.cat([normed, row[:, len(weight) :]], dim=1)
        latent, k_pe = row[:, :-TAIL].to(DTYPE), rotated(row[:, None, -TAIL:], cos, sin, True)[:, 0]
        self._write(pages, slots // PAGE_SIZE, slots % PAGE_SIZE, latent, k_pe, scale)
        if not self.heads:
            return [pages]
        q = rotated(queries[0], cos, sin, True)
        return pages, self._stored(torch.cat([queries[1], q], dim=2), scale) if self.nope_dim else q

    def agrees(self, outputs: Sequence[Tensor], expected: Sequence[Tensor], buffers: Buffers) -> bool:
        """A peer's scale or rounding may differ a little, so each token must be close as a whole."""
        (cache, *q), (wanted_cache, *wanted_q) = outputs, expected
        pairs = [(self.read(cache, buffers.slots), self.read(wanted_cache, buffers.slots))]
        pairs += [(a.flatten(1).float(), b.flatten(1).float()) for a, b in zip(q, wanted_q, strict=True)]
        bound = 2**-4 if self.cache_format else 2**-6
        return all(bool(((a - b).norm(dim=1) < bound * b.norm(dim=1)).all()) for a, b in pairs)

    def _stored(self, y: Tensor, scale: Tensor) -> Tensor:
        return (y.float() / scale).clamp(-448, 448).to(FP8) if self.is_static else y

    def _write(self, pages: Tensor, page: Tensor, row: Tensor, latent: Tensor, k_pe: Tensor, scale: Tensor) -> None:
        if self.cache_format not in GROUPS:
            pages[page, row] = self._stored(torch.cat([latent, k_pe], dim=1), scale)
            return
        group, floor = GROUPS[self.cache_format]
        groups = torch.unflatten(latent.float(), 1, (-1, group))
        exponents = (groups.abs().amax(dim=2).clamp(min=floor) / 448).log2().ceil()
        codes = (groups * (-exponents).exp2()[..., None]).to(FP8).flatten(1)
        scales = exponents.exp2() if self.cache_format == "v3.2" else (exponents + 127).to(torch.uint8)
        data = torch.cat([part.view(torch.uint8) for part in (codes, scales, k_pe)], dim=1)
        pages.flatten(1)[page[:, None], self._packed_columns(row)] = data

    def read(self, pages: Tensor, slots: Tensor) -> Tensor:
        page, row = slots // PAGE_SIZE, slots % PAGE_SIZE
        if self.cache_format not in GROUPS:
            return pages.view(torch.uint8)[page, row].view(pages.dtype).float()
        parts = self._packed_columns(row).tensor_split([self.latent_dim, -2 * TAIL], dim=1)
        codes, scales, k_pe = (pages.flatten(1)[page[:, None], columns] for columns in parts)
        steps = scales.view(torch.float32) if self.cache_format == "v3.2" else (scales - 127.0).exp2()
        latent = codes.view(FP8).float() * steps.repeat_interleave(GROUPS[self.cache_format][0], dim=1)
        return torch.cat([latent, k_pe.view(DTYPE).float()], dim=1)

    def _packed_columns(self, row: Tensor) -> Tensor:
        """Where in its page each byte of a row's codes, scales and `k_pe` lies."""
        row, byte = row[:, None], torch.arange(656, device=row.device)
        if self.cache_format == "v3.2":
            return 656 * row + byte
        return torch.cat([576 * row + byte[:448], 576 * PAGE_SIZE + 8 * row + byte[:7], 576 * row + byte[448:576]], 1)


def projected_q_pe(tokens: int, heads: int, device: str) -> Tensor:
    return random(tokens, heads, STILL + TAIL, device=device)[..., STILL:]


@cache
def _one(device: str) -> Tensor:
    """The only scale that every peer takes alike: some multiply by it, and some have none."""
    return torch.ones(1, device=device)
