"""The formulas, written out apart from the package. Only `fma` is shared, and it is tested against fractions."""

import math

import torch

from rope_kernels.ops.rope.reference import fma


def pair_sources(pairs, section=None, interleaved=False, layout=None):
    """For each pair, the position axis that turns it and its column of the table."""
    if layout == "moonvit":
        return [(axis, column) for column in range(pairs // 2) for axis in (1, 0)]
    if layout == "qwen_vl":
        return [(axis, column) for axis in (0, 1) for column in range(pairs // 2)]
    axes = [0] * pairs
    if section and interleaved:
        for axis in (1, 2):
            for pair in range(axis, min(pairs, 3 * section[axis]), 3):
                axes[pair] = axis
    elif section:
        axes = [axis for axis, count in enumerate(section) for _ in range(count)]
    return list(zip(axes, range(pairs), strict=True))


def gather(table, positions, sources):
    """(cos, sin, padding) for [tokens, axes] positions."""
    axes, columns = torch.tensor(sources, device=table.device).T
    rows = positions.long()[:, axes]
    safe = rows.clamp(0, len(table) - 1)
    parts = (table[safe, columns], table[safe, columns + table.shape[1] // 2])
    return *(part.float().masked_fill(rows >= len(table), math.nan) for part in parts), (positions < 0).any(dim=1)


def rotate(x, cos, sin, padding, *, offset=0, interleaved=False, inverse=False, fma_order="cos"):
    """[tokens, heads, head_dim]: bit for bit in its own dtype, or without rounding for float64."""
    pair = torch.arange(cos.shape[1], device=x.device)
    first = offset + (2 * pair if interleaved else pair)
    second = first + (1 if interleaved else len(pair))
    wide = torch.float64 if x.dtype is torch.float64 else torch.float32
    a, b = x[..., first].to(wide), x[..., second].to(wide)
    c, s = cos[:, None].to(wide), (-sin if inverse else sin)[:, None].to(wide)
    formulas = {
        "cos": lambda: (fma(a, c, -(b * s)), fma(b, c, a * s)),
        "sin": lambda: (fma(-b, s, a * c), fma(a, s, b * c)),
        "complex": lambda: (fma(a, c, -(b * s)), fma(a, s, b * c)),
    }
    out = x.clone()
    out[..., first], out[..., second] = (value.to(x.dtype) for value in formulas[fma_order]())
    return torch.where(padding[:, None, None], x, out)


def rms_norm(x, eps, weight=None, weight_offset=0.0):
    x = x.double()
    normed = x / (x.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    return normed if weight is None else normed * (weight.double() + weight_offset)


def by_head(scale, heads):
    """[heads, 1], from a scale for each equal run of heads."""
    return scale.flatten()[torch.arange(heads) * scale.numel() // heads, None]


def quantize(x, scale, dtype=torch.float8_e4m3fn):
    largest = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}[dtype]
    return (x.float() / by_head(scale, x.shape[1])).clamp(-largest, largest).to(dtype)


def _gelu(x):
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


def _gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _clamped(g, u, limit, alpha=1.0, beta=0.0):
    g = g.clamp(max=limit)
    return g * (alpha * g).sigmoid(), u.clamp(-limit, limit) + beta


def _situ(g, u, beta=1.0, linear_beta=None):
    return beta * (g / beta).tanh() * g.sigmoid(), linear_beta * (u / linear_beta).tanh() if linear_beta else u


# Each gives the activated gate and its multiplier.
GATED = {
    "silu_and_mul": lambda g, u: (g * g.sigmoid(), u),
    "mul_and_silu": lambda g, u: (u * u.sigmoid(), g),
    "gelu_and_mul": lambda g, u: (_gelu(g), u),
    "gelu_tanh_and_mul": lambda g, u: (_gelu_tanh(g), u),
    "fatrelu_and_mul": lambda g, u, threshold=0.0: (torch.where(g > threshold, g, 0.0), u),
    "silu_and_mul_with_clamp": _clamped,
    "swigluoai_and_mul": lambda g, u, alpha=1.702, limit=7.0: _clamped(g, u, limit, alpha, 1.0),
    "swiglustep_and_mul": lambda g, u, limit=7.0: ((g * g.sigmoid()).clamp(max=limit), u.clamp(-limit, limit)),
    "situ_and_mul": _situ,
}
PLAIN = {
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_quick": lambda x: x * (1.702 * x).sigmoid(),
    "relu_squared": lambda x: x.clamp(min=0) ** 2,
}
# Each activation with its defaults, then with the parameters of real models.
ACTIVATIONS = [(name, {"limit": 10.0} if "clamp" in name else {}) for name in (*GATED, *PLAIN)] + [
    ("fatrelu_and_mul", {"threshold": 0.25}),
    ("silu_and_mul_with_clamp", {"limit": 7.0, "alpha": 1.702, "beta": 1.0}),
    ("situ_and_mul", {"beta": 4.0, "linear_beta": 25.0}),
]


def activate(name, x, **parameters):
    x = x.double()
    if name in PLAIN:
        return PLAIN[name](x)
    g, u = (x[..., ::2], x[..., 1::2]) if name == "swigluoai_and_mul" else x.chunk(2, dim=-1)
    gate, multiplier = GATED[name](g, u, **parameters)
    return gate * multiplier
