"""Each op on a real model's geometry, with its result in float64 written out apart from the package's reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import rope_kernels as rk

MAX_TOKENS = 8192


class Step(NamedTuple):
    """One call on fixed buffers. `expected` reads them as they are when it is called. `draw` fills an input."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    execute: Callable[[Any], None]
    expected: Callable[[Any], Sequence[Tensor]]
    draw: Callable[[Tensor], object] = Tensor.normal_


class Model(NamedTuple):
    """`exact` says that the kernel has the torch backend's bits."""

    name: str
    construct: Callable[[], rk.Forward]
    step: Callable[[int, str], Step]
    exact: bool
    most_tokens: int = MAX_TOKENS


def _empty(device: str, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def _turn(x: Tensor, cos_sin: Tensor, *, adjacent: bool) -> Tensor:
    a, b = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
    rotated = torch.complex(a.double(), b.double()) * torch.complex(*cos_sin.double().chunk(2, dim=-1))[:, None]
    return torch.view_as_real(rotated).flatten(-2) if adjacent else torch.cat([rotated.real, rotated.imag], dim=-1)


def _turn_tail(x: Tensor, cos_sin: Tensor) -> Tensor:
    return torch.cat([x[..., :-64], _turn(x[..., -64:], cos_sin, adjacent=True)], dim=-1)


def _llama_rope(tokens: int, device: str) -> Step:
    q, k, _ = _empty(device, tokens, 48, 128).split([32, 8, 8], dim=1)
    q_out, k_out = _empty(device, tokens, 40, 128).split([32, 8], dim=1)
    positions = torch.randint(131_072, (tokens,), device=device)
    return Step(
        [q, k],
        [q_out, k_out],
        lambda op: op.execute(q, k, positions=positions, q_out=q_out, k_out=k_out),
        lambda op: [_turn(x, op.table[positions], adjacent=False) for x in (q, k)],
    )


def _moonvit_rope(tokens: int, device: str) -> Step:
    q, k, _ = _empty(device, tokens, 3, 12, 128).unbind(1)
    q_out, k_out = _empty(device, 2, tokens, 12, 128)
    positions = rk.grid_positions([(1, 128, 64)], device=device)[-tokens:]
    return Step(
        [q, k],
        [q_out, k_out],
        lambda op: op.execute(q, k, positions=positions, q_out=q_out, k_out=k_out),
        lambda op: [_turn(x, op.table[positions.flip(1)].mT.flatten(1), adjacent=True) for x in (q, k)],
    )


def _deepseek_tail(tokens: int, device: str) -> Step:
    x, out = _empty(device, 2, tokens, 8, 512)
    positions = torch.randint(65_536, (tokens,), device=device)
    return Step(
        [x],
        [out],
        lambda op: op.execute(x, positions=positions, out=out),
        lambda op: [_turn_tail(x, op.table[positions])],
    )


def _llama_mlp(tokens: int, device: str) -> Step:
    x, out = _empty(device, tokens, 2 * 14336), _empty(device, tokens, 14336)
    gate, up = x.chunk(2, dim=1)
    return Step([x], [out], lambda op: op.execute(x, out=out), lambda _: [torch.nn.functional.silu(gate.double()) * up])


def _in_fp8(y: Tensor) -> Sequence[Tensor]:
    """The codes before they are rounded, and a scale for each 128."""
    scales = torch.unflatten(y, 1, (-1, 128)).abs().amax(dim=2) / 448
    return [y / scales.repeat_interleave(128, dim=1), scales]


def _deepseek_mlp(tokens: int, device: str) -> Step:
    x, (codes, scales) = _empty(device, tokens, 2 * 18432), _FP8.allocate((tokens, 18432), device)
    gate, up = x.chunk(2, dim=1)
    return Step(
        [x],
        [codes, cast(Tensor, scales)],
        lambda op: op.execute(x, out=codes, scales_out=scales),
        lambda _: _in_fp8(torch.nn.functional.silu(gate.double()) * up),
    )


def _deepseek_tail_in_fp8(tokens: int, device: str) -> Step:
    x, (codes, scales) = _empty(device, tokens, 8, 512), _FP8.allocate((tokens, 8 * 512), device)
    positions = torch.randint(65_536, (tokens,), device=device)
    return Step(
        [x],
        [codes, cast(Tensor, scales)],
        lambda op: op.execute(x, positions=positions, out=codes, scales_out=scales),
        lambda op: _in_fp8(_turn_tail(x, op.table[positions]).flatten(1)),
    )


def _qwen_attention(tokens: int, device: str) -> Step:
    q, k, v = _empty(device, tokens, 80, 128).split([64, 8, 8], dim=1)
    q_out, (q_weight, k_weight) = _empty(device, tokens, 64, 128), _empty(device, 2, 128)
    k_cache, v_cache = _empty(device, 2, -(-tokens // 16), 16, 8, 128)
    positions = torch.arange(tokens, device=device) + 100
    inputs = {"positions": positions, "slots": positions - 100, "q_weight": q_weight, "k_weight": k_weight}

    def expected(op: Any) -> Sequence[Tensor]:
        normed = (
            torch.rms_norm(x.double(), [128], weight.double(), 1e-6) for x, weight in ((q, q_weight), (k, k_weight))
        )
        return [*(_turn(x, op.table[positions], adjacent=False) for x in normed), v.double()]

    return Step(
        [q, k, v, q_weight, k_weight],
        [q_out, k_cache.flatten(0, 1)[:tokens], v_cache.flatten(0, 1)[:tokens]],
        lambda op: op.execute(q, k, v, q_out=q_out, k_cache=k_cache, v_cache=v_cache, **inputs),
        expected,
    )


def _deepseek_attention(tokens: int, device: str) -> Step:
    q_nope, q_pe = _empty(device, tokens, 16, 576).split([512, 64], dim=2)
    latent, k_pe = _empty(device, tokens, 576).split([512, 64], dim=1)
    q_out, weight = _empty(device, tokens, 16, 576), _empty(device, 512)
    cache, slots = rk.latent_cache(-(-tokens // 64), 64, device=device), torch.arange(tokens, device=device)
    inputs = {"positions": slots + 100, "slots": slots, "q_nope": q_nope, "weight": weight}

    def expected(op: Any) -> Sequence[Tensor]:
        q, k = (_turn(x, op.table[inputs["positions"]], adjacent=True) for x in (q_pe, k_pe[:, None]))
        normed = torch.rms_norm(latent.double(), [512], weight.double(), 1e-6)
        return [torch.cat([q_nope, q], dim=2), torch.cat([normed, k[:, 0]], dim=1)]

    return Step(
        [q_nope, q_pe, latent, k_pe, weight],
        [q_out, cache.flatten(0, 1)[:tokens]],
        lambda op: op.execute(q_pe, latent, k_pe, q_out=q_out, cache=cache, **inputs),
        expected,
    )


def _qwen_gate_and_up(tokens: int, device: str) -> Step:
    x, weight, out = _empty(device, tokens, 1024), _empty(device, 2 * 3072, 1024), _empty(device, tokens, 3072)

    def expected(_: Any) -> Sequence[Tensor]:
        gate, up = (x.double() @ weight.double().T).bfloat16().double().chunk(2, dim=1)
        return [torch.nn.functional.silu(gate) * up]

    def draw(tensor: Tensor) -> None:
        """Quarters, whose sums are exact in any order."""
        tensor.random_(-2, 3).div_(4)

    return Step([x, weight], [out], lambda op: op.execute(x, weight, out=out), expected, draw)


_LLAMA = rk.Frequencies(500_000.0, rk.Llama3(factor=8, original_max_positions=8192))
_COMPRESSED = rk.Frequencies(160_000.0, rk.YaRN(factor=16, original_max_positions=65_536, amplitude=1.0))
_DEEPSEEK = rk.Frequencies(10_000.0, rk.YaRN(factor=40, original_max_positions=4096, amplitude=1.0))
_FP8 = rk.FP8(128, layout="columns")

MODELS = [
    Model(
        "RoPE, Llama-3.1-8B",
        lambda: rk.RoPEForward(num_heads=32, num_kv_heads=8, head_dim=128, frequencies=_LLAMA, max_positions=131_072),
        _llama_rope,
        exact=True,
    ),
    Model(
        "vision RoPE, Kimi K3 MoonViT",
        lambda: rk.VisionRoPEForward(num_heads=12, head_dim=128, frequencies=rk.Frequencies(), max_positions=512),
        _moonvit_rope,
        exact=True,
    ),
    Model(
        "tail RoPE, DeepSeek-V4.1 (TP8)",
        lambda: rk.TailRoPEForward(num_heads=8, head_dim=512, frequencies=_COMPRESSED, max_positions=65_536),
        _deepseek_tail,
        exact=True,
    ),
    Model(
        "silu_and_mul, Llama-3.1-8B", lambda: rk.ActivationForward("silu_and_mul", width=14336), _llama_mlp, exact=False
    ),
    Model(
        "norm + RoPE + cache, Qwen3-32B",
        lambda: rk.FusedRoPEForward(
            num_heads=64,
            num_kv_heads=8,
            head_dim=128,
            frequencies=rk.Frequencies(1e6),
            max_positions=40_960,
            cache_dtype=torch.bfloat16,
        ),
        _qwen_attention,
        exact=False,
    ),
    Model(
        "MLA prologue, DeepSeek-V3 (TP8)",
        lambda: rk.LatentRoPEForward(
            num_heads=16, nope_dim=512, norm="latent", frequencies=_DEEPSEEK, max_positions=163_840
        ),
        _deepseek_attention,
        exact=False,
    ),
    Model(
        "SiLU gate to FP8, DeepSeek-V3.2",
        lambda: rk.ActivationForward("silu_and_mul", width=18432, quantize=_FP8),
        _deepseek_mlp,
        exact=False,
    ),
    Model(
        "tail RoPE to FP8, DeepSeek-V4.1",
        lambda: rk.TailRoPEForward(
            num_heads=8, head_dim=512, frequencies=_COMPRESSED, max_positions=65_536, quantize=_FP8
        ),
        _deepseek_tail_in_fp8,
        exact=True,
    ),
    Model(
        "GEMM + SiLU gate, Qwen3-0.6B",
        lambda: rk.ProjectionForward(in_features=1024, then=rk.ActivationForward("silu_and_mul", width=3072)),
        _qwen_gate_and_up,
        exact=False,
        most_tokens=16,
    ),
]
