"""What the host hands to a kernel, seen without a GPU by a launcher that only records."""

from types import SimpleNamespace

import pytest
import torch

from rope_kernels import compiler, devices, forward, plan
from rope_kernels.arguments import Grid, Heads, Indices, RopeArguments, Rows, assemble, word_counts
from tests.support.calls import IN_PLACE, Layout
from tests.support.geometries import EVERY_OP

GEOMETRY = EVERY_OP["rope"]


@pytest.fixture
def recording(monkeypatch):
    """An op on CPU tensors that takes the kernels' path, and its launches as (spec, grid, arguments, stream)."""
    launches, op = [], GEOMETRY.construct().prepare("cpu")

    def launcher(variant):
        def record(addresses, words, stream):
            grid = Grid(*words[: len(Grid._fields)])
            launches.append((variant.spec, grid, assemble(RopeArguments, addresses, words[len(grid) :]), stream))

        return compiler.Launcher(record, tuple, word_counts(RopeArguments))

    monkeypatch.setattr(compiler, "launcher", launcher)
    monkeypatch.setattr(devices, "is_capturing", lambda device: True)
    monkeypatch.setattr(devices, "current_device", lambda: None)
    monkeypatch.setattr(devices, "current_stream", lambda index: 1000 + len(launches))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=132))
    op._kernels = op._load(compiler.Architecture("sm_90a", 90), torch.device("cpu"))
    return op, launches


def test_addresses_and_byte_strides(recording):
    op, launches = recording
    call = GEOMETRY.call(5, "cpu", Layout(gap=8, index_dtype=torch.int32), op)
    call.execute()
    ((spec, grid, arguments, _),) = launches
    assert (spec.in_place, grid.tokens) == (False, 5)
    for name in ("q", "q_out", "k", "k_out"):
        tensor = call.arguments[name]
        assert getattr(arguments, name) == Heads(tensor.data_ptr(), 2 * tensor.stride(0), 2 * tensor.stride(1))
    assert arguments.positions == Indices(call.arguments["positions"].data_ptr(), 12, 0, 4)
    assert (arguments.table, arguments.sin) == (Rows(op.table.data_ptr(), 256, 512), Rows(0, 0, 0))


def test_one_layout_follows_its_addresses_and_the_current_stream(recording):
    op, launches = recording
    call = GEOMETRY.call(5, "cpu", IN_PLACE, op)
    q = call.arguments["q"]
    outputs = [q.view_as(q), torch.empty_like(q), q.view_as(q)]
    for q_out in outputs:
        call.execute(q_out=q_out)
    assert len(op._plans) == 1
    seen = [(spec.in_place, arguments.q_out.address, stream) for spec, _, arguments, stream in launches]
    assert seen == [(True, q.data_ptr(), 1000), (False, outputs[1].data_ptr(), 1001), (True, q.data_ptr(), 1002)]


def test_zero_tokens_launch_nothing(recording):
    op, launches = recording
    GEOMETRY.call(0, "cpu", op=op).execute()
    assert launches == []


def test_the_memos_are_bounded(recording, monkeypatch):
    monkeypatch.setattr(forward, "MAX_LAYOUTS", 4)
    monkeypatch.setattr(plan, "MAX_LAUNCHES", 2)
    op, launches = recording
    for call in [GEOMETRY.call(tokens, "cpu", op=op) for tokens in range(1, 11) for _ in range(5)]:
        call.execute()
    assert len(launches) == 50
    assert 0 < len(op._plans) <= 4
    assert all(0 < len(each._launches) <= 2 for each in op._plans.values())
