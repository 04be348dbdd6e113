"""What the plugins share, and how they start. No engine is needed."""

import pkgutil
import re
import sys
from types import ModuleType

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.engines import calls, seams
from rope_kernels.integrations.engines.deferred import normed
from tests.support.processes import ROOT, run_python

ENTRY_POINTS = dict(
    re.findall(r'\[project\.entry-points\."(.+)"\]\nrope_kernels = "(.+)"', (ROOT / "pyproject.toml").read_text())
)
REGISTER = """
import logging, os, pkgutil, sys
sys.modules.update(vllm=None, sglang=None)
logging.basicConfig(stream=sys.stdout)
os.environ["ROPE_KERNELS_PLUGIN"] = sys.argv[1]
for name in 2 * sys.argv[2:]:
    pkgutil.resolve_name(name)()
"""


def engine_function(x):
    return x + 1


def install(monkeypatch, **declared):
    for name, seam in declared.items():
        module = ModuleType(name)
        module.SEAM = seam
        monkeypatch.setitem(sys.modules, f"plugin.{name}", module)
    wrapped = []

    def wrap(target, hook):
        if target == "gone":
            raise AttributeError(target)
        return lambda: wrapped.append(target)

    return seams.install("plugin", [*declared, "missing"], wrap), wrapped


def test_both_engines_have_an_entry_point():
    assert set(ENTRY_POINTS) == {"vllm.general_plugins", "sglang.srt.plugins"}
    assert all(callable(pkgutil.resolve_name(name)) for name in ENTRY_POINTS.values())


@pytest.mark.parametrize(("switch", "warnings"), [("0", 0), ("1", 2)])
def test_an_engine_with_nothing_in_its_place_gets_one_warning(switch, warnings):
    output = run_python("-c", REGISTER, switch, *ENTRY_POINTS.values())
    assert output.count("leaves the seam 'startup' to the engine") == len(output.splitlines()) == warnings


def test_only_seams_whose_code_is_known_are_installed(monkeypatch, caplog):
    name, known = f"{__name__}.engine_function", seams.fingerprint(engine_function)
    installed, wrapped = install(
        monkeypatch,
        kept=seams.Seam({"first": print}, {name: known}),
        changed=seams.Seam({"second": print}, {name: seams.fingerprint(install)}),
        renamed=seams.Seam({"third": print}, {f"{name}_gone": known}),
        halved=seams.Seam({"fourth": print, "gone": print}),
    )
    assert (installed, wrapped) == (["kept"], ["first"])
    assert [record.args[0] for record in caplog.records] == ["changed", "renamed", "halved", "missing"]


def test_a_refused_call_goes_to_the_engine_with_one_warning(caplog):
    def picky(x):
        if x < 0:
            raise ValueError("too small")
        return "ours"

    hook = seams.instead(picky)
    assert [hook(engine_function, x=x) for x in (1, -1, -2, 2)] == ["ours", 0, -1, "ours"]
    assert caplog.text.count("too small") == 1


def test_a_traced_call_stays_with_the_engine():
    hook = seams.instead(lambda x: x - 1)
    traced = torch.compile(lambda x: hook(engine_function, x), fullgraph=True, backend="eager")
    assert (traced(torch.zeros(1)).item(), hook(engine_function, 0)) == (1, -1)


def test_a_device_that_cannot_run_an_op_is_a_refusal_and_is_asked_once(monkeypatch):
    attempts = []

    def prepare(op, device):
        attempts.append(device)
        raise RuntimeError("too old")

    monkeypatch.setattr(rk.ActivationForward, "prepare", prepare)
    for _ in range(2):
        with pytest.raises(seams.REFUSALS, match="too old"):
            calls.activate("silu_and_mul", torch.zeros(1, 2 * 1234), torch.zeros(1, 1234))
    assert len(attempts) == 1


@pytest.mark.parametrize(
    "use", [lambda x: x * 2, torch.tanh, lambda x: x[0], lambda x: x.float(), lambda x: torch.ones(1) + x]
)
def test_deferred_values_cannot_be_read(use):
    with pytest.raises((TypeError, AttributeError)):
        use(normed(torch.ones(1), torch.nn.Identity()))
