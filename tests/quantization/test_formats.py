"""The formats in plain PyTorch, against the oracle."""

import pickle
from dataclasses import FrozenInstanceError

import pytest
import torch

import rope_kernels as rk
from tests.support import quantized_oracle as oracle
from tests.support.geometries import COLUMNS, FORMATS, MXFP8
from tests.support.memory import assert_same_bits, bits
from tests.support.parameters import every_dtype, over
from tests.support.quantized_calls import varied_groups

ONE = torch.ones(1)


def scale_for(fmt, device, *experts):
    return torch.rand(experts or 1, device=device) + 0.01 if isinstance(fmt, rk.StaticFP8 | rk.NVFP4) else None


@over("fmt", FORMATS)
@every_dtype
def test_quantize_and_dequantize(fmt, dtype, device):
    y, scale = torch.empty(131, 640, dtype=dtype, device=device), scale_for(fmt, device)
    varied_groups(y)
    (codes, scales), expected = fmt.quantize(y, scale), oracle.quantize(fmt, y, scale)
    oracle.assert_codes(fmt, codes, expected)
    if expected.scales is not None:
        assert (scales.shape, scales.dtype) == oracle.scales_form(fmt, *y.shape)
        assert torch.equal(bits(scales), bits(oracle.laid_out(fmt, expected.scales, scales)))
    assert_same_bits(fmt.dequantize(codes, scales, scale), expected.values)


@over("fmt", FORMATS)
def test_each_expert_is_quantized_alone(fmt):
    y, scale = torch.randn(3, 5, 640), scale_for(fmt, "cpu", 3)
    together = fmt.quantize(y, scale)
    values = fmt.dequantize(*together, scale)
    for expert in range(3):
        own = None if scale is None else scale[expert]
        alone = fmt.quantize(y[expert], own)
        for whole, part in zip(together, alone, strict=True):
            assert whole is part is None or torch.equal(bits(whole[expert]), bits(part))
        assert torch.equal(values[expert], fmt.dequantize(*alone, own))


@over("fmt", FORMATS)
@pytest.mark.parametrize("shape", [(0, 128), (1, 128), (2, 0, 128), (0, 2, 128)])
def test_few_rows(fmt, shape):
    scale = scale_for(fmt, "cpu")
    assert torch.equal(fmt.dequantize(*fmt.quantize(torch.zeros(shape), scale), scale), torch.zeros(shape))


@pytest.mark.parametrize(
    ("fmt", "shape", "scales_shape", "strides"),
    [
        (rk.FP8(), (6, 512), (6, 4), (4, 1)),
        (rk.FP8(None), (6, 7), (6, 1), (1, 1)),
        (COLUMNS, (6, 512), (6, 4), (1, 8)),
        (COLUMNS, (3, 6, 512), (3, 6, 4), (32, 1, 8)),
        (FORMATS["mxfp4-columns"], (6, 512), (6, 16), (1, 16)),
        (FORMATS["fp8-packed"], (3, 640), (3, 2), (1, 4)),
        (MXFP8, (129, 160), (256, 8), (8, 1)),
        (FORMATS["nvfp4-tiled"], (1, 14336), (128, 896), (896, 1)),
    ],
)
def test_allocate(fmt, shape, scales_shape, strides):
    codes, scales = fmt.allocate(shape, "cpu")
    assert codes.shape == (*shape[:-1], shape[-1] // (1 + oracle.is_fp4(fmt)))
    assert (scales.shape, scales.stride()) == (scales_shape, strides)
    assert not any(bytes(codes.untyped_storage()) + bytes(scales.untyped_storage()))


def test_dequantize_takes_tiled_scales_with_any_strides():
    codes, scales = MXFP8.quantize(torch.randn(3, 160))
    assert torch.equal(MXFP8.dequantize(codes, scales.T.contiguous().T), MXFP8.dequantize(codes, scales))


def test_formats_are_values():
    assert rk.FP8(128, floor=1) == rk.FP8(floor=1.0) != rk.FP8()
    assert len({*FORMATS.values(), *pickle.loads(pickle.dumps(list(FORMATS.values())))}) == len(FORMATS)
    assert rk.StaticFP8().allocate((2, 3), "cpu")[1] is None
    with pytest.raises(FrozenInstanceError):
        rk.FP8().group = 64


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rk.FP8(16), ValueError, "group must be one of 32, 64, 128, got 16"),
        (lambda: rk.FP8(128.0), TypeError, "group must be an integer"),
        (lambda: rk.FP8(power_of_two=1), TypeError, "power_of_two must be True or False"),
        (lambda: rk.FP8(floor=0), ValueError, "floor must be from 1e-30 to 1e30"),
        (lambda: rk.FP8(floor=1e31), ValueError, "floor must be from 1e-30 to 1e30"),
        (lambda: rk.FP8(layout="packed"), ValueError, "needs power_of_two=True"),
        (lambda: rk.FP8(layout="swizzled"), ValueError, "layout must be one of"),
        (lambda: rk.FP8(None, layout="columns"), ValueError, "layout must be 'rows' for a scale per token"),
        (lambda: rk.MXFP4(layout="swizzled"), ValueError, "layout must be one of 'rows', 'columns', 'packed', 'tiled'"),
        (lambda: rk.NVFP4(layout="swizzled"), ValueError, "layout must be one of 'rows', 'columns', 'packed', 'tiled'"),
        (lambda: rk.FP8().allocate(128, "cpu"), TypeError, "shape must be a sequence"),
        (lambda: rk.FP8().allocate((128,), "cpu"), ValueError, r"shape must be \[rows, width\]"),
        (lambda: rk.FP8().allocate((2, 100), "cpu"), ValueError, "width must be a multiple of 128"),
        (lambda: rk.FP8(None).allocate((2, 65537), "cpu"), ValueError, "at most 65536"),
        (lambda: rk.FP8().quantize(torch.zeros(2, 128).int()), TypeError, "y must be a floating-point tensor"),
        (lambda: rk.FP8().quantize(torch.zeros(2, 128), ONE), ValueError, "scale must be None"),
        (lambda: rk.NVFP4().quantize(torch.zeros(2, 16)), TypeError, "scale must be a torch.Tensor, got None"),
        (lambda: rk.StaticFP8().quantize(torch.zeros(2, 2), 0.5), TypeError, "scale must be a torch.Tensor"),
        (lambda: rk.StaticFP8().quantize(torch.zeros(2, 2), torch.ones(2)), ValueError, "one element"),
        (lambda: rk.StaticFP8().quantize(torch.zeros(2, 2), ONE.to("meta")), ValueError, "scale must be on cpu"),
        (
            lambda: rk.StaticFP8().dequantize(*rk.FP8().allocate((2, 128), "cpu"), ONE),
            ValueError,
            "scales must be None",
        ),
        (lambda: rk.MXFP4().dequantize(*rk.FP8().allocate((2, 128), "cpu")), TypeError, "codes must have dtype"),
        (lambda: rk.FP8(64).dequantize(*rk.FP8().allocate((2, 128), "cpu")), ValueError, r"shape \[2, 2\]"),
        (lambda: MXFP8.dequantize(*rk.FP8().allocate((2, 128), "cpu")), TypeError, "scales must have dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
