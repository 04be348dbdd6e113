"""The most-served models that have no MLA, in SGLang's real attention layers and over their real pools."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.sglang import report
from tests.integrations.engines.sglang import engine
from tests.integrations.engines.sglang.engine import ForwardMode
from tests.integrations.engines.sglang.gqa_layers import MODELS, construct, run
from tests.integrations.engines.sglang.layers import SLOTS, assert_same_result, load
from tests.support.memory import assert_same_bits

GATE = {"fused_sigmoid_mul"}
WITH_STEPS = [name for name in MODELS if name != "Nemotron 3"]


@pytest.mark.parametrize("mode", [ForwardMode.EXTEND, ForwardMode.TARGET_VERIFY], ids=lambda mode: mode.name)
@pytest.mark.parametrize("name", WITH_STEPS)
def test_a_layer_is_one_launch_with_sglangs_result(name, mode, ours, theirs):
    actual = run(name, load(construct(name)), mode=mode)
    assert (ours, set(theirs) - GATE) == ({"fused": 1}, set())
    assert_same_result(actual, run(name, construct(name)))


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize("mode", [ForwardMode.DECODE, ForwardMode.EXTEND], ids=lambda mode: mode.name)
@pytest.mark.parametrize("name", MODELS)
def test_both_linears_are_projections(name, mode, ours, theirs):
    actual = run(name, load(construct(name)), mode=mode)
    is_apart = name == "MiMo V2" or (mode == ForwardMode.EXTEND and name != "Nemotron 3")
    assert ours == {"projection": 2} | ({"fused": 1} if is_apart else {})
    assert set(theirs) - GATE == ({"store_cache"} if (name, mode) == ("Nemotron 3", ForwardMode.EXTEND) else set())
    assert "layer" in report().fused
    assert_same_result(actual, run(name, construct(name), mode=mode))


@pytest.mark.parametrize("name", MODELS)
def test_an_fp8_pool(name, ours, theirs):
    actual = run(name, load(construct(name)), dtype=torch.float8_e4m3fn)
    assert (ours, set(theirs) - GATE) == ({"fused": 1}, set())
    assert_same_result(actual, run(name, construct(name), dtype=torch.float8_e4m3fn), within=2**-4)  # a step of FP8


@pytest.mark.usefixtures("projections")
def test_a_draft_layer_that_is_bound_to_its_targets_pool_runs_sglangs_code(ours, monkeypatch):
    from sglang.srt.models import gemma4_causal
    from sglang.srt.models.gemma4_mtp import Gemma4AssistantForCausalLM

    monkeypatch.setattr(gemma4_causal, "gemma_qkv_rmsnorm", lambda *_, **__: None)  # its stand-in needs a K
    layer = load(construct("Gemma 4"))
    draft = SimpleNamespace(model=SimpleNamespace(layers=[SimpleNamespace(self_attn=layer)]))
    Gemma4AssistantForCausalLM.bind_frozen_kv_context(draft, SimpleNamespace(get_physical_layer_id=lambda _: 0))
    _, *pool = run("Gemma 4", layer, mode=ForwardMode.DECODE)
    assert ("fused" in ours, report().left["layer"]) == (False, "it has no K and V of its own")
    assert not any(each.any() for each in pool)


def test_a_q_that_needs_nothing_is_hardly_read():
    layer = load(construct("Nemotron 3"))
    with mock.patch.object(rk.FusedRoPEForward, "execute", autospec=True) as execute:
        run("Nemotron 3", layer, dtype=torch.float8_e4m3fn)
    _, q, *_ = execute.call_args.args
    assert q.shape[1] == layer.attn.head_dim < layer.q_size


@pytest.mark.parametrize("name", ["MiMo V2", "Gemma 4"])
def test_a_backend_that_reads_v_beside_the_pool_gets_it_finished(name):
    seen = []

    class TritonAttnBackend(engine.TritonAttnBackend):
        def forward(self, q, k, v, *args, **kwargs):
            seen.append(v)
            return super().forward(q, k, v, *args, **kwargs)

    _, _, values = run(name, load(construct(name)), backend=TritonAttnBackend)
    assert_same_bits(seen[0][:5], values[engine.in_window(SLOTS[:5])])


@pytest.mark.parametrize("name", WITH_STEPS)
def test_a_refused_call_runs_sglangs_code(name, monkeypatch, lenient):
    def refuse(*_, **__):
        raise rk.NotServedError("refused")

    layer = load(construct(name))
    monkeypatch.setattr(rk.FusedRoPEForward, "execute", refuse)
    for actual, expected in zip(run(name, layer), run(name, construct(name)), strict=True):
        assert_same_bits(actual, expected)
    assert report().calls["prologue"] == (0, 1)


def test_a_multiplier_that_sglang_has_folded_into_a_weight_is_not_applied():
    layers = load(construct("MiMo V2")), construct("MiMo V2")
    for layer in layers:
        layer.v_scale_folded = True
    assert_same_bits(*(run("MiMo V2", layer)[2] for layer in layers))


def test_qwen3_5_keeps_its_table_in_fp32():
    layer = load(construct("Qwen3.5", max_position_embeddings=300))
    run("Qwen3.5", layer)
    assert layer.rotary_emb.cos_sin_cache.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("Qwen3.5", {"attn_output_gate": False}, "its Q has no gate"),
        (
            "Gemma 4",
            {"layer_id": 1, "num_kv_shared_layers": 1, "layer_types": ["sliding_attention"] * 2},
            "it has no K and V of its own",
        ),
    ],
)
def test_a_form_that_is_left_has_its_reason(name, settings, reason):
    load(construct(name, **settings))
    assert report().left["layer"].startswith(reason)
