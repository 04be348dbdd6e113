"""The rotation, bit for bit as the kernels compute it."""

from typing import Any, NamedTuple

import torch

from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.spec import Rotation


class TokenAngles(NamedTuple):
    """Each token's angles: `cos` and `sin` are [tokens, pairs]. `rotates` is [tokens], and false for padding."""

    cos: torch.Tensor
    sin: torch.Tensor
    rotates: torch.Tensor


def run(spec: RopeSpec, tensors: Any) -> None:
    angles, head_dim = token_angles(spec, tensors), spec.rotation.head_dim
    for x, out in [(tensors.q, tensors.q_out), *([(tensors.k, tensors.k_out)] if spec.k_heads else [])]:
        if out.data_ptr() != x.data_ptr():
            as_heads(out, head_dim).copy_(as_heads(x, head_dim))
        rotate_into(as_heads(out, head_dim), as_heads(x, head_dim), spec.rotation, angles)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Cast to the type that the arithmetic uses: FP32, or float64 for a float64 tensor."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """a * b + c with one rounding, to FP32."""
    if c.dtype is torch.float64:
        return a * b + c
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    # Rounding to float64 and then to FP32 could round a near-tie twice. Forcing an inexact sum's last bit to 1, on
    # the side of the exact value, prevents that. The error term is Knuth's two-sum.
    virtual = total - product
    error = (product - (total - virtual)) + (addend - virtual)
    even_and_inexact = (total.view(torch.int64) & 1 == 0) & (error.abs() > 0)
    return torch.where(even_and_inexact, torch.nextafter(total, error * torch.inf), total).float()


def token_angles(spec: RopeSpec, tensors: Any) -> TokenAngles:
    angles, pairs, table = spec.angles, spec.rotation.pairs, tensors.table
    if angles.storage == "complex":
        cos, sin = table.real, table.imag
    else:
        cos, sin = table.chunk(2, dim=1) if angles.storage == "halves" else (table, tensors.sin)
    if not angles.axes:
        return TokenAngles(widen(cos), widen(sin), torch.ones(len(table), dtype=torch.bool, device=table.device))
    positions = tensors.positions
    if positions.dim() == 1:
        positions = positions[:, None].expand(-1, angles.axes)
    elif angles.routing.startswith("mrope"):
        positions = positions.T
    axis, column = angles.route(torch.arange(pairs, device=table.device))
    rows = positions.long()[:, axis + torch.zeros_like(column)]
    inside = (rows >= 0) & (rows < len(table))
    if not len(table):
        cos = sin = cos.new_zeros(1, cos.shape[1])
    cos, sin = (torch.where(inside, widen(part[rows * inside, column]), torch.nan) for part in (cos, sin))
    return TokenAngles(cos, sin, (positions >= 0).all(dim=1))


def rotate_into(out: torch.Tensor, values: torch.Tensor, rotation: Rotation, angles: TokenAngles) -> None:
    """Write the rotation of `values` to the rotating channels of `out`, except in padding rows.

    Both are [tokens, heads, head_dim], and they may be the same tensor.
    """
    first, second = pair_channels(rotation)
    cos, sin = angles.cos[:, None], angles.sin[:, None]
    results = rotate_pairs(rotation, widen(values[..., first]), widen(values[..., second]), cos, sin, cos, sin)
    for channels, result in zip((first, second), results, strict=True):
        out[..., channels] = torch.where(angles.rotates[:, None, None], result.to(out.dtype), out[..., channels])


def rotated(
    x: torch.Tensor, rotation: Rotation, angles: TokenAngles | None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A copy of `x` in `dtype`, rotated before it is rounded. With no angles it is only rounded."""
    result = x.to(dtype or x.dtype, memory_format=torch.contiguous_format, copy=True)
    if angles is not None:
        rotate_into(result, x, rotation, angles)
    return result


def pair_channels(rotation: Rotation) -> tuple[slice, slice]:
    """The first channels of the pairs, and the second."""
    start, stop = rotation.rotary_offset, rotation.rotary_offset + rotation.rotary_dim
    if rotation.interleaved:
        return slice(start, stop, 2), slice(start + 1, stop, 2)
    return slice(start, start + rotation.pairs), slice(start + rotation.pairs, stop)


def rotate_pairs(
    rotation: Rotation, a: torch.Tensor, b: torch.Tensor, *angles: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The rotated pairs. `angles` are the cosines and sines for the first results, and then for the second."""
    c, s, c2, s2 = (part.to(a.dtype) for part in angles)
    if rotation.inverse:  # the transpose
        s, s2 = -s2, -s
    first = fma(-b, s, a * c) if rotation.fma_order == "sin" else fma(a, c, -(b * s))
    return first, fma(b, c2, a * s2) if rotation.fma_order == "cos" else fma(a, s2, b * c2)


def as_heads(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    return tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_dim))
