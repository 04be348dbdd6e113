"""Layers that look like Qwen3's and compute something else keep vLLM's code, or the part of it that differs."""

import pytest
import torch

from rope_kernels.integrations.vllm import report
from tests.integrations.engines.models import HEAD_DIM
from tests.integrations.engines.vllm.layers import AXES, assert_as_vllm, build, run
from tests.support.memory import assert_same_bits

# isort: split
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.ernie45_vl_rope import Ernie4_5_VLRotaryEmbedding
from vllm.model_executor.models.qwen3 import Qwen3Attention

SCALED = {"llama_4_scaling": {"original_max_position_embeddings": 16, "beta": 0.5}}


def assert_left_alone(config, layer, ours, reason, **arguments):
    assert report().left["layer"].startswith(reason)
    for actual, expected in zip(*(run(config, layer, swapped, **arguments) for swapped in (True, False)), strict=True):
        assert expected.any()
        assert_same_bits(actual, expected)
    assert not ours


def qwen3_but(steps):
    """A Qwen3 layer with these statements between its projections. They leave attention's result in `out`."""
    scope = {"torch": torch, "in_warm_up": lambda: False}
    exec(
        "def forward(self, positions, hidden_states):\n"
        "    q, k, v = self.qkv_proj(hidden_states)[0].view(-1, 8, 64).split([4, 2, 2], dim=1)\n"
        f"    {steps}\n"
        "    return self.o_proj(out)[0]",
        scope,
    )
    return type("LookAlike", (Qwen3Attention,), {"forward": scope["forward"], "double": lambda self, x: 2 * x})


NORM, ROPE, ATTEND = (
    "q, k = self.q_norm(q), self.k_norm(k)",
    "q, k = self.rotary_emb(positions, q, k)",
    "out = self.attn(q, k, v)",
)


@pytest.mark.parametrize(
    "steps",
    [
        f"{ROPE}; {NORM}; {ATTEND}",
        f"{NORM}; q = 2 * q; {ROPE}; {ATTEND}",
        f"{NORM}; {ROPE}; k = torch.tanh(k); {ATTEND}",
        f"{NORM}; {ROPE}; q = q.flip(1); {ATTEND}",
        f"{NORM}; {ROPE}; {ROPE}; {ATTEND}",
        f"{NORM}; {ROPE}; {ATTEND}; out = out * q.flatten(1)",
        f"{NORM}; {ROPE}; out = self.attn(q, k, k)",
        f"{NORM}; self.rotary_emb(positions, q.clone(), k.clone()); {ATTEND}",
        f"q = self.q_norm(q); {ROPE}; {ATTEND}",
        f"q, k = self.k_norm(q), self.q_norm(k); {ROPE}; {ATTEND}",
        f"{NORM}; q = self.rotary_emb(positions, q, k)[0]; {ATTEND}",
        f"{NORM}; q, k = self.rotary_emb(positions, q, k)[0], self.rotary_emb(positions // 2, q, k)[1]; {ATTEND}",
        f"{NORM}; q, k = self.rotary_emb.forward_native(positions, q, k); {ATTEND}",
        f"{NORM}; {ROPE}; q = 2 * q if positions.shape[0] > 4 else q; {ATTEND}",
        f"{NORM}; {ROPE}; q = q if not in_warm_up() else 2 * q; {ATTEND}",
        f"{NORM}; {ROPE}; q = self.double(q); {ATTEND}",
        f"{NORM}; {ROPE}; self.last_positions = positions; {ATTEND}",
        f"{NORM}; {ROPE}; q = q.view(torch.int16).view(torch.bfloat16); {ATTEND}",
        f"{NORM}; {ROPE}; {ATTEND}; out = out + self.attn(q, k, v)",
        f"kept = k; {NORM}; kept.mul_(-1); {ROPE}; {ATTEND}",
        f"kept = k; {NORM}; kept *= -1; {ROPE}; {ATTEND}",
        f"kept = k; {NORM}; kept[:, 0] = 0; {ROPE}; {ATTEND}",
        f"kept = k; {NORM}; torch.neg(kept, out=kept); {ROPE}; {ATTEND}",
    ],
)
def test_other_steps(steps, configure, ours):
    config = configure()
    assert_left_alone(config, build(config, qwen3_but(steps)), ours, "")


@pytest.mark.parametrize(
    "steps",
    [
        f"{NORM}; {ROPE}; {ATTEND}",
        f"q = torch.tanh(q); {NORM}; {ROPE}; v = 2 * v; {ATTEND}; out = out * hidden_states",
        f"{NORM}; {ROPE}; out = self.attn(q, k, v, output_dtype=torch.bfloat16)",
        f"raw = q; {NORM}; {ROPE}; {ATTEND}; out = out * raw.flatten(1)",
    ],
)
def test_steps_before_and_after_are_kept(steps, configure, ours):
    config = configure()
    assert_as_vllm(config, build(config, qwen3_but(steps)))
    assert ours == {"fused": 1}


@pytest.mark.parametrize(
    ("kind", "settings"), [("mistral.MistralAttention", SCALED), ("domyn_edge.DomynEdgeAttention", {})]
)
def test_real_models_with_other_steps(kind, settings, configure, ours):
    config = configure()
    assert_left_alone(config, build(config, kind, **settings), ours, "its forward does more")


class Backwards(RotaryEmbedding):
    def forward_native(self, positions, query, key):
        return super().forward_native(255 - positions, query, key)


class Doubled(RMSNorm):
    def forward_native(self, x):
        return 2 * super().forward_native(x)


class Halved(Attention):
    def forward(self, query, key, value):
        return super().forward(query, key / 2, value)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: Backwards(HEAD_DIM, HEAD_DIM, 256, 1e3, True, torch.bfloat16), {}),
        (lambda: RotaryEmbedding(HEAD_DIM // 2, HEAD_DIM // 2, 256, 1e3, True, torch.bfloat16), {}),
        (
            lambda: Ernie4_5_VLRotaryEmbedding(HEAD_DIM, HEAD_DIM, 256, 1e3, False, torch.bfloat16, [11, 11, 10]),
            {"positions": AXES},
        ),
    ],
)
def test_other_rotations(make, arguments, configure, ours):
    config = configure()
    layer = build(config, alter=lambda layer: setattr(layer, "rotary_emb", make()))
    assert_left_alone(config, layer, ours, f"{type(layer.rotary_emb).__name__} rotates", **arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubled(HEAD_DIM, 1e-3),
        lambda: GemmaRMSNorm(HEAD_DIM, 1e-3),
        lambda: RMSNorm(HEAD_DIM, 0.5),
        lambda: RMSNorm(HEAD_DIM, 1e-3, var_hidden_size=8),
        lambda: RMSNorm(HEAD_DIM, 1e-3, has_weight=False),
        lambda: torch.nn.LayerNorm(HEAD_DIM),
    ],
)
def test_other_norms_run_before_the_launch(make, configure, ours):
    config = configure()
    assert_as_vllm(config, build(config, alter=lambda layer: setattr(layer, "k_norm", make())))
    assert ours == {"fused": 1}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("k_norm", lambda: Doubled(HEAD_DIM, 1e-3)),
        ("rotary_emb", lambda: Backwards(HEAD_DIM, HEAD_DIM, 256, 1e3, True, torch.bfloat16)),
    ],
)
def test_a_part_that_is_replaced_later_is_used(name, make, configure, ours):
    config = configure()
    layer = build(config)
    setattr(layer, name, make())
    assert_same_bits(run(config, layer)[0], run(config, layer, swapped=False)[0])
    assert not ours


def test_other_attention(configure, ours):
    config = configure()
    layer = build(config, alter=lambda layer: setattr(layer.attn, "__class__", Halved))
    assert_left_alone(config, layer, ours, "it has no plain decoder attention")


def test_a_backend_with_another_write(configure, ours):
    def alter(layer):
        class Swapped(type(layer.attn.impl)):
            def do_kv_cache_update(self, attn, key, value, *rest):
                super().do_kv_cache_update(attn, value, key, *rest)

        layer.attn.impl.__class__ = Swapped

    config = configure()
    assert_left_alone(config, build(config, alter=alter), ours, "Swapped writes its cache")


@pytest.mark.parametrize(
    ("arguments", "settings", "reason"),
    [
        ({}, {"attn_type": "encoder_only"}, "it has no plain decoder attention"),
        ({"kv_cache_dtype": "fp8_per_token_head", "attention_backend": "TRITON_ATTN"}, {}, "its cache is fp8_per"),
    ],
)
def test_other_caches(arguments, settings, reason, configure):
    layer = build(configure(**arguments), **settings)
    assert report().left["layer"].startswith(reason)
    assert layer.forward.__func__ is Qwen3Attention.forward
