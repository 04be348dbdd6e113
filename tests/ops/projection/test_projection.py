"""A projection is a GEMM and then its op: to the bit on exact inputs, and as accurate as cuBLAS on others."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings

import rope_kernels as rk
from rope_kernels.spec import Gpu
from tests.ops.projection.geometries import (
    ACTIVATIONS,
    BRANCHES,
    FP8_MODELS,
    GAPS,
    LONG,
    MODELS,
    QUANTIZING,
    SMALL,
    SMALL_WIDE,
    WIDE_MODELS,
)
from tests.support import strategies
from tests.support.calls import OUT_OF_PLACE
from tests.support.geometries import activation
from tests.support.memory import assert_same_bits, assert_within_ulps, bits
from tests.support.parameters import half_dtypes, over
from tests.support.projection_calls import projection
from tests.support.schedules import crowded


@pytest.mark.usefixtures("mainloop")
@over("geometry", BRANCHES | QUANTIZING)
def test_every_branch(geometry, device):
    op = geometry.construct().prepare(device)
    for tokens, layout in [(0, GAPS), (1, OUT_OF_PLACE), (8, GAPS), (9, OUT_OF_PLACE), (17, GAPS), (32, OUT_OF_PLACE)]:
        geometry.call(tokens, device, layout, op).check()
    for tokens, layout in [(33, GAPS), (64, OUT_OF_PLACE)]:
        geometry.call(tokens, device, layout, op).check()


@pytest.mark.usefixtures("mainloop")
@over("geometry", SMALL_WIDE)
def test_128_tokens(geometry, device):
    op = geometry.construct().prepare(device)
    for tokens, layout in [(65, GAPS), (97, OUT_OF_PLACE), (128, GAPS)]:
        geometry.call(tokens, device, layout, op).check()


@pytest.mark.gpu
@over("geometry", WIDE_MODELS)
def test_128_tokens_of_a_model(geometry):
    geometry.call(128, "cuda").check()


@pytest.mark.gpu
@over("geometry", BRANCHES | {"long": BRANCHES["prologue"].but(in_features=2056)})
def test_every_branch_where_the_same_warps_run_the_epilogue(geometry):
    with crowded():
        op = geometry.construct().prepare()
        assert op._spec_on(Gpu(132, True), op.options["alignment"], False).tilings()[-1].reuse_mma_warps
    for tokens, layout in [(17, GAPS), (32, OUT_OF_PLACE), (50, GAPS)]:
        geometry.call(tokens, "cuda", layout, op).check()


@pytest.mark.gpu
@pytest.mark.usefixtures("mainloop")
@over("geometry", MODELS | FP8_MODELS)
def test_real_models(geometry):
    op = geometry.construct().prepare()
    for tokens in (1, 16, 31, 63):
        geometry.call(tokens, "cuda", op=op).check()


@over("geometry", ACTIVATIONS | {"rounded": projection(72, activation("silu_and_mul", 40, round_activation=True))})
def test_it_has_the_bits_of_a_gemm_and_then_the_activation(geometry, device):
    call = geometry.call(5, device)
    call.execute()
    x, weight, out = (call.arguments[name] for name in ("x", "weight", "out"))
    expected = torch.empty_like(out)
    call.op.options["then"].prepare(device).execute(torch.mm(x, weight.T), out=expected)
    assert_same_bits(out, expected)


@pytest.mark.usefixtures("mainloop")
@half_dtypes
@pytest.mark.parametrize("in_features", [1024, 14336])
def test_it_is_as_close_to_float64_as_torchs_gemm(in_features, dtype, device):
    call = projection(in_features, 512, dtype=dtype).call(32, device)
    call.roughen()
    call.execute()
    exact, theirs = call.product(call.arguments), torch.mm(call.arguments["x"], call.arguments["weight"].T)
    # Both are nearly all the last rounding, whose norm over this many values is steady to far better than 1%.
    assert (call.arguments["out"] - exact).norm() <= 1.01 * (theirs - exact).norm()


@pytest.mark.usefixtures("mainloop")
@half_dtypes
@pytest.mark.parametrize("in_features", [2**14, 2**17, 2**20 + 8, 2**24])
def test_a_long_sum_of_positive_terms_is_within_a_rounding(in_features, dtype, device):
    """Such terms show the tensor cores' rounding toward zero, which cancels between terms of either sign."""
    op = projection(in_features, 1, dtype=dtype).construct().prepare(device)
    x, weight = torch.rand(2, 1, in_features, dtype=dtype, device=device) / 16
    out = x.new_empty(1, 1)
    op.execute(x, weight, out=out)
    assert_within_ulps(out, x.double() @ weight.double().T)


@pytest.mark.gpu
@over("geometry", LONG)
def test_a_long_row_counts_each_column_once(geometry):
    op = geometry.construct().prepare()
    for tokens in (1, 9, 32, 40):
        geometry.call(tokens, "cuda", op=op).check()


@pytest.mark.gpu
@pytest.mark.usefixtures("mainloop")
@over(
    "geometry",
    MODELS
    | FP8_MODELS
    | WIDE_MODELS
    | LONG
    | {name: BRANCHES[name].but(in_features=2056) for name in ("72", "mrope", "512")},
)
def test_no_bit_depends_on_the_batch_or_the_run(geometry):
    call = geometry.call(geometry.construct().max_tokens, "cuda")
    call.roughen()
    torch.cuda.synchronize()  # the weights may be constant
    call.execute()
    expected = [bits(output).clone() for output in call.outputs]
    per_token = {
        name: each for name, each in call.arguments.items() if name in ("x", "x_scale", "slots") or "out" in name
    }
    for first, last in [(0, 128), (0, 64), (0, 32), (0, 1), (5, 13), (20, 29), (15, 32), (29, 62)] * 4:
        part = {name: tensor[first:last] for name, tensor in per_token.items()}
        if "positions" in call.arguments:
            part["positions"] = call.arguments["positions"][..., first:last]
        next(tensor for name, tensor in part.items() if "out" in name).view(torch.uint8).zero_()
        call.execute(**part)
        assert all(torch.equal(bits(output), wanted) for output, wanted in zip(call.outputs, expected, strict=True))


@pytest.mark.usefixtures("mainloop")
@over("geometry", SMALL)
def test_a_nan_spoils_its_own_token_alone(geometry, device):
    call = geometry.call(3, device)
    call.arguments["x"][0, -1] = torch.nan
    call.check()
    assert call.outputs[0][0].isnan().all()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(strategies.geometries(("fused", "activation")))
def test_the_epilogues_threads_take_each_weight_row_once(then):
    assume(then.options["dtype"] is not torch.float32 and then.options.get("cache_dtype", True))
    op = projection(8, then).construct()
    epilogue = op._spec(op.options["alignment"], False).epilogue
    rows, exists = np.broadcast_arrays(*epilogue.weight_row(*np.indices((epilogue.lanes, epilogue.values))))
    assert sorted(rows[exists.astype(bool)]) == list(range(op.options["out_features"]))


def test_a_users_formula(device):
    @rk.activation
    def difference(m, g, u):
        return g - u

    op = rk.ProjectionForward(in_features=8, then=rk.ActivationForward(difference, width=4)).prepare(device)
    x, out = torch.arange(8.0, device=device).bfloat16()[None] ** 2, torch.empty(1, 4, device=device).bfloat16()
    op.execute(x, torch.eye(8, device=device).bfloat16(), out=out)
    assert out.tolist() == [[-16, -24, -32, -40]]
