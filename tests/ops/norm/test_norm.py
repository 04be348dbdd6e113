"""The norm is held to float64, and each quantized form to the plain one."""

import re

import pytest
import torch

import rope_kernels as rk
from tests.ops.test_errors import assert_refused, warm_call
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, Layout
from tests.support.compiled import assert_as_eager, assert_no_copy, both_sizes, random
from tests.support.geometries import COLUMNS, FORMATS, NORMS, norm
from tests.support.memory import Snapshot, assert_same_bits, bits
from tests.support.parameters import every_dtype, over

GAPS = Layout(gap=16, offset=16)
ADDING = norm(256, residual=True)


@over("geometry", NORMS)
def test_every_branch(geometry, device):
    op = geometry.construct().prepare(device)
    for tokens, layout in [(0, GAPS), (1, IN_PLACE), (7, GAPS), (131, OUT_OF_PLACE)]:
        geometry.call(tokens, device, layout, op).check()


@every_dtype
@pytest.mark.parametrize("width", [1, 8, 100, 256, 264, 1024, 1032, 2880, 5120, 7168, 18432])
def test_widths(width, dtype, device):
    norm(width, residual=True, dtype=dtype).call(5, device).check()


@over("quantize", FORMATS)
@pytest.mark.parametrize("width", [128, 384, 2176])
def test_every_format(quantize, width, device):
    norm(width, residual=True, quantize=quantize).call(9, device, GAPS).check()


def test_scales_that_are_powers_of_two_may_be_bytes(device):
    x, weight, fp8 = random(5, 256, device=device), random(256, device=device), rk.FP8(power_of_two=True)
    codes, scales = rk.rms_norm(x, weight, quantize=fp8)
    same, as_bytes = rk.rms_norm(x, weight, quantize=fp8, scales_out=torch.empty_like(scales, dtype=torch.uint8))
    assert_same_bits(same, codes)
    assert torch.equal(as_bytes.int() << 23, bits(scales))


def test_the_norm_is_of_the_sum_as_it_was_stored(device):
    """1 + 2^-8 rounds to 1 in BF16, and so is normalized as its neighbour is."""
    x, residual = torch.ones(1, 8, device=device).bfloat16(), torch.zeros(1, 8, device=device).bfloat16()
    residual[0, 0] = 2**-8
    out = rk.rms_norm(x, torch.full_like(x[0], 1.9921875), residual=residual, eps=0)
    assert (residual.unique().tolist(), out.unique().tolist()) == ([1.0], [1.9921875])


def test_a_nan_spoils_its_own_row_alone(device):
    call = norm(64, residual=True).call(6, device)
    call.arguments["x"][2, 5] = torch.nan
    call.check()
    assert call.outputs[0].isnan().sum(1).tolist() == [0, 0, 64, 0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 4096])
def test_no_bit_depends_on_the_batch_or_the_alignment(width):
    x, weight = random(20000, width, device="cuda"), random(width, device="cuda")
    whole = rk.rms_norm(x, weight)
    shifted = torch.empty(3 * width + 1, dtype=x.dtype, device="cuda")[1:].view(3, width).copy_(x[-3:])
    assert_same_bits(rk.rms_norm(x[:1], weight), whole[:1])
    assert_same_bits(rk.rms_norm(shifted, weight), whole[-3:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 2**15 + 8}, ValueError, "width must be at most 32768"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
        ({"weight_offset": float("nan")}, ValueError, "weight_offset must be finite"),
        ({"residual": torch.zeros(1)}, TypeError, "residual must be True or False"),
        ({"residual": False, "residual_out": True}, ValueError, "residual_out must be False when residual is"),
        ({"width": 200, "quantize": COLUMNS}, ValueError, "width must be a multiple of 128"),
    ],
)
def test_bad_option(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ADDING.but(**options).construct()


BAD_ARGUMENTS = {
    "no residual": (ADDING, lambda a: {"residual": None}, TypeError, "residual must be a torch.Tensor"),
    "a spare residual": (norm(256), lambda a: {"residual": a["x"].clone()}, ValueError, "option residual is False"),
    "x as the residual": (ADDING, lambda a: {"residual": a["x"]}, ValueError, "residual overlaps x"),
    "out as the residual": (ADDING, lambda a: {"out": a["residual"]}, ValueError, "overlaps"),
    "x as residual_out": (ADDING.but(residual_out=True), lambda a: {"residual_out": a["x"]}, ValueError, "overlaps x"),
    "a short residual": (ADDING, lambda a: {"residual": a["residual"][1:]}, ValueError, "residual must have shape"),
    "an FP32 weight": (ADDING, lambda a: {"weight": a["weight"].float()}, TypeError, "weight must have dtype"),
    "a short weight": (ADDING, lambda a: {"weight": a["weight"][8:]}, ValueError, "weight must have shape [256]"),
    "scales by rows": (
        ADDING.but(quantize=COLUMNS),
        lambda a: {"scales_out": a["scales_out"].contiguous()},
        ValueError,
        "scales_out must have stride 1 between its rows",
    ),
}


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    geometry, spoil, error, message = case
    call = warm_call(geometry, device)
    assert_refused(call, spoil(call.arguments), error, message)


@over("geometry", {name: NORMS[name] for name in ("norm-gemma", "norm-fp8-columns", "norm-static", "norm-odd")})
def test_the_function_is_the_op(geometry, device):
    call = geometry.call(5, device)
    options = {name: value for name, value in geometry.options.items() if name in ("eps", "weight_offset", "quantize")}
    call.check(lambda: rk.rms_norm(**call.arguments, **options))


@pytest.mark.filterwarnings("ignore:rope_kernels.rms_norm falls back")
def test_the_function_takes_any_axes_and_strides(device):
    (x, residual), weight = random(2, 3, 64, 5, device=device).transpose(2, 3), random(64, device=device)
    wanted = residual.contiguous()
    torch.testing.assert_close(
        rk.rms_norm(x, weight, residual=residual), rk.rms_norm(x.contiguous(), weight, residual=wanted)
    )
    assert_same_bits(residual, wanted)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda a: {"x": a["x"][0, 0], "out": None}, ValueError, "at least one axis"),
        (lambda a: {"weight": a["weight"][:1]}, ValueError, "weight must have shape"),
        (lambda a: {"residual": a["residual"][:1]}, ValueError, "residual must have shape"),
        (lambda a: {"residual": a["residual"].float()}, TypeError, "residual must have dtype"),
        (lambda a: {"residual": a["x"]}, ValueError, "residual overlaps x"),
        (lambda a: {"scale": a["weight"][:1].float()}, ValueError, "scale must be None"),
        (lambda a: {"x": a["x"][None], "quantize": COLUMNS}, ValueError, "two axes with quantize"),
        (lambda a: {"eps": "small"}, TypeError, "eps must be a number"),
    ],
)
def test_the_function_refuses_before_it_writes(changes, error, message, device):
    arguments = ADDING.call(4, device).arguments
    snapshot = Snapshot(*arguments.values())
    with pytest.raises(error, match=message):
        rk.rms_norm(**arguments | changes(arguments))
    snapshot.assert_unchanged()


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@both_sizes
@pytest.mark.parametrize("quantize", [None, COLUMNS])
def test_the_function_traces_as_one_launch(quantize, dynamic, functionalization, device):
    geometry = ADDING.but(quantize=quantize)

    def make(tokens):
        call = geometry.call(tokens, device)
        return [call.arguments], call.outputs

    def run(arguments):
        rk.rms_norm(**arguments, quantize=quantize)

    assert_no_copy(assert_as_eager(run, make, dynamic))
