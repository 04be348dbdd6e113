"""What the plugins share, and how they start. No engine is needed."""

import ast
import pkgutil
import re
import sys
from importlib import metadata
from types import ModuleType, SimpleNamespace

import pytest
import torch

import rope_kernels as rk
from rope_kernels.checks.errors import DeviceError
from rope_kernels.integrations.engines import calls, fallbacks
from rope_kernels.integrations.engines.deferred import multiplied, normed
from rope_kernels.integrations.engines.fallbacks import PluginError, Unsupported
from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.engines.plugin import Fuser, Plugin
from rope_kernels.integrations.engines.releases import Releases, fingerprint, syntax_tree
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
    """Adds one."""
    return x + 1


def other_function(x):
    return x + 2


SAME, CHANGED = f"{__name__}.engine_function", f"{__name__}.other_function"
KNOWN = dict.fromkeys([SAME, CHANGED], fingerprint(syntax_tree(engine_function)))


@pytest.fixture
def start(monkeypatch):
    """Registers a plugin with these parts, for an engine that is torch. It returns the plugin and what was wrapped."""

    def register(oldest="2.0", **parts):
        for name, hooks in {"startup": HookSet({}), **parts}.items():
            module = ModuleType(name)
            module.HOOKS = hooks
            monkeypatch.setitem(sys.modules, f"plugin.{name}", module)
        wrapped = []

        def wrap(target, hook):
            if target == "gone":
                raise AttributeError(target)
            return lambda: wrapped.append(target)

        plugin = Plugin("plugin", list(parts), Releases("torch", (oldest,), KNOWN), wrap)
        plugin.register()
        return plugin, wrapped

    return register


def test_both_engines_have_an_entry_point():
    assert set(ENTRY_POINTS) == {"vllm.general_plugins", "sglang.srt.plugins"}
    assert all(callable(pkgutil.resolve_name(name)) for name in ENTRY_POINTS.values())


@pytest.mark.parametrize(("switch", "warnings"), [("0", 0), ("", 0), ("1", 2), ("yes", 2)])
def test_an_engine_with_nothing_in_its_place_gets_one_warning(switch, warnings):
    output = run_python("-c", REGISTER, switch, *ENTRY_POINTS.values())
    assert output.count("rope_kernels is off") == len(output.splitlines()) == warnings


def test_a_release_that_is_too_old_gets_one_warning_and_no_hook(start, lenient, caplog):
    plugin, wrapped = start("99.1", kept=HookSet({"first": print}))
    reason = f"it needs torch 99.1 or newer, got {metadata.version('torch')}"
    assert (wrapped, caplog.messages) == ([], [f"rope_kernels is off: {reason}"])
    assert plugin.report().left == {"plugin": reason}


def test_only_hooks_whose_code_is_known_are_installed(start, lenient, caplog):
    plugin, wrapped = start(
        kept=HookSet({"first": print}, [SAME]),
        changed=HookSet({"second": print}, [CHANGED]),
        halved=HookSet({SAME: print, CHANGED: print}),
        whole=HookSet({"third": print, "gone": print}, all_or_none=True),
    )
    assert (plugin.installed, wrapped) == (["kept", "halved"], ["first", SAME])
    assert set(plugin.report().left) == {"second", CHANGED, "whole"}
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("arguments", [{"oldest": "99"}, {"part": HookSet({"gone": print})}])
def test_in_strict_mode_those_are_errors(arguments, start):
    with pytest.raises(PluginError, match="ROPE_KERNELS_PLUGIN=strict"):
        start(**arguments)


def test_parts_can_be_left_off(start, monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_DISABLE", "off, pdl,")
    plugin, wrapped = start(on=HookSet({"first": print}), off=HookSet({"gone": print}))
    assert (wrapped, plugin.report().left) == (["first"], {"off": "it is in ROPE_KERNELS_DISABLE"})
    assert not calls.prepared(rk.ActivationForward, torch.zeros(0), name="gelu_new", width=4321).options["pdl"]


@pytest.mark.parametrize(("variable", "names"), [("DISABLE", "part, pdl, finer_inputs"), ("ENABLE", "projections")])
def test_an_unknown_part_is_an_error_that_lists_the_names(variable, names, start, monkeypatch, lenient):
    monkeypatch.setenv(f"ROPE_KERNELS_{variable}", "projection")
    with pytest.raises(ValueError, match=f"ROPE_KERNELS_{variable} takes any of {names}, got projection"):
        start(part=HookSet({}))


def test_a_fingerprint_follows_the_syntax_and_not_the_text():
    def of(source):
        return fingerprint(ast.parse(source))

    plain = "def f(x):\n if x:\n  g(x, 0)\n  h()"
    assert of(plain) == of("def f(x: int) -> None:\n    if x:  # why\n        g(\n x,\n 0,\n)\n        h()")
    assert len({of(plain), of(plain.replace("  h", " h")), of(plain.replace("0", "False"))}) == 3
    # It is the same on each Python that we serve.
    assert KNOWN[SAME] == "ea88977f"


def test_the_report_has_each_module_and_hook(start, lenient, caplog):
    def fuse(layer):
        if layer.out_features > 1:
            raise Unsupported("it is too wide") if layer.out_features == 2 else TypeError("a bug")
        return SimpleNamespace(describe=lambda: "one launch")

    plugin, _ = start()
    model = torch.nn.Sequential(*(torch.nn.Linear(1, width) for width in (1, 1, 2, 3)))
    plugin.visit(model, [Fuser(lambda module: module is not model, fuse)])
    Swap(other_function)(engine_function, 0)
    assert caplog.messages == ["rope_kernels cannot fuse these layers: * (1): TypeError: a bug"]
    assert plugin.report().fused == {"0": "one launch", "1": "one launch"}
    assert str(plugin.report()).splitlines() == [
        "Fused:",
        "  * (2): one launch",
        "Left to the engine:",
        "  * (1): it is too wide",
        "  * (1): TypeError: a bug",
        "Calls:",
        "  other_function: 1 served, 0 passed on",
    ]


def picky(x):
    errors = {-1: Unsupported("too small"), -2: rk.NotServedError("unaligned"), -3: ValueError(), -4: TypeError()}
    if x < 0:
        raise errors[x]
    return "ours"


def test_a_refused_call_goes_to_the_engine_and_an_unplanned_one_gets_one_warning(lenient, caplog):
    assert [Swap(picky)(engine_function, x=x) for x in (1, -1, -2, -2, 2)] == ["ours", 0, -1, -1, "ours"]
    assert caplog.messages == ["rope_kernels leaves a call of picky to the engine: unaligned"]
    assert (fallbacks.served, fallbacks.passed_on) == ({"picky": 2}, {"picky": 3})


def test_in_strict_mode_only_a_planned_refusal_goes_to_the_engine():
    assert Swap(picky)(engine_function, -1) == 0
    for _ in range(2):
        with pytest.raises(PluginError, match="unaligned"):
            Swap(picky)(engine_function, -2)


@pytest.mark.parametrize(("x", "error"), [(-3, ValueError), (-4, TypeError)])
def test_a_fault_of_ours_is_not_taken_for_a_refusal(x, error, lenient):
    with pytest.raises(error):
        Swap(picky)(engine_function, x)


def test_shapes_that_an_op_refuses_go_to_the_engine(lenient):
    hook = Swap(calls.activate)
    assert hook(lambda *_: "theirs", "silu_and_mul", torch.zeros(2, 16), torch.zeros(3, 8)) == "theirs"


def test_a_traced_call_stays_with_the_engine():
    hook = Swap(lambda x: x - 1)
    traced = torch.compile(lambda x: hook(engine_function, x), fullgraph=True, backend="eager")
    assert (traced(torch.zeros(1)).item(), hook(engine_function, 0)) == (1, -1)


@pytest.mark.parametrize(("error", "width", "count"), [(DeviceError, 1234, 1), (torch.OutOfMemoryError, 1235, 2)])
def test_a_device_that_cannot_run_an_op_is_asked_once_and_a_full_one_again(error, width, count, monkeypatch):
    attempts = []

    def prepare(op, device):
        attempts.append(device)
        raise error("no")

    monkeypatch.setattr(rk.ActivationForward, "prepare", prepare)
    for _ in range(2):
        with pytest.raises(error, match="no"):
            calls.activate("silu_and_mul", torch.zeros(1, 2 * width), torch.zeros(1, width))
    assert len(attempts) == count
    assert issubclass(error, fallbacks.REFUSALS) == (count == 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (x * 2).float(),  # the product with a number is deferred too
        lambda x: x * torch.ones(1),
        torch.tanh,
        lambda x: x[0],
        lambda x: x.float(),
        lambda x: torch.ones(1) + x,
    ],
)
def test_deferred_values_cannot_be_read(use):
    with pytest.raises((TypeError, AttributeError)):
        use(normed(torch.ones(1), torch.nn.Identity()))


@pytest.mark.parametrize(
    "steps",
    [
        lambda x: x.split([8, 4], -1)[1],
        lambda x: x[..., 4:].view(1, 5, -1, 2).transpose(1, 2),
        lambda x: x[..., :8].unflatten(-1, (2, 4)).flatten(0, 1),
        lambda x: x.reshape((-1, 3)).view_as(x).flatten(-2, -1),
    ],
)
def test_a_deferred_value_has_the_shape_that_its_tensor_would(steps):
    assert steps(multiplied(torch.zeros(1, 5, 7), 12)).shape == steps(torch.zeros(1, 5, 12)).shape
