"""Activations at the models' MLP widths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

import rope_kernels as rk
from benchmark import peers
from benchmark.workload import Buffers, Call, Provider, Workload, random, returning, unwritten

# Every CUDA peer has these three.
COMMON_GATES = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")


def _clamped(g: Tensor, u: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    g = g.clamp(max=limit)
    return g * torch.sigmoid(alpha * g) * (u.clamp(-limit, limit) + beta)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "silu_and_mul": lambda g, u: silu(g) * u,
    "mul_and_silu": lambda g, u: g * silu(u),
    "gelu_and_mul": lambda g, u: gelu(g) * u,
    "gelu_tanh_and_mul": lambda g, u: gelu(g, approximate="tanh") * u,
    "fatrelu_and_mul": lambda g, u, threshold: torch.where(g > threshold, g, 0.0) * u,
    "silu_and_mul_with_clamp": _clamped,
    "swigluoai_and_mul": lambda g, u, alpha, limit: _clamped(g, u, limit, alpha, 1.0),
    "swiglustep_and_mul": lambda g, u, limit: silu(g).clamp(max=limit) * u.clamp(-limit, limit),
    "situ_and_mul": lambda g, u, beta, cap: beta * torch.tanh(g / beta) * torch.sigmoid(g) * cap * torch.tanh(u / cap),
    "gelu_new": lambda x: gelu(x, approximate="tanh"),
    "gelu_fast": lambda x: gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu_squared": lambda x: relu(x).square(),
}


@dataclass(frozen=True, kw_only=True)
class Activation(Workload):
    """`parameters` are in the order that vLLM takes them."""

    suite = "activation"
    tokens: tuple[int, ...] = (1, 16, 64, 256, 1024, 4096, 16384)
    name: str
    width: int
    parameters: tuple[tuple[str, Any], ...]

    @property
    def inputs(self) -> int:
        return 2 if "mul" in self.name else 1

    def construct(self) -> rk.Forward:
        return rk.ActivationForward(self.name, width=self.width, pdl=self.pdl, **dict(self.parameters))

    def buffers(self, tokens: int, device: str) -> Buffers:
        return Buffers(
            x=random(tokens, self.inputs * self.width, device=device), out=unwritten(tokens, self.width, device=device)
        )

    def bytes_moved(self, tokens: int) -> int:
        return tokens * 2 * (self.inputs + 1) * self.width

    def formula(self, x: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        wide = x.float()
        parts = (wide[:, ::2], wide[:, 1::2]) if self.name == "swigluoai_and_mul" else wide.chunk(self.inputs, dim=1)
        return [FORMULAS[self.name](*parts, *(value for _, value in self.parameters)).to(x.dtype)]

    def ours(self, buffers: Buffers) -> Call:
        op, x, out = self.op(buffers.x.device), buffers.x, buffers.out
        return lambda: op.execute(x, out=out) or (out,)

    def host_calls(self) -> dict[str, Provider]:
        function = getattr(rk, self.name)
        return {
            f"rk.{self.name}": lambda buffers: lambda: (function(buffers.x, out=buffers.out),),
            f"rk.{self.name}, allocating": lambda buffers: lambda: (function(buffers.x),),
            "vLLM, allocating": self.vllm_allocating,
        }

    def vllm_allocating(self, buffers: Buffers) -> Call:
        kernel = getattr(peers.vllm_ops(), self.name)
        x = buffers.x

        def call() -> Sequence[Tensor]:
            out = torch.empty((*x.shape[:-1], x.shape[-1] // 2), dtype=x.dtype, device=x.device)
            kernel(out, x)
            return (out,)

        return call

    def peers(self) -> dict[str, Provider]:
        found: dict[str, Provider] = {} if self.name == "swiglustep_and_mul" else {"vLLM": self.vllm}
        return found | ({"SGLang": self.sglang, "FlashInfer": self.flashinfer} if self.name in COMMON_GATES else {})

    def vllm(self, buffers: Buffers) -> Call:
        values = (value for _, value in self.parameters)
        return returning([buffers.out], getattr(peers.vllm_ops(), self.name), buffers.out, buffers.x, *values)

    def sglang(self, buffers: Buffers) -> Call:
        return returning(
            [buffers.out], getattr(peers.sglang("activation.activation"), self.name), buffers.x, buffers.out
        )

    def flashinfer(self, buffers: Buffers) -> Call:
        return returning(
            [buffers.out], getattr(peers.module("flashinfer.activation"), self.name), buffers.x, buffers.out
        )


def _widths(name: str, *widths: int, **parameters: float) -> list[Activation]:
    return [
        Activation(
            label=f"{name} {width}",
            name=name,
            width=width,
            parameters=tuple(parameters.items()),
            between_gemms=(name, width)
            in (("silu_and_mul", 14336), ("swigluoai_and_mul", 2880), ("situ_and_mul", 3072)),
        )
        for width in widths
    ]


WORKLOADS = [
    *_widths("silu_and_mul", 1536, 2048, 3420, 12288, 14336, 17408, 18432, 25600, 28672),
    *_widths("gelu_and_mul", 14336),
    *_widths("gelu_tanh_and_mul", 21504),
    *_widths("mul_and_silu", 14336),
    *_widths("fatrelu_and_mul", 14336, threshold=0.0),
    *_widths("silu_and_mul_with_clamp", 12288, limit=7.0, alpha=1.702, beta=1.0),
    *_widths("swigluoai_and_mul", 2880, 28672, alpha=1.702, limit=7.0),
    *_widths("swiglustep_and_mul", 14336, limit=7.0),
    *_widths("situ_and_mul", 3072, 28672, 33792, beta=4.0, linear_beta=25.0),
    *(workload for name in ("gelu_new", "gelu_fast", "gelu_quick", "relu_squared") for workload in _widths(name, 4096)),
]
