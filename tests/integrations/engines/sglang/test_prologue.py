"""Norm + RoPE + KV write in SGLang's real attention layers, over its real pool."""

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.engines.releases import syntax_tree
from rope_kernels.integrations.sglang import report
from rope_kernels.integrations.sglang.releases import MODELS, RELEASES
from tests.integrations.engines import formulas, models
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.models import HEAD_DIM, HEADS, KV_HEADS
from tests.integrations.engines.sglang import engine, gqa_layers
from tests.integrations.engines.sglang.layers import (
    AXES,
    POSITIONS,
    SLOTS,
    assert_same_result,
    construct,
    hidden_states,
    load,
    run,
)
from tests.support import oracle
from tests.support.memory import assert_same_bits, assert_within_ulps

# isort: split
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.models.qwen3 import Qwen3Attention

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MROPE = {"rope_type": "default", "mrope_section": [12, 10, 10]}
BAILING = {"use_bias": False, "use_qkv_bias": False, "partial_rotary_factor": 0.5}
LOCAL = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 32}
GLOBAL = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 32, "sliding_window_pattern": 4}
LAGUNA = {"partial_rotary_factor": 0.5, "sliding_window_size": -1, "layer_type": "full_attention"}
LAYERS = [
    ("qwen3.Qwen3Attention", {}),
    ("qwen3.Qwen3Attention", {"rope_scaling": YARN}),
    ("qwen3.Qwen3Attention", {"head_dim": 96}),
    ("qwen3_moe.Qwen3MoeAttention", {}),
    ("afmoe.AfmoeAttention", LOCAL),
    ("afmoe.AfmoeAttention", GLOBAL),  # no RoPE
    ("bailing_moe.BailingMoEAttention", BAILING),
    ("bailing_moe_linear.BailingMoEAttention", BAILING),
    ("bailing_moe_v3.BailingMoEAttention", BAILING),
    ("exaone4.Exaone4Attention", {}),
    ("exaone_moe.ExaoneMoEAttention", LOCAL),
    ("exaone_moe.ExaoneMoEAttention", GLOBAL),  # no RoPE
    ("glm4_moe.Glm4MoeAttention", {}),
    ("hunyuan_v3.HYV3Attention", {}),
    ("laguna.LagunaAttention", LAGUNA),
    ("llada2.LLaDA2MoeAttention", BAILING),
    ("mellum.MellumAttention", {"rope_params": {"rope_type": "default", "rope_theta": 1000.0}}),
    ("sdar.SDARAttention", {}),
]
UNNORMED = [
    ("llama.LlamaAttention", {}),
    ("llama.LlamaAttention", {"bias": True, "rope_is_neox_style": False}),
    ("glm4_moe.Glm4MoeAttention", {"use_qk_norm": False}),
    ("mixtral.MixtralAttention", {}),
    ("qwen2.Qwen2Attention", {}),
    ("qwen2_moe.Qwen2MoeAttention", {}),
]


def test_every_served_layer_is_tested():
    names = [name.removeprefix(f"{MODELS}.") for name in RELEASES.fingerprints if name.startswith(MODELS)]
    served = {name for name in names if name.rpartition(".")[2][0].isupper()}  # the others are methods of MLA layers
    assert {kind for kind, _ in LAYERS + UNNORMED} | {model.kind for model in gqa_layers.MODELS.values()} == served


@pytest.mark.parametrize("mode", [engine.ForwardMode.EXTEND, engine.ForwardMode.DECODE], ids=lambda mode: mode.name)
@pytest.mark.parametrize(("kind", "settings"), LAYERS + UNNORMED, ids=lambda x: x if isinstance(x, str) else "")
def test_a_layer_is_one_launch_with_sglangs_result(kind, settings, mode, ours, theirs):
    actual = run(load(construct(kind, **settings)), mode=mode)
    assert "KV write in one launch" in report().fused["layer"]
    assert (ours, theirs) == ({"fused": 1}, {})
    assert_same_result(actual, run(construct(kind, **settings), mode=mode))
    assert theirs["fused_inplace_qknorm"] == ((kind, settings) in LAYERS)


@pytest.mark.parametrize(
    ("positions", "rope_scaling"),
    [(POSITIONS, None), (AXES, MROPE), (POSITIONS, MROPE), (AXES, {**MROPE, "mrope_interleaved": True})],
)
def test_the_pool_is_exact_and_its_padding_slot_stays_clean(positions, rope_scaling, ours):
    layer = load(construct(rope_scaling=rope_scaling))
    actual = _, keys, values = run(layer, positions)
    assert ours == {"fused": 1}
    _, k, v = layer.qkv_proj(hidden_states())[0].unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    mrope = [rope_scaling["mrope_section"], "mrope_interleaved" in rope_scaling] if rope_scaling else []
    k = oracle.rms_norm(k, 1e-3, layer.k_norm.weight)
    k = formulas.rope(k, positions, layer.rotary_emb.cos_sin_cache, HEAD_DIM, True, *mrope)
    assert_within_ulps(keys[SLOTS[:5]], k[:5], floor=1e-5)
    assert_same_bits(values[SLOTS[:5]], v[:5])
    for cache in (keys, values):
        assert cache.flatten(1).any(dim=1).nonzero().flatten().tolist() == sorted(SLOTS[:5].tolist())
    assert_same_result(actual, run(construct(rope_scaling=rope_scaling), positions))


def test_each_pass_reads_the_slots_again():
    """A graph runner keeps one batch, and writes each step's slots into its buffer."""
    layers, slots = [load(construct(layer_id=index)) for index in range(2)], SLOTS.clone()
    pool = engine.make_pool(KV_HEADS, HEAD_DIM, layers=2)
    with engine.step(pool, Sequence(slots[:5], 5), slots) as batch:
        for chosen in (range(1, 6), range(11, 16)):
            slots[:5] = torch.tensor(chosen)
            for layer in layers:
                layer(POSITIONS, hidden_states(), batch)
    for index in range(2):
        assert pool.get_key_buffer(index).flatten(1).any(dim=1).nonzero().flatten().tolist() == [
            *range(1, 6),
            *range(11, 16),
        ]


def test_two_batches_that_overlap_keep_their_own_values():
    """As with two-batch overlap, which runs both projections before either attention."""
    layer, pool = load(construct("qwen3_moe.Qwen3MoeAttention")), engine.make_pool(KV_HEADS, HEAD_DIM)
    with engine.step(pool, Sequence(SLOTS[:5], 5), SLOTS) as batch:
        first = layer.forward_prepare(POSITIONS, hidden_states(), batch)
        layer.forward_prepare(POSITIONS // 2, -hidden_states(), batch)
        assert_same_bits(layer.forward_core(first), run(construct("qwen3_moe.Qwen3MoeAttention"))[0])


def test_replaced_weights_and_tables_are_used():
    def replace(layer):
        layer.k_norm.weight = torch.nn.Parameter(torch.linspace(0.1, 2, HEAD_DIM))
        layer.rotary_emb._ensure_cos_sin_cache_length(1000)
        return layer

    layer = load(construct(rope_theta=77.0))
    run(layer)
    actual = run(replace(layer), POSITIONS + 600)
    assert_same_result(actual, run(replace(construct(rope_theta=77.0)), POSITIONS + 600))


@pytest.mark.parametrize("kind", ["qwen3.Qwen3Attention", "qwen3_moe.Qwen3MoeAttention"])
def test_a_refused_call_runs_sglangs_layers(kind, monkeypatch, theirs, lenient):
    def refuse(*_, **__):
        raise rk.NotServedError("refused")

    layer = load(construct(kind))
    monkeypatch.setattr(rk.FusedRoPEForward, "execute", refuse)
    actual = run(layer)
    assert theirs == {"fused_inplace_qknorm": 1, "apply_rope_inplace": 1, "store_cache": 1}
    assert_same_result(actual, run(construct(kind)))


def test_under_torch_compile_nothing_is_deferred(ours):
    layer = load(construct())
    layer.forward = torch.compile(layer.forward, backend="eager")
    actual = run(layer)
    assert not ours["fused"]
    assert_same_result(actual, run(construct()))


class Doubled(RMSNorm):
    def forward_cuda(self, x):
        return 2 * super().forward_cuda(x)


class Backwards(RotaryEmbedding):
    def forward_cuda(self, positions, query, key):
        return super().forward_cuda(255 - positions, query, key)


class Sharpened(Qwen3Attention):
    def forward_prepare_native(self, *args, **kwargs):
        q, k, v = super().forward_prepare_native(*args, **kwargs)
        return 2 * q, k, v


def replacing(name, make):
    return {"alter": lambda layer: setattr(layer, name, make())}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kind": Sharpened}, "is not among the served layers"),
        (replacing("k_norm", lambda: Doubled(HEAD_DIM, 1e-3)), "it has no plain QK-norm"),
        (replacing("k_norm", lambda: GemmaRMSNorm(HEAD_DIM, 1e-3)), "it has no plain QK-norm"),
        (replacing("k_norm", lambda: RMSNorm(HEAD_DIM, 0.5)), "it has no plain QK-norm"),
        (replacing("k_norm", lambda: RMSNorm(HEAD_DIM, 1e-3, cast_x_before_out_mul=True)), "it has no plain QK-norm"),
        (replacing("k_norm", lambda: RMSNorm(HEAD_DIM, 1e-3, force_native=True)), "it has no plain QK-norm"),
        (replacing("rotary_emb", lambda: Backwards(64, 64, 256, 1e3, True, torch.bfloat16)), "Backwards rotates"),
        (
            {"rope_scaling": {**MROPE, "mrope_interleaved": True, "mrope_interleaved_glm": True}},
            "MRotaryEmbedding rotates",
        ),
    ],
)
def test_look_alikes_are_left_alone(settings, reason, ours):
    actual = run(load(construct(**settings)))
    assert reason in report().left["layer"]
    assert not ours["fused"]
    for result, expected in zip(actual, run(construct(**settings)), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    "change",
    [
        replacing("k_norm", lambda: RMSNorm(HEAD_DIM, 0.5)),
        replacing("rotary_emb", lambda: Backwards(64, 64, 256, 1e3, True, torch.bfloat16)),
    ],
)
def test_a_part_that_is_replaced_later_is_used(change, ours):
    layers = load(construct()), construct()
    for layer in layers:
        change["alter"](layer)
    assert_same_bits(*(run(layer)[0] for layer in layers))
    assert not ours["fused"]


def test_a_layer_whose_code_has_changed_is_left_alone(monkeypatch, request, ours, log, lenient):
    monkeypatch.setattr(Qwen3Attention, "forward_prepare_npu", Sharpened.forward_prepare_native)
    syntax_tree.cache_clear()
    request.addfinalizer(syntax_tree.cache_clear)
    actual = run(load(construct()))
    assert "qwen3.Qwen3Attention has changed" in log.text
    assert not ours["fused"]
    assert actual[0].any()


def test_a_whole_qwen3_is_fused_when_it_has_loaded(tmp_path, log, projections):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader

    models.save_tiny(tmp_path)
    load(models.randomize(loader._initialize_model(ModelConfig(str(tmp_path)), LoadConfig())))
    (line,) = [record.getMessage() for record in log.records if record.name == "rope_kernels"]
    assert "self_attn (3): norm + RoPE + KV write in one launch, with the QKV projection up to 16 tokens" in line
    assert "mlp (3): gate, up and silu_and_mul in one launch up to 16 tokens" in line
    assert "down_proj (3): a projection up to 16 tokens" in line
    assert line.endswith("Left to the engine: nothing.")
