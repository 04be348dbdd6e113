"""FP8 operands: the bits of the dequantized product on exact inputs, and close to float64 on others."""

import re

import pytest
import torch

import rope_kernels as rk
from tests.ops.projection.geometries import FP8_FORMS, GAPS, SMALL_FP8
from tests.ops.test_errors import assert_refused, warm_call
from tests.support.calls import OUT_OF_PLACE
from tests.support.geometries import COLUMNS, FP8, activation
from tests.support.memory import assert_same_bits, bits
from tests.support.parameters import half_dtypes, over
from tests.support.projection_calls import projection

pytestmark = pytest.mark.usefixtures("mainloop")

BLOCK, CHANNEL, TENSOR = SMALL_FP8.values()
X_FORMATS = {"16-bit": None, "static": rk.StaticFP8(), "per-token": rk.FP8(None), "groups": COLUMNS}
weight_formats = pytest.mark.parametrize("weight_format", ["fp8_tensor", "fp8_channel", "fp8_block"])


@over("geometry", FP8_FORMS)
def test_every_branch(geometry, device):
    op = geometry.construct().prepare(device)
    for tokens, layout in [(0, GAPS), (1, OUT_OF_PLACE), (9, GAPS), (32, OUT_OF_PLACE), (33, GAPS), (64, OUT_OF_PLACE)]:
        geometry.call(tokens, device, layout, op).check()


@weight_formats
@over("x_format", X_FORMATS)
def test_it_is_close_to_float64(weight_format, x_format, device):
    """With any scales. Hopper's FP8 MMA keeps about 14 bits, which adds a little to BF16's own rounding."""
    call = projection(4096, 512, weight_format=weight_format, x_format=x_format).call(32, device)
    call.roughen()
    call.execute()
    exact = call.product(call.arguments)
    assert (call.arguments["out"] - exact).norm() <= 1.02 * (exact.bfloat16() - exact).norm()


def test_a_long_sum_of_positive_codes_is_promoted(device):
    """Left in the tensor cores' short accumulator, it would lose several percent."""
    call = projection(8192, 64, weight_format="fp8_tensor", x_format=rk.StaticFP8()).call(8, device)
    for name in ("x", "weight"):
        call.arguments[name].copy_(torch.rand(call.arguments[name].shape) + 0.5)
    call.execute()
    torch.testing.assert_close(call.arguments["out"].double(), call.product(call.arguments), rtol=2**-7, atol=0)


@half_dtypes
def test_every_code_keeps_its_value(dtype, device):
    """NaN included. Each row has one code, in a column of its own."""
    weight = torch.arange(256, dtype=torch.uint8, device=device).diag()
    op = projection(256, 256, weight_format="fp8_tensor", dtype=dtype).construct().prepare(device)
    x, out = torch.ones(2, 1, 256, dtype=dtype, device=device)
    op.execute(x, weight.view(FP8), weight_scale=torch.ones((), device=device), out=out)
    assert_same_bits(out, (weight.diag().view(FP8).float() + 0.0).to(dtype))


def test_it_reads_what_our_ops_write(device):
    """Scales that are powers of two may be bytes, on the way in and on the way out."""
    fp8 = rk.FP8(power_of_two=True)
    geometry = projection(256, activation("silu_and_mul", 128, quantize=fp8), weight_format="fp8_block", x_format=fp8)
    call, y = geometry.call(5, device), torch.randn(5, 256, device=device).bfloat16()
    results = []
    for dtype in (torch.float32, torch.uint8):
        x_scale, scales_out = (torch.empty(5, groups, dtype=dtype, device=device) for groups in (2, 1))
        x, _ = rk.rms_norm(y, y[0], quantize=fp8, scales_out=x_scale)
        call.execute(x=x, x_scale=x_scale, scales_out=scales_out)
        results.append(fp8.dequantize(call.arguments["out"], scales_out))
    assert results[0].any()
    assert torch.equal(*map(bits, results))


@pytest.mark.parametrize(
    ("geometry", "form"),
    [(BLOCK, lambda scale: scale.T.contiguous().T), (CHANNEL, lambda scale: scale[:, 0]), (TENSOR, torch.squeeze)],
    ids=["transposed", "flat", "scalar"],
)
def test_the_other_forms_of_a_weights_scales(geometry, form, device):
    call = geometry.call(3, device)
    call.check(lambda: call.execute(weight_scale=form(call.arguments["weight_scale"])))


BAD_OPTIONS = [
    ({"weight_format": "fp8"}, ValueError, "weight_format must be one of 'fp8_tensor', 'fp8_channel', 'fp8_block'"),
    ({"weight_format": rk.FP8()}, TypeError, "weight_format must be one of"),
    ({"weight_format": None}, ValueError, "x_format must be None when weight_format is"),
    ({"x_format": "fp8"}, TypeError, "x_format must be a format"),
    ({"x_format": rk.FP8(64)}, ValueError, "x_format must be StaticFP8(), FP8(None) or FP8(128)"),
    ({"x_format": rk.NVFP4()}, ValueError, "x_format must be StaticFP8(), FP8(None) or FP8(128)"),
    ({"in_features": 400}, ValueError, "in_features must be a multiple of 128"),
    ({"constant_weights": 1}, TypeError, "constant_weights must be True or False"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS, ids=map(str, range(len(BAD_OPTIONS))))
def test_bad_option(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        BLOCK.but(**options).construct()


def changed(name, change):
    return lambda arguments: {name: change(arguments[name])}


BAD_ARGUMENTS = {
    "no scale": (BLOCK, changed("weight_scale", lambda _: None), TypeError, "weight_scale must be a torch.Tensor"),
    "no scale of x": (TENSOR, changed("x_scale", lambda _: None), TypeError, "x_scale must be a torch.Tensor"),
    "16-bit x": (BLOCK, changed("x", torch.Tensor.bfloat16), TypeError, "The option x_format sets it"),
    "a 16-bit weight": (BLOCK, changed("weight", torch.Tensor.bfloat16), TypeError, "The option weight_format sets"),
    "E5M2": (TENSOR, changed("weight", lambda w: w.view(torch.float8_e5m2)), TypeError, "weight must have dtype"),
    "vLLM's view": (CHANNEL, changed("weight", torch.t), ValueError, "That is [out_features, in_features]"),
    "BF16 scales": (BLOCK, changed("weight_scale", torch.Tensor.bfloat16), TypeError, "must have dtype torch.float32"),
    "blocks transposed": (BLOCK, changed("weight_scale", torch.t), ValueError, "must have shape [4, 3], got [3, 4]"),
    "one for all rows": (
        CHANNEL,
        changed("weight_scale", lambda s: s[:1]),
        ValueError,
        "weight_format is 'fp8_channel'",
    ),
    "one for each of Q, K and V": (TENSOR, changed("weight_scale", lambda s: s.repeat(3)), ValueError, "one element"),
    "scales by rows": (BLOCK, changed("x_scale", torch.Tensor.contiguous), ValueError, "stride 1 between its rows"),
    "fewer scales": (BLOCK, changed("x_scale", lambda s: s[1:]), ValueError, "x_scale must have shape"),
    "a spare scale": (CHANNEL, lambda a: {"x_scale": a["weight_scale"]}, ValueError, "when x_format is None"),
    "onto its scales": (BLOCK, lambda a: {"scales_out": a["x_scale"][:, :2]}, ValueError, "overlaps x_scale"),
}


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    geometry, spoil, error, message = case
    call = warm_call(geometry, device)
    assert_refused(call, spoil(call.arguments), error, message)
