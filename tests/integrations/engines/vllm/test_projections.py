"""Projections in vLLM's real layers: by themselves, and with the prologue or the gate as their epilogue."""

import pytest
import torch

from rope_kernels.integrations.engines import proxy, token_limits
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.vllm import plugin, report
from tests.integrations.engines import models
from tests.integrations.engines.models import HIDDEN
from tests.integrations.engines.vllm import engine
from tests.integrations.engines.vllm.layers import SLOTS, assert_as_vllm, build, hidden_states, run
from tests.integrations.engines.vllm.test_prologue import (
    NORMED,
    UNNORMED,
    assert_exact,
    exact_heads,
    record_attention,
    with_fp8_scales,
)
from tests.support.memory import assert_same_bits

# isort: split
from vllm.config import LoRAConfig
from vllm.model_executor.layers.activation import MulAndSilu
from vllm.model_executor.layers.linear import ReplicatedLinear, RowParallelLinear
from vllm.model_executor.models.qwen3 import Qwen3MLP

pytestmark = pytest.mark.usefixtures("projections")

MLP = {"intermediate_size": 96, "hidden_act": "silu"}
MLPS = [
    ("qwen3.Qwen3MLP", MLP),
    ("llama.LlamaMLP", {**MLP, "bias": True}),
    ("qwen3_moe.Qwen3MoeMLP", MLP),
    ("gemma4.Gemma4MLP", {**MLP, "hidden_activation": "gelu_pytorch_tanh"}),
]


def assert_mlp_as_vllm(layer, x):
    models.assert_close(layer(x).flatten(0, -2), type(layer).forward(layer, x).flatten(0, -2))


@pytest.mark.parametrize(("kind", "settings"), NORMED + UNNORMED, ids=lambda x: x if isinstance(x, str) else "")
def test_qkv_and_the_prologue_are_one_launch(kind, settings, configure, ours, theirs):
    config = configure()
    layer = build(config, kind, **settings)
    assert report().fused["layer"].endswith("with the QKV projection up to 16 tokens")
    run(config, layer)
    assert (set(ours), theirs, report().calls["qkv"]) == ({"projection"}, {}, (1, 0))
    assert_as_vllm(config, layer)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("slots", [SLOTS, SLOTS[:5]], ids=["padded", "short"])
def test_the_result_is_exact_and_padding_is_not_cached(dtype, slots, configure):
    config = configure(dtype=dtype)
    layer = build(config, qkv_bias=True)
    seen = record_attention(layer)
    _, cache = run(config, layer, slots=slots)
    assert report().calls["qkv"] == (1, 0)
    assert_exact(seen[0], cache, exact_heads(layer))


def test_an_fp8_cache_and_q(configure):
    config = configure(kv_cache_dtype="fp8")
    layer = with_fp8_scales(build(config), 2)
    actual, expected = (run(config, layer, swapped) for swapped in (True, False))
    assert report().calls["qkv"] == (1, 0)
    models.assert_close(actual[0], expected[0], within=2**-4)
    models.assert_close(*(cache.view(torch.float8_e4m3fn) for _, cache in (actual, expected)), within=2**-4)


def test_past_the_limit_vllms_gemm_runs(configure, ours):
    config = configure()
    layer, tokens = build(config), torch.arange(17)
    engine.bind_caches(config)
    with engine.step(config, None, tokens):
        layer(tokens, torch.randn(17, HIDDEN))
    assert ours == {"fused": 1}
    assert report().calls == {"linear": (0, 1), "prologue": (1, 0), "qkv": (0, 1)}


@pytest.mark.parametrize(
    ("tokens", "in_graph", "launches"),
    [(16, False, {"projection": 2}), (17, False, {}), (17, True, {"fused": 1}), (20, False, {"fused": 1})],
)
def test_a_layer_that_the_host_would_hold_up_runs_vllms_code(tokens, in_graph, launches, configure, monkeypatch, ours):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: not in_graph)
    qkv_weights = HIDDEN * (models.HEADS + 2 * models.KV_HEADS) * models.HEAD_DIM
    monkeypatch.setattr(token_limits, "GPU_BOUND_PRODUCTS", 20 * qkv_weights)
    config = configure(in_graph=in_graph, enforce_eager=True)
    layer, positions = build(config), torch.arange(tokens)
    engine.bind_caches(config)
    with engine.step(config, None, positions):
        layer(positions=positions, hidden_states=torch.randn(tokens, HIDDEN))
    assert ours == launches
    assert layer.attn.kv_cache.any(-1).all(1).sum() == tokens


def test_and_so_does_an_mlp(configure, monkeypatch, ours, theirs):
    monkeypatch.setattr(proxy, "is_launched_by_the_host", lambda x: True)
    build(configure(in_graph=False, enforce_eager=True), "qwen3.Qwen3MLP", **MLP)(torch.randn(17, HIDDEN))
    assert (ours, theirs, report().calls["eager"]) == ({}, {"silu_and_mul": 1}, (0, 1))


def test_a_pass_with_no_slots_writes_nothing(configure):
    config = configure()
    assert not run(config, build(config), slots=None)[1].any()
    assert report().calls["qkv"] == (0, 1)


@pytest.mark.parametrize("shape", [(7,), (17,), (1, 7)], ids=str)
@pytest.mark.parametrize(("kind", "settings"), MLPS, ids=lambda x: x if isinstance(x, str) else "")
def test_gate_up_and_the_activation_are_one_launch(kind, settings, shape, configure, ours):
    layer, x = build(configure(), kind, **settings), torch.randn(*shape, HIDDEN)
    assert layer(x).shape == x.shape
    assert ours == ({"projection": 2} if shape[-1] == 7 else {"activation": 1})
    assert_mlp_as_vllm(layer, x)


class Residual(Qwen3MLP):
    def forward(self, x):
        gate_up, _ = self.gate_up_proj(x)
        return self.down_proj(self.act_fn(gate_up) + gate_up[..., :96])[0]


class HalfGated(Qwen3MLP):
    def forward(self, x):
        return self.act_fn(self.gate_up_proj(x)[0][..., :96])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kind": Residual}, "its forward does more"),
        ({"kind": HalfGated}, "its activation does not get the whole result"),
        (
            {"kind": Qwen3MLP, "alter": lambda layer: setattr(layer, "act_fn", MulAndSilu())},
            "its activation is neither",
        ),
    ],
)
def test_other_mlps_get_plain_projections(settings, reason, configure):
    layer = build(configure(), **MLP, **settings)
    assert report().left["layer"].startswith(reason)
    assert report().fused["layer.gate_up_proj"] == "a projection up to 16 tokens"
    assert_same_bits(layer(hidden_states()), type(layer).forward(layer, hidden_states()))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_adds_its_bias_on_one_rank_and_is_reduced(rank, configure, monkeypatch, ours):
    from vllm.model_executor.layers import linear

    layer = build(configure(), RowParallelLinear, input_size=HIDDEN, output_size=24)
    layer.tp_size, layer.tp_rank, x = 2, rank, hidden_states()
    monkeypatch.setattr(linear, "tensor_model_parallel_all_reduce", lambda part: 2 * part)
    models.assert_close(layer(x)[0], 2 * (x.double() @ layer.weight.double().T + (rank == 0) * layer.bias))
    assert ours == {"projection": 1}


def test_weights_are_read_where_they_lie_now(configure):
    """A reload writes them in place or replaces them, and waking from sleep does the first."""
    config = configure()
    attention, mlp = build(config), build(config, "qwen3.Qwen3MLP", **MLP)
    for layer in (attention.qkv_proj, mlp.gate_up_proj):
        layer.weight.data.neg_()
    assert_as_vllm(config, attention)
    assert_mlp_as_vllm(mlp, hidden_states())
    for layer in (attention.qkv_proj, mlp.gate_up_proj, mlp.down_proj):
        layer.weight = torch.nn.Parameter(layer.weight.flip(0))
    assert_as_vllm(config, attention)
    x = hidden_states().double()
    gate, up = (x @ mlp.gate_up_proj.weight.double().T).chunk(2, 1)
    models.assert_close(mlp(hidden_states()), (gate * gate.sigmoid() * up) @ mlp.down_proj.weight.double().T)


def with_lora(config, layer):
    """vLLM's own wrapper, with an adapter that adds one to every result in the place of its kernels."""
    from vllm.lora.utils import from_layer

    names = {"qkv_proj": ["q", "k", "v"], "gate_up_proj": ["gate", "up"], "o_proj": [], "down_proj": []}
    for name in names.keys() & dict(layer.named_children()):
        wrapper = from_layer(getattr(layer, name), 1, LoRAConfig(lora_dtype=torch.bfloat16), names[name])
        wrapper._apply_lora_to_output = lambda x, output, *_: output + 1
        setattr(layer, name, wrapper)
    return layer


@pytest.mark.parametrize("configured", [False, True])
def test_lora_adds_to_a_plain_projection(configured, configure, ours):
    config = configure(enable_lora=configured)
    attention, mlp = build(config), build(config, "qwen3.Qwen3MLP", **MLP)
    before = run(config, attention)[0]
    attention, mlp = with_lora(config, attention), with_lora(config, mlp)
    ours.clear()
    assert not torch.allclose(run(config, attention)[0], before, atol=0.5)
    assert ours == {"projection": 2, "fused": 1}
    assert "with the QKV" not in report().fused["layer"]
    assert_as_vllm(config, attention)
    assert_same_bits(mlp(hidden_states()), type(mlp).forward(mlp, hidden_states()))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"params_dtype": torch.float32}, "its weight is torch.float32"),
        ({"input_size": 20}, "its weight has shape [24, 20]"),
        ({"prefix": "visual.blocks.0.attn.proj"}, "an encoder has too many tokens"),
        ({"alter": lambda layer: setattr(layer, "use_skinny_gemm", True)}, "vLLM has a GEMM of its own"),
        ({"alter": lambda layer: layer.to("meta")}, "its weight is not in the GPU's memory"),
    ],
)
def test_other_linears_keep_vllms_gemm(settings, reason, configure):
    layer = build(configure(), ReplicatedLinear, **{"input_size": HIDDEN, "output_size": 24, **settings})
    assert report().left["layer"].startswith(reason)
    assert "apply" not in vars(layer.quant_method)


def test_on_a_gpu_that_we_have_not_timed_they_are_off_unless_asked_for(configure, monkeypatch):
    monkeypatch.delenv("ROPE_KERNELS_ENABLE")
    layer = build(configure())
    assert "ROPE_KERNELS_ENABLE=projections" in report().left["layer.o_proj"]
    assert "ROPE_KERNELS_ENABLE=projections" in report().fused["layer"]
    assert not hasattr(layer.o_proj, FUSION)


@pytest.mark.parametrize(("part", "launches"), [("projections", {"fused": 1}), ("prologue", {"projection": 2})])
def test_each_part_works_without_the_other(part, launches, configure, monkeypatch, ours):
    config = configure()
    monkeypatch.setattr(plugin, "installed", [name for name in plugin.installed if name != part])
    run(config, build(config))
    assert ours == launches
