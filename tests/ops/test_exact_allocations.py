"""Every kernel on tensors with no slack around them. `tests/sanitize.sh` runs this file under compute-sanitizer."""

import pytest
import torch

import rope_kernels as rk
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE
from tests.support.geometries import activation, fused, rope, tail, vision
from tests.support.memory import assert_same_bits
from tests.support.parameters import over
from tests.support.schedules import forced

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
}


@pytest.mark.gpu
@over("geometry", GEOMETRIES)
def test_every_variant(geometry):
    """Inputs are made and results are checked on the CPU, so the sanitizer sees these kernels alone."""
    for layout in (IN_PLACE, OUT_OF_PLACE):
        spec = geometry.construct()._spec(16, all(layout.in_place))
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


def run_on_gpu(geometry, call):
    on_gpu = {}
    for name, tensor in call.arguments.items():
        if id(tensor) not in on_gpu:
            unwritten = name.endswith("out")
            on_gpu[id(tensor)] = torch.empty_like(tensor, device="cuda") if unwritten else tensor.contiguous().cuda()
    geometry.construct().prepare().execute(**{name: on_gpu[id(tensor)] for name, tensor in call.arguments.items()})
    for output in call.outputs:
        output.copy_(on_gpu[id(output)].cpu())
