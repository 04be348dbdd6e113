"""A step that the host holds up runs none of the plugin's Python in its layers."""

import cProfile
import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rope_kernels import integrations
from rope_kernels.integrations.engines import proxy
from rope_kernels.integrations.sglang import report
from tests.integrations.engines.models import HIDDEN
from tests.integrations.engines.sglang.layers import construct, load, run
from tests.integrations.engines.sglang.test_fp8 import MLP
from tests.support.memory import assert_same_bits

# isort: split
from sglang.srt.layers import qk_norm
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.models.llama import LlamaMLP
from sglang.srt.runtime_context import get_flags

pytestmark = pytest.mark.usefixtures("projections")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([construct(), construct(LlamaMLP, **MLP)])

    def forward(self, x, positions, forward_batch=None):
        return self.layers[1](x), "forward" in vars(self.layers[0])


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda _: True)
    return load(Model())


@pytest.mark.parametrize(("tokens", "in_graph", "is_ours"), [(16, False, True), (17, False, False), (17, True, True)])
def test_only_a_step_past_the_limit_and_outside_a_graph_is_spared(tokens, in_graph, is_ours, model):
    fused, x = report().fused, torch.randn(tokens, HIDDEN)
    with model_capture_mode() if in_graph else nullcontext():
        out, is_fused = model.forward(x, torch.arange(tokens))
    assert (is_fused, "eager" not in report().calls, {"gate_up", "linear"} & set(report().calls) != set()) == (
        is_ours,
    ) * 3
    if not is_ours:
        assert_same_bits(out, Model().layers[1](x))
    assert report().fused == fused


def test_a_full_prefill_graph_warms_up_with_the_layers_that_it_captures(model, monkeypatch):
    monkeypatch.setattr(get_flags().dp, "capturing_prefill_graph", True)
    assert model.forward(torch.randn(17, HIDDEN), torch.arange(17))[1]


@pytest.mark.parametrize("mode", ["DECODE", "EXTEND", "MIXED", "TARGET_VERIFY"])
def test_within_the_limit_only_decode_keeps_our_layers(mode, model):
    batch = SimpleNamespace(forward_mode=ForwardMode[mode])
    assert model.forward(torch.randn(4, HIDDEN), torch.arange(4), batch)[1] == (mode == "DECODE")


def test_a_short_step_has_our_layers_again(model, ours):
    assert not model.forward(torch.randn(17, HIDDEN), positions=torch.arange(17))[1]
    assert model.forward(torch.randn(4, HIDDEN), torch.arange(4))[1]
    assert ours == {"projection": 2}
    assert list(inspect.signature(model.forward).parameters) == ["x", "positions", "forward_batch"]


class Stack(torch.nn.Module):
    """It notes every call within its layers."""

    def __init__(self, attention):
        super().__init__()
        self.layers = torch.nn.ModuleList([RMSNorm(HIDDEN), construct(LlamaMLP, **MLP), attention])
        self.profile = cProfile.Profile()

    def forward(self, x, positions):
        norm, mlp, attention = self.layers
        with self.profile:
            mlp(norm(x, x.clone())[0])
            if attention:
                run(attention)

    def has_run_our_code(self):
        package = integrations.__path__[0]  # the stand-ins for kernels use the rest
        return any(getattr(entry.code, "co_filename", "").startswith(package) for entry in self.profile.getstats())


@pytest.mark.parametrize(("has_attention", "tokens"), [(True, 17), (False, 1), (False, 17)])
def test_no_call_of_ours_is_left_in_a_layer(has_attention, tokens, monkeypatch, ours):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda _: True)
    stack = load(Stack(construct() if has_attention else None))
    stack(torch.randn(tokens, HIDDEN), torch.arange(tokens))
    assert not stack.has_run_our_code()
    with model_capture_mode():
        stack(torch.randn(4, HIDDEN), torch.arange(4))
    assert stack.has_run_our_code()
    assert (ours["norm"], ours["fused"]) == (1, has_attention)
    assert report().fused["layer.layers.1"].endswith("in CUDA graphs only") != has_attention


def test_a_fused_layer_that_raises_puts_sglangs_qk_norm_back():
    layer, before = load(construct()), qk_norm.apply_qk_norm
    with pytest.raises(AttributeError, match="NoneType"):
        layer(torch.arange(4), torch.randn(4, HIDDEN), None)
    assert qk_norm.apply_qk_norm is before
