"""Seeded random calls: each gives the oracle's result or a documented error, and changes no other byte."""

from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from rope_kernels.checks.overlap import are_apart, is_injective
from rope_kernels.checks.views import View
from tests.support import strategies
from tests.support.geometries import rope
from tests.support.memory import INTEGERS, awkward_values, guarded

SHARDS = 20
CALLS_PER_GEOMETRY = 5


@pytest.fixture
def seeded(request, device, shard):
    """Decorates a property with its shard's share of the draws."""
    draws = request.config.getoption("--draws") or (1000 if device == "cuda" else 200)

    def decorate(calls_per_example):
        # Shrinking would compile a kernel at every step.
        examples = -(-draws // SHARDS // calls_per_example)
        options = settings(
            max_examples=examples + 1,  # the first example is always the simplest one
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        return lambda test: seed(shard)(options(test))

    return decorate


def offsets(shape, strides, start):
    return [start + sum(map(int.__mul__, index, strides)) for index in product(*map(range, shape))]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_geometries_and_layouts(device, shard, seeded):
    tokens = st.integers(0, 70) | st.integers(0, 12000 if device == "cuda" else 200)
    calls = st.lists(st.tuples(tokens, strategies.layouts), min_size=CALLS_PER_GEOMETRY, max_size=CALLS_PER_GEOMETRY)

    @seeded(CALLS_PER_GEOMETRY)
    @given(strategies.geometries(), calls)
    def check(geometry, calls):
        op = geometry.construct().prepare(device)
        for count, layout in calls:
            call = geometry.call(count, device, layout, op)
            snapshot = call.snapshot()
            try:
                call.check()
            except ValueError as error:
                refusal = str(error)
                assert "alignment=" in refusal
                itemsize = min(tensor.element_size() for tensor in call.arguments.values())
                assert (layout.gap | layout.offset) * itemsize % geometry.options["alignment"], "it was aligned"
                snapshot.assert_unchanged()

    check()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_aliasing(device, shard, seeded):
    """Q, K and their outputs are random views of one buffer. Brute force says whether the call is legal."""
    geometry, shape = rope(2, 2, 16), (3, 2, 16)
    strides = st.sampled_from([(32, 16), (128, 16), (128, 64), (16, 48), (256, 24), (16, 16), (0, 16), (32, 8)])
    views = st.tuples(strides, st.integers(0, 90).map(lambda step: 8 * step))

    @seeded(1)
    @given(views, st.none() | views, views, st.none() | views)
    def check(q, q_out, k, k_out):
        drawn = {"q": q, "q_out": q_out or q, "k": k, "k_out": k_out or k}
        buffer, call = awkward_values(guarded((2048,), torch.bfloat16, device)), geometry.call(3, device)
        cells = {}
        for name, (steps, start) in drawn.items():
            call.arguments[name] = buffer.as_strided(shape, (*steps, 1), buffer.storage_offset() + start)
            cells[name] = offsets(shape, (*steps, 1), start)
        call.outputs = [call.arguments["q_out"], call.arguments["k_out"]]
        legal = all(len(set(cells[out])) == len(cells[out]) for out in ("q_out", "k_out")) and all(
            other == out or (other == out[0] and cells[other] == cells[out]) or set(cells[out]).isdisjoint(cells[other])
            for out, other in product(("q_out", "k_out"), cells)
        )
        if legal:
            call.check()
            return
        snapshot = call.snapshot()
        with pytest.raises(ValueError, match="overlap"):
            call.execute()
        snapshot.assert_unchanged()

    check()


@st.composite
def byte_views(draw):
    itemsize, rank = draw(st.sampled_from([1, 2, 4, 8])), draw(st.integers(1, 4))
    shape = draw(st.lists(st.integers(1, 4), min_size=rank, max_size=rank))
    strides = [itemsize * draw(st.integers(0, 30)) for _ in shape]
    return itemsize, shape, strides


def placed(itemsize, shape, strides, address):
    """A view, and the addresses of its bytes."""
    touched = offsets((*shape, itemsize), (*strides, 1), address)
    return View("", tuple(shape), tuple(strides), INTEGERS[itemsize], None, address, max(touched) + 1, ""), touched


@settings(max_examples=3000, derandomize=True, deadline=None)
@given(byte_views(), byte_views(), st.integers(-200, 200), st.booleans())
def test_overlap_against_brute_force(first, second, distance, same_period):
    if same_period:
        second[2][0] = first[2][0]
    (first_view, first_bytes), (second_view, second_bytes) = placed(*first, 1000), placed(*second, 1000 + distance)
    assert are_apart(first_view, second_view) == set(first_bytes).isdisjoint(second_bytes)
    assert is_injective(first_view.axes, first[0]) == (len(set(first_bytes)) == len(first_bytes))
