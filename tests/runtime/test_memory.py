"""Memory that is not what a tensor's shape says: written, moved, wiped, shrunk or lazily negated."""

import pytest
import torch

import rope_kernels as rk
from tests.support.calls import IN_PLACE, OWN_TABLE
from tests.support.geometries import EVERY_OP, rope, tail, vision
from tests.support.memory import assert_same_bits
from tests.support.parameters import every_op, over

# With a theta of their own, so that no other test shares the tables that these spoil.
TABLED = {
    name: geometry.but(frequencies=rk.Frequencies(555.0))
    for name, geometry in {"rope": rope(4, 2, 64, **OWN_TABLE), "vision": vision(3, 64, **OWN_TABLE)}.items()
} | {"tail": tail(3, 128, frequencies=rk.Frequencies(556.0), max_positions=512)}


@every_op
def test_autograd_sees_every_write(geometry, device):
    call = geometry.call(4, device, IN_PLACE)
    for out in call.outputs * 2:
        weight = torch.ones((), device=device, requires_grad=True)
        loss = ((out if out.element_size() > 1 else out.view(torch.bfloat16)) * weight).sum()
        call.execute()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_autograd_sees_a_write_made_in_inference_mode(launches):
    q, weight = torch.ones(4, 64), torch.ones((), requires_grad=True)
    with torch.inference_mode():
        unseen = q.clone()
        rk.gelu_new(unseen, out=unseen)
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        loss = (q * weight).sum()
        with mode():
            rk.gelu_new(q, out=q)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_autograd_sees_a_functions_write(device):
    q, k = torch.randn(2, 4, 64, device=device)
    weight, cache = torch.ones((), device=device, requires_grad=True), torch.rand(4, 64, device=device)
    for _ in range(2):
        for write in (
            lambda: rk.rotary_embedding(torch.arange(4, device=device), q, None, 64, cache, True),
            lambda: rk.gelu_new(k, out=q),
            lambda: rk.tail_rope(q, cache[:, :32], cache[:, 32:], out=q),
        ):
            loss = (q * weight).sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@over("geometry", TABLED)
def test_a_table_that_has_moved(geometry, device):
    call = geometry.call(4, device)
    for _ in range(2):
        call.execute()
    old = call.op.table.data
    call.op.table.data = old.clone()
    old.fill_(torch.nan)
    call.refresh()
    call.check()


@over("geometry", TABLED)
@pytest.mark.parametrize("wipe", [torch.Tensor.zero_, lambda table: table[100].normal_()], ids=["zeros", "a-row"])
def test_a_wiped_table_is_written_again_at_its_address(geometry, wipe, device):
    op = geometry.construct().prepare(device)
    address, right = op.table.data_ptr(), op.table.clone()
    for restore in (op.refill_table, lambda: geometry.construct().prepare(device)):
        wipe(op.table)
        restore()
        assert op.table.data_ptr() == address
        assert torch.equal(op.table, right)


def test_a_table_whose_memory_is_freed(device):
    call = TABLED["rope"].call(4, device)
    call.execute()
    call.op.table.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="the op's table must have memory"):
        call.execute()
    with pytest.raises(RuntimeError, match="freed"):
        call.op.refill_table()
    TABLED["rope"].call(4, device).check()


def test_refill_table_without_a_table():
    op = EVERY_OP["activation"].construct()
    with pytest.raises(RuntimeError, match=r"call prepare\(\) before refill_table\(\)"):
        op.refill_table()
    assert op.prepare("cpu").refill_table() is None


@every_op
def test_a_tensor_larger_than_its_storage(geometry, device):
    call = geometry.call(4, device)
    call.arguments = {name: torch.zeros_like(tensor) for name, tensor in call.arguments.items()}
    for _ in range(2):  # before the first call, and after it
        for name, tensor in call.arguments.items():
            shrunk = tensor.clone()
            shrunk.untyped_storage().resize_(shrunk.nbytes - 1)
            with pytest.raises(ValueError, match=f"{name} must fit in its storage"):
                call.execute(**{name: shrunk})
        call.execute()


def test_a_functions_tensor_larger_than_its_storage(device):
    x, out = torch.ones(2, 4, 64, device=device).unbind()[0], torch.ones(4, 64, device=device)
    rk.gelu_new(x, out=out)
    out.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="out must fit in its storage"):
        rk.gelu_new(x, out=out)


@pytest.mark.filterwarnings("ignore:rope_kernels.gelu_new falls back")
def test_a_lazily_negated_view(device):
    negated = torch.randn(6, 1, dtype=torch.complex64, device=device).conj().imag
    op, out = (
        rk.ActivationForward("gelu_new", width=1, dtype=torch.float32).prepare(device),
        torch.zeros(6, 1, device=device),
    )
    op.execute(negated._neg_view(), out=out)  # the same layout, without the sign
    torch.testing.assert_close(rk.gelu_new(negated), torch.nn.functional.gelu(negated, approximate="tanh"))
    if device == "cuda":
        with pytest.raises(ValueError, match="resolve_neg"):
            op.execute(negated, out=out)
    else:
        op.execute(negated, out=out)
        assert_same_bits(out, rk.gelu_new(negated.resolve_neg()))
