"""What the host hands to the driver, seen without a GPU, and that a plan is the full checks and nothing less."""

import gc
import tracemalloc
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import rope_kernels as rk
from rope_kernels.arguments import HeadsArg, IndicesArg, RowsArg
from rope_kernels.checks import overlap
from rope_kernels.runtime import dispatch, plan
from tests.support.calls import IN_PLACE, Layout
from tests.support.geometries import EVERY_OP, fused, rope
from tests.support.parameters import every_op

ROLES = {"cos_sin": "table", "cos": "table", "freqs_cis": "table"}


def test_addresses_and_byte_strides(launches):
    call = EVERY_OP["rope"].call(5, "cpu", Layout(gap=8, index_dtype=torch.int32))
    for _ in range(2):  # through the checks, and then through their plan
        call.execute()
        launch = launches.pop()
        assert (launch.variant.spec.in_place, launch.tokens, launch.pdl) == (False, 5, True)
        for name in ("q", "q_out", "k", "k_out"):
            tensor = call.arguments[name]
            assert getattr(launch, name) == HeadsArg(tensor.data_ptr(), 2 * tensor.stride(0), 2 * tensor.stride(1))
        assert launch.positions == IndicesArg(call.arguments["positions"].data_ptr(), 12, 0, 4)
        assert launch.table == RowsArg(call.op.table.data_ptr(), 256, 512)


@every_op
def test_each_tensor_reaches_the_kernel_under_its_own_name(geometry, launches):
    call = geometry.call(5, "cpu")
    call.execute()
    roles = ROLES | ({"x": "q", "out": "q_out"} if geometry.kind is rk.TailRoPEForward else {})
    if geometry.kind is rk.IndexerRoPEForward:
        roles |= {name: f"index_{name}" for name in call.arguments if name != "positions"}
    for name, tensor in call.arguments.items():
        assert getattr(launches[0], roles.get(name, name)).address == tensor.data_ptr(), name


def test_one_layout_follows_its_addresses_and_the_current_stream(launches):
    call = EVERY_OP["rope"].call(5, "cpu", IN_PLACE)
    q = call.arguments["q"]
    outputs = [q.view_as(q), torch.empty_like(q), q.view_as(q)]
    for q_out in outputs:
        call.execute(q_out=q_out)
    seen = [(each.variant.spec.in_place, getattr(each, "q_out", each.q).address, each.stream) for each in launches]
    assert seen == [(True, q.data_ptr(), 1000), (False, outputs[1].data_ptr(), 1001), (True, q.data_ptr(), 1002)]


def test_zero_tokens_launch_nothing(launches):
    call = EVERY_OP["rope"].call(0, "cpu")
    for _ in range(2):
        call.execute()
        with pytest.raises(TypeError, match="stream must be"):
            call.execute(stream="default")
    assert launches == []


def engine_steps():
    """For each way that an engine calls, a function of the token count that brings new addresses."""
    table, weight = torch.rand(64, 64), torch.ones(64, dtype=torch.bfloat16)
    caches = torch.zeros(4, 2, 16, 128, dtype=torch.bfloat16).transpose(1, 2).split(64, -1)
    prologue = fused(4, 2, 64, cache_dtype=torch.bfloat16).construct().prepare("cpu")
    mrope = rope(4, 2, 64, mrope_section=[8, 12, 12]).construct().prepare("cpu")

    def step(tokens):
        qkv, positions = torch.empty(tokens, 512, dtype=torch.bfloat16), torch.empty(tokens, dtype=torch.int64)
        q, k, v = qkv.split([256, 128, 128], dim=1)
        prologue.execute(
            q, k, v, positions=positions, cos_sin=table, q_out=q, q_weight=weight, k_weight=weight,
            k_cache=caches[0], v_cache=caches[1], slots=positions,
        )  # fmt: skip
        mrope.execute(q, k, positions=positions.repeat(3, 1), cos_sin=table, q_out=q, k_out=k)
        rk.rotary_embedding(positions, q, k, 64, table, True)
        rk.silu_and_mul(qkv.view(1, tokens, 512).expand(3, -1, -1).contiguous())
        heads_first, angles = qkv.new_empty(2, 4, tokens, 64), qkv.new_empty(1, tokens, 64)
        rk.apply_rotary_pos_emb(heads_first, heads_first[:, :2], angles, angles)

    return step


def test_new_counts_and_addresses_need_no_new_plan_and_no_search(launches):
    step = engine_steps()
    for tokens in (2, 3, 1, 4):
        step(tokens)
    with (
        mock.patch.object(plan.Plans, "add", side_effect=AssertionError("the full checks ran")),
        mock.patch.object(overlap, "_array", side_effect=AssertionError("the overlap search ran")),
    ):
        for tokens in (*range(1, 40), 1000, 5000):
            launches.clear()
            step(tokens)
            assert [launch.tokens for launch in launches] == [tokens, tokens, tokens, 3 * tokens, 2 * tokens]


def test_memory_is_flat(launches):
    step = engine_steps()

    def held_after(calls):
        for index in range(calls):
            step(1 + index)
            launches.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(50) + held_after(250) < 10_000
    finally:
        tracemalloc.stop()


def outcome(run, launches):
    try:
        run()
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    if not launches:
        return None
    launch = vars(launches.pop()) | {"stream": None}
    # One token has no use for a stride, so either may pass any.
    unused = {"token_stride": 0} if launch["tokens"] == 1 else {}
    return {name: x._replace(**unused) if hasattr(x, "token_stride") else x for name, x in launch.items()}


STRIDES = st.sampled_from([(128, 16), (128, 16), (32, 16), (128, 64), (16, 80), (256, 24), (0, 16), (36, 16)])
VIEWS = st.tuples(STRIDES, st.sampled_from([0, 32, 64, 96, 16, 4, 1024, 1056, 2000]))


@settings(
    max_examples=60, phases=[Phase.generate], derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.tuples(st.integers(0, 5), VIEWS, st.none() | VIEWS, VIEWS, st.none() | VIEWS), max_size=6))
def test_a_call_does_not_depend_on_those_before_it(launches, calls):
    """Every mix of the drawn views goes to an op with a history, and to one with none."""
    buffer, table = torch.empty(4096, dtype=torch.bfloat16), torch.empty(8, 16)
    used, fresh = (rope(2, 2, 16).construct().prepare("cpu") for _ in range(2))
    mixes = [(call[0], *other[1:3], *call[3:]) for call in calls for other in calls[:3]]
    for tokens, q, q_out, k, k_out in mixes:
        q, q_out, k, k_out = (x and buffer.as_strided((tokens, 2, 16), (*x[0], 1), x[1]) for x in (q, q_out, k, k_out))
        arguments = {"q": q, "q_out": q if q_out is None else q_out, "k": k, "k_out": k if k_out is None else k_out}
        arguments |= {"positions": torch.arange(tokens), "cos_sin": table}
        fresh._plans = plan.Plans()
        expected = outcome(lambda arguments=arguments: fresh.execute(**arguments), launches)
        assert outcome(lambda arguments=arguments: used.execute(**arguments), launches) == expected


def test_a_plan_refuses_what_the_checks_refuse(launches):
    op = EVERY_OP["fused"].construct().prepare("cpu")
    for tokens in (3, 8, 8):
        call = EVERY_OP["fused"].call(tokens, "cpu", op=op)
        call.execute()
    launches.clear()
    for name, tensor in call.arguments.items():
        shrunk = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        shrunk.untyped_storage().resize_(shrunk.untyped_storage().nbytes() - 1)
        spoiled = [
            shrunk,
            tensor._neg_view(),
            tensor.to("meta"),
            tensor[..., :-1],
            tensor[None, None].expand(2, 2, *tensor.shape),
            1.0,
        ]
        for bad in spoiled + ([tensor.detach().requires_grad_()] if tensor.dtype is torch.bfloat16 else []):
            with pytest.raises((TypeError, ValueError)):
                call.execute(**{name: bad})
    assert not launches


def test_a_function_follows_the_alignment_of_each_call(launches):
    buffer = torch.empty(4096, dtype=torch.bfloat16)
    offsets = [0, 1, 0, 4, 2, 8, 1, 4, 0]
    for offset in offsets:
        rk.silu_and_mul(buffer[offset : offset + 512].view(2, 256))
    assert [launch.variant.spec.access for launch in launches] == [16, 2, 16, 8, 4, 16, 2, 8, 16]


def test_a_function_tells_geometries_of_one_width_apart(launches):
    table = torch.empty(8, 32)
    for heads, kv_heads, rotary_dim in [(4, 2, 32), (8, 2, 32), (4, 1, 16), (4, 2, 32), (8, 2, 16), (8, 2, 32)]:
        q, k = torch.empty(3, heads, 32), torch.empty(3, kv_heads, 32)
        rk.rotary_embedding(torch.arange(3), q, k, 32, table[:, :rotary_dim], True)
        spec = launches.pop().variant.spec
        assert (spec.q_heads, spec.k_heads, spec.rotation.rotary_dim) == (heads, kv_heads, rotary_dim)


def test_the_functions_can_turn_pdl_off(launches):
    x, angles = torch.empty(2, 2, 64), torch.empty(2, 32)
    for pdl in (True, False, True):
        rk.gelu_new(x, pdl=pdl)
        rk.silu_and_mul(x, pdl=pdl)
        rk.tail_rope(x, angles, angles, pdl=pdl)
        rk.vision_rope(x, x, torch.complex(angles, angles), pdl=pdl)
        rk.rotary_embedding(torch.arange(2), x, None, 64, angles, True, pdl=pdl)
        rk.apply_rotary_pos_emb(x[None], x[None], angles[None], angles[None], pdl=pdl)
        assert [(launch.pdl, launch.variant.pdl) for launch in launches] == [(pdl, pdl)] * 6
        launches.clear()


def test_only_a_call_that_is_not_served_falls_back(launches, monkeypatch):
    x = torch.ones(2, 8)
    assert rk.relu_squared(x.double()).eq(1).all()
    assert rk.relu_squared(x._neg_view()).eq(0).all()
    assert not launches
    for error in (TypeError, ValueError, RuntimeError):
        monkeypatch.setattr(dispatch.Forward, "prepare", mock.Mock(side_effect=error("a fault")))
        with pytest.raises(error, match="a fault"):
            rk.relu_squared(x)


def test_the_plans_are_bounded(launches, monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 2)
    op = EVERY_OP["rope"].construct().prepare("cpu")
    for flat in (False, True):
        for index_dtype in (torch.int32, torch.int64):
            EVERY_OP["rope"].call(3, "cpu", Layout(flat=flat, index_dtype=index_dtype), op).execute()
    assert (len(launches), len(op._plans.known)) == (4, 2)
