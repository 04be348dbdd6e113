"""DeepSeek V4.1's tail RoPE: out of place from per-token angles, and in place by position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers
from benchmark.workload import (
    TABLE_ROWS,
    Buffers,
    Call,
    Provider,
    Workload,
    as_heads,
    random,
    returning,
    rotated,
    text_positions,
    unwritten,
)

TAIL = 64
TABLES = {
    "base": rk.Frequencies(1e4),
    "compressed": rk.Frequencies(1.6e5, rk.YaRN(factor=16, original_max_positions=65536, amplitude=1.0)),
}


@dataclass(frozen=True, kw_only=True)
class Tail(Workload):
    suite = "tail"
    tokens: tuple[int, ...] = (1, 4, 4096, 16384)
    heads: int
    head_dim: int
    inverse: bool
    table: str

    def construct(self) -> rk.Forward:
        return rk.TailRoPEForward(num_heads=self.heads, head_dim=self.head_dim, inverse=self.inverse, pdl=self.pdl)

    def buffers(self, tokens: int, device: str) -> Buffers:
        cos, sin = angle_table(self.table, device)[text_positions(tokens, device)].chunk(2, dim=1)
        shape = (tokens, self.heads * self.head_dim)
        return Buffers(
            x=random(*shape, device=device),
            out=unwritten(*shape, device=device),
            cos=cos.contiguous(),
            sin=sin.contiguous(),
        )

    def bytes_moved(self, tokens: int) -> int:
        return tokens * 4 * (self.heads * self.head_dim + TAIL)

    def as_heads(self, x: Tensor) -> Tensor:
        return as_heads(x, self.head_dim)

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [buffers.cos, buffers.sin], []

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        (cos, sin), x = inputs, self.as_heads(x)
        return [torch.cat([x[..., :-TAIL], rotated(x[..., -TAIL:], cos, -sin if self.inverse else sin, True)], dim=-1)]

    def ours(self, buffers: Buffers) -> Call:
        x, out = self.as_heads(buffers.x), self.as_heads(buffers.out)
        return returning([out], self.op(x.device).execute, x, out=out, cos=buffers.cos, sin=buffers.sin)

    def peers(self) -> dict[str, Provider]:
        return {"cuDNN": self.cudnn}

    def cudnn(self, buffers: Buffers) -> Call:
        """Its bare kernel: the frontend's op admits SM100 alone. It has no opposite angle, so the sines are negated."""
        kernel = _cudnn_kernel(self.heads, self.head_dim)
        sin = -buffers.sin if self.inverse else buffers.sin
        tensors = [tensor.view(-1) for tensor in (buffers.x, buffers.cos, sin, buffers.out)]
        elements, outputs = buffers.x.numel(), [self.as_heads(buffers.out)]

        def call() -> Sequence[Tensor]:
            kernel(*tensors, torch.cuda.current_stream().cuda_stream, elements)
            return outputs

        return call


@dataclass(frozen=True, kw_only=True)
class TailInPlace(Tail):
    def construct(self) -> rk.Forward:
        table: dict[str, Any] = {"frequencies": TABLES[self.table], "max_positions": TABLE_ROWS}
        return rk.TailRoPEForward(
            num_heads=self.heads, head_dim=self.head_dim, inverse=self.inverse, pdl=self.pdl, **table
        )

    def buffers(self, tokens: int, device: str) -> Buffers:
        x = random(tokens, self.heads * self.head_dim, device=device)
        return Buffers(x=x, positions=text_positions(tokens, device), table=angle_table(self.table, device))

    def bytes_moved(self, tokens: int) -> int:
        return tokens * 4 * TAIL * (self.heads + 1)

    def formula_inputs(self, buffers: Buffers) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [buffers.positions], [buffers.table]

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        (positions, table), x = inputs, self.as_heads(x)
        cos, sin = table[positions].chunk(2, dim=1)
        x[..., -TAIL:] = rotated(x[..., -TAIL:], cos, -sin if self.inverse else sin, True)
        return [x]

    def ours(self, buffers: Buffers) -> Call:
        x = self.as_heads(buffers.x)
        return returning([x], self.op(x.device).execute, x, out=x, positions=buffers.positions)

    def peers(self) -> dict[str, Provider]:
        return {"vLLM": self.vllm, "SGLang Triton": self.sglang_triton} | (
            {"SGLang": self.sglang} if self.heads > 1 else {}
        )

    def vllm(self, buffers: Buffers) -> Call:
        x, rope = self.as_heads(buffers.x), peers.vllm_ops().rotary_embedding
        return returning(
            [x],
            rope,
            buffers.positions,
            x,
            None,
            self.head_dim,
            buffers.table,
            False,
            self.head_dim - TAIL,
            self.inverse,
        )

    def sglang(self, buffers: Buffers) -> Call:
        """Its text kernel, which needs a K: the last head plays that part."""
        x, rope = self.as_heads(buffers.x), peers.sglang("attention.rope").apply_rope_inplace
        table = _opposite_table(self.table) if self.inverse else buffers.table
        return returning([x], rope, x[:, :-1, -TAIL:], x[:, -1:, -TAIL:], table, buffers.positions, is_neox=False)

    def sglang_triton(self, buffers: Buffers) -> Call:
        x, dsv4 = self.as_heads(buffers.x), peers.sglang("attention.dsv4.rope")
        dsv4.set_batched_rope(True)
        return returning(
            [x],
            dsv4.apply_rotary_emb_triton,
            x[..., -TAIL:],
            complex_table(self.table),
            buffers.positions,
            self.inverse,
        )


@cache
def angle_table(name: str, device: str) -> Any:
    op = rk.TailRoPEForward(num_heads=1, head_dim=TAIL, frequencies=TABLES[name], max_positions=TABLE_ROWS)
    return op.prepare(device, backend="torch").table


@cache
def complex_table(name: str, device: str = "cuda") -> Tensor:
    return torch.complex(*angle_table(name, device).chunk(2, dim=1))


@cache
def _opposite_table(name: str) -> Tensor:
    return torch.cat([complex_table(name).real, -complex_table(name).imag], dim=1)


@cache
def _cudnn_kernel(heads: int, head_dim: int) -> Any:
    launch = peers.module("cudnn.rope.frost.tail").launch
    cutlass, cute = peers.module("cutlass"), peers.module("cutlass.cute")
    x, angles = (
        cute.runtime.make_fake_tensor(dtype, (cute.sym_int(64),), (1,), assumed_align=16)
        for dtype in (cutlass.BFloat16, cutlass.Float32)
    )
    vector = 16 if (heads, head_dim) == (64, 512) else 8  # the frontend's choice
    arguments = (
        x,
        angles,
        angles,
        x,
        cute.runtime.make_fake_stream(),
        cutlass.Int64(0),
        heads,
        head_dim,
        False,
        vector,
    )
    return cute.compile(launch, *arguments, options="--enable-tvm-ffi")


_ROLES = [
    ("query TP1", 64, 512),
    ("output TP1", 64, 512),
    ("index query TP1", 32, 128),
    ("query TP8", 8, 512),
    ("output TP8", 8, 512),
    ("index query TP8", 4, 128),
    ("KV", 1, 512),
    ("index key", 1, 128),
]

WORKLOADS = [
    kind(
        label=f"{role} {heads}x{head_dim}, {'in place' if kind is TailInPlace else table}",
        heads=heads,
        head_dim=head_dim,
        inverse=role.startswith("output"),
        table=table,
        between_gemms=role == "query TP8" and table == "compressed",
    )
    for kind, table in [(Tail, "base"), (Tail, "compressed"), (TailInPlace, "compressed")]
    for role, heads, head_dim in _ROLES
]
