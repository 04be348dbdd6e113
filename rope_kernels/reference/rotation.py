"""The rotation, bit for bit as the kernels compute it."""

from typing import NamedTuple

import torch

from rope_kernels.spec import Angles, Rotation


class TokenAngles(NamedTuple):
    """`cos` and `sin` are [tokens, pairs]. `turns` is [tokens], and false for padding."""

    cos: torch.Tensor
    sin: torch.Tensor
    turns: torch.Tensor


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """To the type that the arithmetic uses: FP32, or float64 for a float64 tensor."""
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


def look_up(
    angles: Angles, pairs: int, table: torch.Tensor, sin: torch.Tensor | None, positions: torch.Tensor | None
) -> TokenAngles:
    """Each token's angles. `positions` is [tokens, axes], or None where the table has a row for each token."""
    if angles.storage == "complex":
        cos, sin = table.real, table.imag
    elif sin is None:
        cos, sin = table.chunk(2, dim=1)
    else:
        cos = table
    if positions is None:
        return TokenAngles(widen(cos), widen(sin), torch.ones(len(table), dtype=torch.bool, device=table.device))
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
    start, stop = rotation.rotary_offset, rotation.rotary_offset + rotation.rotary_dim
    if rotation.interleaved:
        first, second = slice(start, stop, 2), slice(start + 1, stop, 2)
    else:
        first, second = slice(start, start + rotation.pairs), slice(start + rotation.pairs, stop)
    a, b = widen(values[..., first]), widen(values[..., second])
    cos, sin = angles.cos[:, None].to(a.dtype), angles.sin[:, None].to(a.dtype)
    sin = -sin if rotation.inverse else sin
    new_a = fma(-b, sin, a * cos) if rotation.fma_order == "sin" else fma(a, cos, -(b * sin))
    new_b = fma(b, cos, a * sin) if rotation.fma_order == "cos" else fma(a, sin, b * cos)
    for channels, turned in ((first, new_a), (second, new_b)):
        out[..., channels] = torch.where(angles.turns[:, None, None], turned.to(out.dtype), out[..., channels])


def as_heads(tensor: torch.Tensor, head_dim: int) -> torch.Tensor:
    return tensor if tensor.dim() == 3 else tensor.unflatten(1, (-1, head_dim))


def rope(x: torch.Tensor, out: torch.Tensor, rotation: Rotation, angles: TokenAngles) -> None:
    x, out = as_heads(x, rotation.head_dim), as_heads(out, rotation.head_dim)
    if out.data_ptr() != x.data_ptr():
        out.copy_(x)
    rotate_into(out, x, rotation, angles)
