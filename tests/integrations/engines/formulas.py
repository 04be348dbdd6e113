"""The oracle's formulas, on tensors as the engines hold them."""

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support import oracle


def rope(x, positions, table, head_dim, is_neox=True, section=None, alternating=False, **options):
    """In float64. `positions` are `[T]` or `[3, T]`."""
    axes = positions.T if positions.dim() == 2 else positions[:, None].expand(-1, 3)
    angles = oracle.gather(table, axes, oracle.pair_sources(table.shape[1] // 2, section, alternating))
    heads = x.double().reshape(len(axes), -1, head_dim)
    return oracle.rotate(heads, *angles, interleaved=not is_neox, **options).view(x.shape)


def quantize(heads, scale, dtype):
    """`[T, H, D]`, with one scale or one for each head."""
    limit = torch.finfo(dtype).max
    return (heads.float() / scale.reshape(-1, 1)).clamp(-limit, limit).to(dtype)


def quantize_groups(x, group, floor=1e-10):
    """E4M3 codes, and a scale for each group of a row."""
    groups = x.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(dim=2).clamp(min=floor) / 448
    return (groups / scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scales


def dequantize(codes, scales):
    """Each scale is for a block of the codes, and the blocks are alike, or have 128 but for the last."""
    scales = torch.atleast_2d(scales).double()
    for axis in (0, 1):
        block, rest = divmod(codes.shape[axis], scales.shape[axis])
        scales = scales.repeat_interleave(128 if rest else block, axis).narrow(axis, 0, codes.shape[axis])
    return codes.double() * scales


def scaled_product(x, weight, x_scale, weight_scale, bias=None):
    """`weight` is `[K, N]`."""
    return dequantize(x, x_scale) @ dequantize(weight, weight_scale) + (0 if bias is None else bias)


def add_and_normalize(x, residual, weight, eps):
    x.copy_(oracle.rms_norm(residual.add_(x), eps, weight))


@dataclass
class Sequence:
    """The slots of a sequence's tokens. The last `new` of them are this step's first rows, and any more are padding."""

    slots: torch.Tensor
    new: int

    def attend(self, q, keys, values, scale):
        """`q` is `[T, H, D]`, and the others are a whole cache as `[slots, H, D]`."""
        heads = (x.double().transpose(0, 1) for x in (q[: self.new], keys[self.slots], values[self.slots]))
        causal = torch.ones(self.new, len(self.slots), dtype=torch.bool).tril(len(self.slots) - self.new)
        out = torch.zeros(*q.shape[:2], values.shape[2], dtype=torch.float64)
        out[: self.new] = scaled_dot_product_attention(*heads, causal, scale=scale, enable_gqa=True).transpose(0, 1)
        return out
