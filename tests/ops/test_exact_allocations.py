"""Every kernel on tensors with no slack around them. `tests/sanitize.sh` runs this file under compute-sanitizer."""

import pytest
import torch

import rope_kernels as rk
from tests.ops.projection.geometries import BRANCHES, FP8_FORMS, SMALL, SMALL_WIDE
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE
from tests.support.geometries import COLUMNS, FORMATS, MXFP8, activation, fused, latent, norm, rope, tail, vision
from tests.support.memory import assert_same_bits
from tests.support.parameters import over
from tests.support.schedules import crowded, forced, on_direct, on_ring

GEOMETRIES = {
    "rope-72": rope(3, 1, 72),
    "rope-80/20": rope(3, 2, 80, rotary_dim=20),
    "mrope-256/64": rope(3, 1, 256, rotary_dim=64, mrope_section=[11, 11, 10], mrope_interleaved=True),
    "moonvit-72": vision(3, 72, **OWN_TABLE),
    "qwen-vl-80": vision(3, 80, layout="qwen_vl", **OWN_TABLE),
    "vision-freqs": vision(3, 72),
    "tail": tail(3, 128),
    "tail-table": tail(3, 128, **OWN_TABLE),
    "fused-72": fused(3, 1, 72, cache_dtype=torch.bfloat16, v_norm=True),
    "fused-80/20-fp8": fused(3, 2, 80, rotary_dim=20, cache_dtype=torch.float8_e4m3fn),
    "fused-engine-forms": fused(
        3,
        1,
        72,
        cache_dtype=torch.float8_e5m2,
        v_head_dim=36,
        v_norm=True,
        short_slots=True,
        per_head_scales=True,
        weight_dtype=torch.float32,
        q_dtype=torch.float8_e4m3fn,
    ),
    "fused-no-rope": fused(3, 1, 72, rotary_dim=0, cache_dtype=torch.bfloat16),
    "vision-cos-sin": vision(3, 72, layout="qwen_vl", cos_sin_dtype=torch.bfloat16),
    "gated-7": activation("silu_and_mul", 7),
    "alternating-3420": activation("swigluoai_and_mul", 3420),
    "plain-264": activation("gelu_new", 264),
    # These formulas are exact, so the CPU's plain op has the GPU's bits.
    "static-7": activation("fatrelu_and_mul", 7, quantize=rk.StaticFP8()),
    "packed-640": activation("fatrelu_and_mul", 640, quantize=FORMATS["fp8-packed"]),
    "nvfp4-80": activation("relu_squared", 80, quantize=FORMATS["nvfp4-tiled"]),
    "per-token-1000": activation("fatrelu_and_mul", 1000, quantize=rk.FP8(None)),
    "masked-mxfp8": activation("relu_squared", 160, quantize=MXFP8, masked=True),
    "masked-per-token": activation("fatrelu_and_mul", 1000, quantize=rk.FP8(None), masked=True),
    "tail-columns": tail(3, 128, quantize=COLUMNS, **OWN_TABLE),
    "tail-round-trip": tail(3, 96, rotary_dim=6, quantize=rk.MXFP4(), round_trip=True),
    "norm-1001": norm(1001, residual=True),
    "norm-out": norm(1001, residual=True, residual_out=True),
    "norm-2880": norm(2880),
    "norm-72": norm(72, residual=True),
    "latent-odd": latent(3, latent_dim=36, rotary_dim=6, nope_dim=10, norm="row", cache_format=rk.StaticFP8()),
    "latent-v3.2": latent(3, norm="latent", cache_format="v3.2", q_format=rk.StaticFP8(), interleaved=False),
    "latent-v4": latent(1, latent_dim=448, nope_dim=448, cache_format="v4", short_slots=True, **OWN_TABLE),
}


@pytest.mark.gpu
@over("geometry", GEOMETRIES)
def test_every_variant(geometry):
    """Inputs are made and results are checked on the CPU, so the sanitizer sees these kernels alone."""
    for layout in (IN_PLACE, OUT_OF_PLACE):
        op = geometry.construct()
        spec = op._spec(16, all(layout.in_place) and op._modes()[-1])
        for tiling in spec.tilings():
            call = geometry.call(37, "cpu", layout)
            with forced(tiling):
                call.check(lambda call=call: run_on_gpu(geometry, call))


@pytest.mark.gpu
def test_the_forms_that_only_functions_reach():
    q, k, cos = (torch.randn(shape).bfloat16() for shape in [(2, 3, 37, 80), (2, 1, 37, 80), (1, 37, 20)])
    for function, inputs in [
        (rk.apply_rotary_pos_emb, (q, k, cos, cos)),
        (lambda *x: [rk.fatrelu_and_mul(*x)], (q, q)),
    ]:
        for actual, expected in zip(function(*(x.cuda() for x in inputs)), function(*inputs), strict=True):
            assert_same_bits(actual.cpu(), expected)


@pytest.mark.gpu
@over(
    "geometry",
    SMALL
    | {name: BRANCHES[name] for name in ("gated-7", "narrow-normed-v", "80/20")}
    | {name: FP8_FORMS[name] for name in ("block", "channel", "tensor", "block-16-bit", "block-odd")},
)
def test_every_variant_of_a_projection(geometry):
    for mainloop, counts in [(on_direct, (3, 11, 29, 50)), (crowded, (29,)), (on_ring, (3, 11, 29, 50))]:
        for tokens in counts:
            call = geometry.call(tokens, "cpu")
            with mainloop():
                call.check(lambda call=call: run_on_gpu(geometry, call))


@pytest.mark.gpu
@over("geometry", {name: SMALL_WIDE[name] for name in ("constant-prologue", "constant-static")})
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_wide_projection(geometry, split_k):
    call = geometry.call(101, "cpu")
    with on_ring(128, split_k):
        call.check(lambda: run_on_gpu(geometry, call))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["per-token", "fp8-packed", "nvfp4-tiled"])
def test_a_quantizing_norm(name):
    """Its plain result is the GPU's own, since the CPU's differs in the last bit."""
    x, weight = (torch.randn(shape).bfloat16().cuda() for shape in [(37, 1152), (1152,)])
    scale = torch.ones(1) if name == "nvfp4-tiled" else None
    results = rk.rms_norm(x, weight, quantize=FORMATS[name], scale=scale if scale is None else scale.cuda())
    for actual, expected in zip(results, FORMATS[name].quantize(rk.rms_norm(x, weight).cpu(), scale), strict=True):
        assert_same_bits(actual.cpu(), expected)


def run_on_gpu(geometry, call):
    on_gpu = {}
    for name, tensor in call.arguments.items():
        if id(tensor) not in on_gpu:
            on_gpu[id(tensor)] = copy = torch.empty_like(tensor, device="cuda")
            if name == "x" and "counts" in call.arguments:  # initcheck reports a read of the dead rows
                for expert, count in enumerate(call.arguments["counts"].clamp(min=0).tolist()):
                    copy[expert, :count] = tensor[expert, :count]
            elif not name.endswith("out") or "counts" in call.arguments:
                copy.copy_(tensor)
    geometry.construct().prepare().execute(**{name: on_gpu[id(tensor)] for name, tensor in call.arguments.items()})
    for output in call.outputs:
        output.copy_(on_gpu[id(output)].cpu())
