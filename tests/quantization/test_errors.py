"""A bad option or tensor gets a clear error from the op and from its function, and nothing is written."""

import pytest
import torch

import rope_kernels as rk
from tests.support.geometries import COLUMNS, FORMATS, MXFP8, activation, tail
from tests.support.memory import Snapshot, guarded
from tests.support.parameters import over

FP8, PACKED, STATIC = rk.FP8(), FORMATS["fp8-packed"], rk.StaticFP8()


@pytest.mark.parametrize(
    ("geometry", "error", "message"),
    [
        (activation("gelu_new", 128, quantize="fp8"), TypeError, "quantize must be a format such as"),
        (activation("gelu_new", 128, quantize=rk.FP8), TypeError, "quantize must be a format such as"),
        (activation("gelu_new", 192, quantize=FP8), ValueError, "width must be a multiple of 128 .* got 192"),
        (activation("gelu_new", 24, quantize=rk.NVFP4()), ValueError, "width must be a multiple of 16"),
        (activation("gelu_new", 65537, quantize=rk.FP8(None)), ValueError, "width must be at most 65536"),
        (activation("gelu_new", 128, masked=1), TypeError, "masked must be True or False"),
        (tail(2, 192, quantize=FP8), ValueError, "head_dim must be a multiple of 128"),
        (tail(2, 128, quantize=rk.FP8(None)), ValueError, "must not have a scale per token"),
        (tail(2, 128, round_trip=True), ValueError, "round_trip needs a format"),
        (tail(2, 128, quantize=FP8, round_trip=1), TypeError, "round_trip must be True or False"),
        (tail(2, 128, out_groups=2), ValueError, "out_groups needs an output of codes"),
        (tail(3, 128, quantize=FP8, out_groups=2), ValueError, "must divide num_heads=3, got 2"),
        (tail(2, 128, takes_table=True, frequencies=rk.Frequencies()), ValueError, "must be None with takes_table"),
        (tail(2, 65, quantize=STATIC), ValueError, "head_dim must be even"),
    ],
    ids=repr,
)
def test_bad_option(geometry, error, message):
    with pytest.raises(error, match=message):
        geometry.construct()


def gate(fmt, **options):
    return activation("silu_and_mul", 2048, quantize=fmt, **options)


def new(*shape, dtype=torch.float32, **layout):
    return lambda given: guarded(shape, dtype, given["x"].device, **layout)


def inside(name, dtype, *shape):
    return lambda given: given[name].view(-1).view(dtype)[: torch.Size(shape).numel()].view(shape)


BYTES, CODES = torch.uint8, torch.float8_e4m3fn
# With 8 tokens, and masked 5 experts: the geometry, the argument to change, its new value, and the error.
BAD_TENSORS = {
    "no scales": (gate(FP8), "scales_out", None, TypeError, "scales_out must be a torch.Tensor"),
    "no scale": (gate(STATIC), "scale", None, TypeError, "scale must be a torch.Tensor"),
    "no counts": (gate(FP8, masked=True), "counts", None, ValueError, "x must have shape|counts must|two axes"),
    "a number as scale": (gate(STATIC), "scale", lambda given: 0.5, TypeError, "scale must be a torch.Tensor"),
    "useless scale": (gate(FP8), "scale", new(1), ValueError, "scale must be None when the format finds"),
    "useless scales": (gate(STATIC), "scales_out", new(8, 1), ValueError, "scales_out must be None when"),
    "scales with no format": (gate(None), "scales_out", new(8, 1), ValueError, "None when quantize is None"),
    "useless counts": (gate(FP8), "counts", new(8, dtype=torch.int32), ValueError, "masked is False|three axes"),
    "three axes": (gate(FP8), "x", lambda given: given["x"][None], ValueError, "x must have"),
    "unquantized out": (gate(FP8), "out", new(8, 2048, dtype=torch.bfloat16), TypeError, "out must have dtype"),
    "FP4 not halved": (gate(rk.MXFP4()), "out", new(8, 2048, dtype=BYTES), ValueError, r"shape \[8, 1024\]"),
    "FP32 for packed": (gate(PACKED), "scales_out", new(8, 4), TypeError, "must have dtype torch.int32"),
    "rows for columns": (gate(COLUMNS), "scales_out", new(8, 16), ValueError, "stride 1 between its rows"),
    "columns for rows": (gate(FP8), "scales_out", new(8, 16, strides=(1, 8)), ValueError, "stride 1 between its col"),
    "tiled by M": (gate(MXFP8), "scales_out", new(8, 64, dtype=BYTES), ValueError, r"shape \[128, 64\]"),
    "tiled, gaps": (gate(MXFP8), "scales_out", new(128, 64, dtype=BYTES, strides=(80, 1)), ValueError, "contiguous"),
    "tiled off 16": (gate(MXFP8), "scales_out", new(128, 64, dtype=BYTES, offset=4), ValueError, "start on 16 bytes"),
    "shared scales": (gate(FP8), "scales_out", new(8, 16, strides=(0, 1)), ValueError, "must not overlap itself"),
    "codes in x": (gate(FP8), "out", inside("x", CODES, 8, 2048), ValueError, "out overlaps x"),
    "scales in codes": (gate(FP8), "scales_out", inside("out", torch.float32, 8, 16), ValueError, "overlaps out"),
    "scale in codes": (gate(STATIC), "scale", inside("out", torch.float32, 1), ValueError, "overlaps scale"),
    "two scales": (gate(STATIC), "scale", new(2), ValueError, "scale must have one element"),
    "a scale too few": (gate(STATIC, masked=True), "scale", new(4), ValueError, r"one element, or shape \[5\]"),
    "BF16 scale": (gate(STATIC), "scale", new(1, dtype=torch.bfloat16), TypeError, "must have dtype torch.float32"),
    "a count too few": (gate(FP8, masked=True), "counts", new(4, dtype=torch.int32), ValueError, r"shape \[5\]"),
    "float counts": (gate(FP8, masked=True), "counts", new(5), TypeError, "counts must have dtype torch.int32"),
    "tail's scales by head": (tail(2, 128, quantize=FP8), "scales_out", new(8, 1), ValueError, r"shape \[8, 2\]"),
    "tail's codes as x": (tail(2, 128, quantize=FP8), "out", lambda given: given["x"], TypeError, "must have dtype"),
    "round trip's scales": (
        tail(2, 128, quantize=FP8, round_trip=True), "scales_out", new(8, 2), ValueError, "when round_trip is True"
    ),
}  # fmt: skip


@over("case", BAD_TENSORS)
def test_bad_tensor(case, device):
    geometry, name, make, error, message = case
    call = geometry.call(8, device)
    arguments = call.arguments | {name: make and make(call.arguments)}
    snapshot = Snapshot(*arguments.values())
    options = {key: geometry.options[key] for key in ("quantize", "round_trip") if key in geometry.options}
    function = rk.tail_rope if geometry.kind is rk.TailRoPEForward else rk.silu_and_mul
    with pytest.raises(TypeError if make is None else error, match=message):
        call.op.execute(**arguments)
    if (name, make) != ("scales_out", None):  # which a function allocates
        with pytest.raises(error, match=message):
            function(**arguments, **options)
    snapshot.assert_unchanged()


@pytest.mark.parametrize(
    ("fmt", "dtype", "offset", "fix"),
    [
        (FP8, torch.bfloat16, 1, 2),
        (FP8, torch.bfloat16, 4, 8),
        (FP8, torch.float32, 2, 8),
        (rk.MXFP4(), torch.float32, 1, 8),
    ],
)
def test_misaligned_codes_name_the_widest_alignment_that_works(fmt, dtype, offset, fix, device):
    def call(alignment):
        made = gate(fmt, dtype=dtype, alignment=alignment).call(3, device)
        out = made.outputs[0]
        made.outputs[0] = made.arguments["out"] = guarded(out.shape, out.dtype, device, offset=offset)
        return made

    for alignment in (16, 2 * fix):
        with pytest.raises(ValueError, match=f"alignment={fix}$"):
            call(alignment).execute()
    call(fix).check()


def test_an_expert_too_large_to_count():
    x = torch.empty(1, 2**20 + 1, 2048, dtype=torch.bfloat16, device="meta")
    op = rk.ActivationForward("gelu_new", width=2048, masked=True).prepare("meta")
    with pytest.raises(rk.NotServedError, match="at most 2147483648 values an expert"):
        op.execute(x, out=x, counts=torch.empty(1, dtype=torch.int32, device="meta"))


def test_a_misspelled_keyword():
    with pytest.raises(TypeError, match=r"silu_and_mul\(\) got an unexpected keyword argument 'quantise'"):
        rk.silu_and_mul(torch.zeros(2, 256), quantise=FP8)
