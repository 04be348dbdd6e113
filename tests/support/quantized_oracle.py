"""The formats, written out apart from the package: in float64, with a table of each type's values."""

import math
from typing import NamedTuple

import torch

import rope_kernels as rk
from tests.support.memory import assert_same_bits

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E4M3 = [code * 2.0**-9 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)]


class Quantized(NamedTuple):
    """`codes` has a byte a value. `defined` is false in a group that is not finite, which may have any codes."""

    codes: torch.Tensor
    defined: torch.Tensor
    scales: torch.Tensor | None
    values: torch.Tensor


def is_fp4(fmt):
    return isinstance(fmt, rk.MXFP4 | rk.NVFP4)


def group_of(fmt, width):
    return {rk.MXFP4: 32, rk.NVFP4: 16}.get(type(fmt)) or getattr(fmt, "group", None) or width


def fp32(exact):
    """Float64 has enough bits that this second rounding of a product or a quotient changes nothing."""
    return exact.float().double()


def nearest(table, x):
    """The code and the value. A tie goes to the even code, and a NaN gets the code after the last."""
    values = torch.tensor(table, dtype=torch.float64, device=x.device)
    halfway, magnitude = (values[1:] + values[:-1]) / 2, x.abs().contiguous()
    down, up = (torch.searchsorted(halfway, magnitude, right=right) for right in (False, True))
    code = torch.where(down % 2 == 0, down, up)
    value = torch.where(x.isnan(), math.nan, values[code].copysign(x))
    sign = 8 if table is E2M1 else 128
    return torch.where(x.isnan(), sign - 1, code + sign * x.signbit()), value


def power_of_two(x):
    fraction, _ = torch.frexp(x)
    return torch.where(fraction == 0.5, x, x / fraction)


def quantize(fmt, y, scale=None):
    """For `[M, W]` values. The scales are `[M, G]`, as FP32 values or as bytes."""
    y = y.double()
    if isinstance(fmt, rk.StaticFP8):
        codes, values = nearest(E4M3, fp32(y / scale.double().reshape(1)))
        return Quantized(codes, ~y.isnan(), None, (values * scale.double().reshape(1)).float())
    groups = y.unflatten(1, (-1, group_of(fmt, y.shape[1])))
    finite = groups.isfinite().all(dim=2, keepdim=True)
    largest = groups.abs().nan_to_num(0, 0).amax(dim=2, keepdim=True)
    if isinstance(fmt, rk.NVFP4):
        stored, step = nearest(E4M3, fp32(largest / fp32(6 * scale.double().reshape(1))).clamp(min=2.0**-9))
        step, stored = fp32(step * scale.double().reshape(1)), torch.where(finite, stored, 0x7F).byte()
        codes, values = nearest(E2M1, fp32(groups / step))
    else:
        if is_fp4(fmt):
            step = power_of_two(fp32(largest / torch.full_like(largest, 6)).clamp(min=2.0**-126))
        else:
            step = fp32(fp32(largest.clamp(min=fmt.floor)) / torch.full_like(largest, 448))
            step = power_of_two(step) if fmt.power_of_two else step
        codes, values = nearest(E2M1 if is_fp4(fmt) else E4M3, fp32(groups * fp32(torch.ones_like(step) / step)))
        stored = torch.where(finite, step, math.inf).float()
        if is_fp4(fmt) or fmt.layout in ("packed", "tiled"):
            stored = torch.where(finite, torch.frexp(step).exponent + 126, 0xFF).byte()
    values = torch.where(finite, values * step, math.nan).float()
    return Quantized(codes.flatten(1), finite.expand_as(codes).flatten(1), stored[..., 0], values.flatten(1))


def scales_form(fmt, rows, width):
    """The shape and the dtype."""
    groups = width // group_of(fmt, width)
    words = math.ceil(groups / 4)
    return {
        "packed": ((rows, words), torch.int32),
        "tiled": ((128 * math.ceil(rows / 128), 4 * words), torch.uint8),
    }.get(fmt.layout, ((rows, groups), torch.uint8 if is_fp4(fmt) else torch.float32))


def laid_out(fmt, stored, before, padding=True):
    """What a tensor of scales holds after its first rows are written."""
    (rows, groups), after = stored.shape, before.clone(memory_format=torch.contiguous_format)
    if fmt.layout in ("rows", "columns"):
        after[:rows] = stored
        return after
    words = math.ceil(groups / 4)
    whole = torch.cat([stored, stored.new_zeros(rows, 4 * words - groups)], dim=1)
    m, g = torch.arange(rows, device=stored.device)[:, None], torch.arange(4 * words, device=stored.device)
    if fmt.layout == "packed":
        places = 4 * words * m + g
    else:
        places = 512 * (m // 128 * words + g // 4) + 16 * (m % 32) + 4 * (m // 32 % 4) + g % 4
        if padding:
            after.zero_()
    after.view(-1).view(torch.uint8)[places] = whole
    return after


def assert_codes(fmt, actual, expected):
    codes = actual.view(torch.uint8).long().flatten(1)
    if is_fp4(fmt):
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    wrong = (codes != expected.codes) & expected.defined
    assert not wrong.any(), f"{int(wrong.sum())} codes differ, first at {wrong.nonzero()[0].tolist()}"
    if isinstance(fmt, rk.StaticFP8):
        assert (codes[~expected.defined] & 0x7F == 0x7F).all(), "a NaN was lost"


def assert_quantized(fmt, codes, scales, y):
    expected = quantize(fmt, y)
    assert_codes(fmt, codes, expected)
    assert_same_bits(scales, laid_out(fmt, expected.scales, scales))
