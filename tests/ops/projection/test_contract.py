"""A projection keeps the promises of every op, on the few tokens that it takes."""

import pickle
import re

import pytest
import torch

import rope_kernels as rk
from tests.ops.projection.geometries import GAPS, MODELS, SMALL, SMALL_FP8, SMALL_WIDE
from tests.ops.test_errors import assert_refused, warm_call
from tests.ops.test_gpu_contract import PROMISES
from tests.support import contract
from tests.support.compiled import assert_as_eager, assert_no_copy, both_sizes
from tests.support.geometries import activation, fused, rope
from tests.support.memory import assert_same_bits
from tests.support.parameters import over
from tests.support.projection_calls import projection
from tests.support.schedules import on_direct, on_ring

PLAIN, GATED, PROLOGUE = SMALL.values()

BAD_OPTIONS = [
    (PLAIN.but(in_features=1028), ValueError, "in_features must be a multiple of 8, got 1028"),
    (PLAIN.but(out_features=None), TypeError, "out_features or then must be given"),
    (PLAIN.but(out_features=0), ValueError, "out_features must be at least 1"),
    (PLAIN.but(dtype=torch.float32), ValueError, "dtype must be one of torch.bfloat16, torch.float16"),
    (PLAIN.but(dtype=0), TypeError, "dtype must be one of"),
    (PLAIN.but(bias=torch.zeros(37)), TypeError, "bias must be True or False"),
    (GATED.but(out_features=96), ValueError, "out_features must be 192, which then reads, got 96"),
    (GATED.but(dtype=torch.float16), ValueError, "dtype must be torch.bfloat16, as that of then is"),
    (projection(8, activation("gelu_new", 8, dtype=torch.float32)), ValueError, "the dtype of then must be one of"),
    (projection(8, activation("gelu_new", 128, quantize=rk.FP8(None))), ValueError, "not have a scale for each token"),
    (projection(8, activation("gelu_new", 128, masked=True)), ValueError, "then must not be masked"),
    (projection(8, fused(4, 2, 64)), ValueError, "then must have a cache_dtype"),
    (projection(8, rope(4, 2, 64)), TypeError, "then must be a FusedRoPEForward, an ActivationForward or None"),
]

BAD_ARGUMENTS = {
    "transposed": (GATED, lambda a: {"weight": a["weight"].T}, ValueError, "[192, 264], got [264, 192]. That is [out"),
    "column-major": (GATED, lambda a: {"weight": a["weight"].T.contiguous().T}, ValueError, "stride 1 on its last"),
    "square and transposed": (projection(64, 64), lambda a: {"weight": a["weight"].T}, ValueError, "stride 1"),
    "a batch axis": (GATED, lambda a: {"x": a["x"][None]}, ValueError, "x must have shape [tokens, 264]"),
    "in place": (
        projection(64, 64),
        lambda a: {"out": a["x"]},
        ValueError,
        "out overlaps x: this output must share no",
    ),
    "onto the weight": (projection(64, 64), lambda a: {"out": a["weight"][:8]}, ValueError, "out overlaps weight"),
    "q on k": (PROLOGUE, lambda a: {"k_out": a["q_out"][:, :2]}, ValueError, "k_out overlaps q_out"),
    "no bias": (PLAIN, lambda a: {"bias": None}, TypeError, "bias must be a torch.Tensor, got None"),
    "a spare bias": (GATED, lambda a: {"bias": a["x"][0, :192]}, ValueError, "when the option bias is False"),
    "no output": (GATED, lambda a: {"out": None}, TypeError, "out must be a torch.Tensor"),
    "an input of then": (PROLOGUE, lambda a: {"q": a["q_out"]}, TypeError, "for then, got q"),
    "a misspelling": (GATED, lambda a: {"output": a["out"]}, TypeError, "takes out for then, got output"),
    "fewer positions": (PROLOGUE, lambda a: {"positions": a["positions"][:7]}, ValueError, "positions must have"),
}


@pytest.mark.parametrize(("geometry", "error", "message"), BAD_OPTIONS, ids=[case[2] for case in BAD_OPTIONS])
def test_bad_option(geometry, error, message):
    with pytest.raises(error, match=re.escape(message)):
        geometry.construct()


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    geometry, spoil, error, message = case
    call = warm_call(geometry, device)
    assert_refused(call, spoil(call.arguments), error, message)


@over("geometry", SMALL | SMALL_FP8 | SMALL_WIDE)
def test_more_than_max_tokens_are_not_served(geometry, device):
    op, limit = geometry.construct().prepare(device), 128 if geometry in SMALL_WIDE.values() else 64
    for tokens in (2, 3, op.max_tokens):  # so that a plan for any count exists
        geometry.call(tokens, device, op=op).check()
    assert_refused(
        geometry.call(limit + 1, device, op=op), {}, rk.NotServedError, f"at most {limit} tokens, got {limit + 1}"
    )


@over("geometry", SMALL | SMALL_FP8)
def test_its_options_and_its_pickle_make_the_same_op(geometry):
    op = geometry.construct().prepare("cpu")
    for copy in (rk.ProjectionForward(**op.options), pickle.loads(pickle.dumps(op))):
        assert repr(copy) == repr(op)
        geometry.call(3, "cpu", op=copy.prepare("cpu")).check()


def test_then_may_be_of_a_subclass():
    class Silu(rk.ActivationForward):
        def __init__(self):
            super().__init__("silu_and_mul", width=96)

    GATED.call(3, "cpu", op=rk.ProjectionForward(in_features=264, then=Silu()).prepare("cpu")).check()


def test_the_table_is_shared_with_then_and_can_be_refilled(device):
    op = PROLOGUE.construct().prepare(device)
    assert op.table is op.options["then"].prepare(device).table
    expected = op.table.clone()
    with torch.inference_mode():
        op.table.zero_()
    op.refill_table()
    assert_same_bits(op.table, expected)


@over("geometry", MODELS)
def test_a_launch_has_the_same_blocks_for_any_tokens_of_a_tiling(geometry, launches):
    with on_direct():
        op = geometry.construct().prepare("cpu")
    for tokens, limit in [(1, 8), (8, 8), (9, 16), (17, 32), (32, 32), (33, 64), (64, 64)]:
        geometry.call(tokens, "cpu", op=op).execute()
        launch = launches.pop()
        tiling, spec = launch.variant.tiling, launch.variant.spec
        assert (launch.tokens, tiling.max_tokens, launch.blocks % tiling.cluster) == (tokens, limit, 0)
        assert (launch.pdl, launch.cluster) == (True, (tiling.cluster, 1, 1) if tiling.cluster > 1 else None)
        assert launch.blocks * spec.tiles(tiling).used_rows == op.options["out_features"] * (1 + (tokens > 32))


def test_a_launch_of_the_ring_has_a_tensor_map_of_each_operand(launches):
    with on_ring(32, 2):
        op = GATED.construct().prepare("cpu")
    for tokens in (3, 40, 3):
        call = GATED.call(tokens, "cpu", GAPS, op)
        call.execute()
        launch, operands = launches.pop(), [call.arguments["weight"], call.arguments["x"]]
        assert launch.maps == [(each.data_ptr(), 2 * 264, len(each), 2 * each.stride(0)) for each in operands]
        assert (launch.blocks, launch.cluster) == (192 // 32 * 2, (2, 1, 1))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@both_sizes
@over("geometry", SMALL | SMALL_FP8)
def test_it_traces_as_one_launch(geometry, dynamic, functionalization, device):
    op = geometry.construct().prepare(device)

    def make(tokens):
        call = geometry.call(tokens, device, op=op)
        return [call.arguments], call.outputs

    code = assert_as_eager(lambda arguments: op.execute(**arguments), make, dynamic)
    assert_no_copy(code)


@pytest.mark.gpu
@pytest.mark.usefixtures("mainloop")
@over(
    "geometry",
    SMALL
    | SMALL_FP8
    | {
        f"constant-{name}": each.but(constant_weights=True)
        for name, each in [("gated", GATED), ("block", SMALL_FP8["block"])]
    },
)
@pytest.mark.parametrize("promise", [*PROMISES, contract.waits_for_its_producer])
def test_promise(geometry, promise):
    """The producer writes the weight late too, unless it is constant."""
    promise(geometry.call(16, "cuda"))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.usefixtures("mainloop")
def test_weight_rows_past_four_gigabytes():
    call = projection(64, 3).call(2, "cuda")
    arena = torch.empty(2**31 + 64, dtype=torch.bfloat16, device="cuda")
    weight = arena.as_strided((3, 64), (2**30, 1)).copy_(call.arguments["weight"])
    call.check(lambda: call.execute(weight=weight))
