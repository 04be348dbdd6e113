"""Each fault is planted in the package's own source, and the test of that promise must then fail."""

import inspect
import textwrap

import pytest

from rope_kernels.runtime import compiler
from rope_kernels.runtime.launcher import Launcher
from tests.support import contract
from tests.support.calls import IN_PLACE
from tests.support.geometries import EVERY_OP
from tests.support.parameters import every_op, over

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]

FIRST_LINE = "index = self._index"
FAULTS = {
    "hidden sync": (FIRST_LINE, f"{FIRST_LINE}; torch.ones(1, device='cuda').cpu()", contract.does_not_synchronize),
    "ignored stream": (FIRST_LINE, f"{FIRST_LINE}; stream = None", contract.uses_the_given_stream),
    "no device binding": ("devices.current_device() == index", "True", contract.binds_its_device),
    "work outside the graph": ("devices.current_stream(index)", "0", contract.replays_on_new_inputs),
    "allocation": (FIRST_LINE, f"{FIRST_LINE}; torch.empty(1, device='cuda')", contract.allocates_nothing),
}


def plant(monkeypatch, owner, method, old, new):
    function = getattr(owner, method)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    scope = {}
    exec(source.replace(old, new), function.__globals__, scope)
    monkeypatch.setattr(owner, method, scope[method])


@over("fault", FAULTS)
def test_host_fault_is_caught(fault, monkeypatch):
    old, new, promise = fault
    call = EVERY_OP["rope"].call(16, "cuda")
    plant(monkeypatch, Launcher, "launch", old, new)
    with pytest.raises(AssertionError):
        promise(call)


@every_op
def test_missing_pdl_wait_is_caught(geometry, monkeypatch):
    from rope_kernels.dsl.pdl import Pdl

    plant(monkeypatch, Pdl, "wait", "cute.arch.griddepcontrol_wait)", "lambda: None)")
    monkeypatch.setattr(compiler, "_artifacts", {})
    monkeypatch.setenv("ROPE_KERNELS_CACHE", "")
    call = geometry.call(3, "cuda", IN_PLACE)
    with pytest.raises(AssertionError):
        contract.waits_for_its_producer(call)
