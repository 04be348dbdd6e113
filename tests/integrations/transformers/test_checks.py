"""Layers that look like Qwen3's and are not. Each must keep what differs, and still give its own results."""

import copy
from unittest import mock

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import rope_kernels as rk
from rope_kernels.integrations.transformers import patch
from tests.integrations.transformers.support import LAYERS, assert_close, decode, kinds, new_cache, our_calls, tiny


class Quirky(modeling_qwen3.Qwen3Attention):
    quirk = None

    def forward(self, hidden_states, position_embeddings, attention_mask, cache=None, **_):
        quirk, (cos, sin) = self.quirk, position_embeddings
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (p(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in projections)
        q, k = self.q_norm(q), self.k_norm(k)
        if quirk == "clamp that no probe reaches":
            q = q.clamp(-1e4, 1e4)
        if quirk == "clamp in place":
            k.clamp_(-1e4, 1e4)
        if quirk == "V made from the normed K":
            v = v + k
        if quirk != "no rotation":
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
        if quirk == "norm used again":
            v = self.k_norm(v)
        if quirk == "two rotations":
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
        if quirk == "cos used again":
            v = v * cos[:, None]
        if quirk == "V made from the rotated Q":
            v = v + q[:, :2]
        if quirk == "K scaled for the cache":
            k = k * 1.0001
        if cache is not None and quirk != "no update":
            k, v = cache.update(k, v, self.layer_idx)
        attended, _ = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None)(self, q, k, v, attention_mask)
        return self.o_proj(attended.flatten(2)), None


def name_the_cache(_layer, args, kwargs):
    """Older releases of transformers have another name for it."""
    return args, {"cache": kwargs.get("past_key_values"), **kwargs}


def quirky(quirk, device):
    model = tiny("qwen3", device)
    for layer in model.model.layers:
        layer.self_attn.__class__, layer.self_attn.quirk = Quirky, quirk
        layer.self_attn.register_forward_pre_hook(name_the_cache, with_kwargs=True)
    return model


def assert_patch_keeps_results(model):
    stock = copy.deepcopy(model)
    report = patch(model)
    with our_calls() as calls:
        assert_close(decode(model, new_cache(model, "static")), decode(stock, new_cache(stock, "static")))
    return report, calls


@pytest.mark.parametrize(
    ("quirk", "swap", "entry"),
    [
        (None, "QK-norm + RoPE + cache write", "fused"),
        ("clamp that no probe reaches", "RoPE + cache write", "fused"),
        ("clamp in place", "RoPE + cache write", "fused"),
        ("V made from the normed K", "RoPE + cache write", "fused"),
        ("norm used again", "RoPE + cache write", "fused"),
        ("V made from the rotated Q", "QK-norm + RoPE", "fused"),
        ("K scaled for the cache", "QK-norm + RoPE", "fused"),
        ("two rotations", "the rotary function alone", "rotation"),
        ("cos used again", "the rotary function alone", "rotation"),
    ],
)
def test_other_data_flow(quirk, swap, entry, device):
    report, calls = assert_patch_keeps_results(quirky(quirk, device))
    assert {text.split(", since ")[0] for text in kinds(report.swapped, "self_attn")} == {swap}
    assert calls[entry] >= 4 * LAYERS
    assert calls["k_cache"] == 3 * LAYERS * ("cache write" in swap)


@pytest.mark.parametrize("quirk", ["no rotation", "two rotations", "K scaled for the cache", "no update"])
def test_a_path_that_appears_after_the_patch_raises(quirk, device):
    model = quirky(None, device)
    patch(model)
    model.model.layers[0].self_attn.quirk = quirk
    with pytest.raises(RuntimeError, match="left the path"):
        decode(model, new_cache(model, "static", length=4), chunks=(4,), padded=False)


class EpsOutsideTheRoot(modeling_qwen3.Qwen3RMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class SquaredWeight(modeling_qwen3.Qwen3RMSNorm):
    def forward(self, x):
        return self.weight * super().forward(x)


@pytest.mark.parametrize(
    "make_norm",
    [EpsOutsideTheRoot, SquaredWeight, lambda size: torch.nn.LayerNorm(size, eps=1e-6, bias=False)],
    ids=["eps outside the root", "squared weight", "layer norm"],
)
def test_other_norm(make_norm, device):
    """The weights are all 1, so on ordinary rows the first two equal an RMSNorm."""
    model = tiny("qwen3", device)
    for layer in model.model.layers:
        layer.self_attn.q_norm, layer.self_attn.k_norm = (make_norm(32).to(device).eval() for _ in range(2))
    report, _ = assert_patch_keeps_results(model)
    assert kinds(report.swapped, "self_attn") == {"RoPE + cache write"}


def test_each_layer_has_its_own_check(device):
    model = tiny("qwen3", device)
    model.model.layers[1].self_attn.k_norm.variance_epsilon = 0.5
    report, _ = assert_patch_keeps_results(model)
    assert report.swapped["model.layers.0.self_attn"] == "QK-norm + RoPE + cache write"
    assert report.swapped["model.layers.1.self_attn"] == "RoPE + cache write"


class UnpairedRotaryEmbedding(modeling_qwen3.Qwen3RotaryEmbedding):
    def forward(self, x, position_ids):
        cos, sin = super().forward(x, position_ids)
        return cos, torch.cat([sin[..., :-1], 2 * sin[..., -1:]], dim=-1)


def test_angles_that_differ_within_a_pair(device):
    model = tiny("qwen3", device)
    model.model.rotary_emb.__class__ = UnpairedRotaryEmbedding
    _, calls = assert_patch_keeps_results(model)
    assert (calls["fused"], calls["rotation"]) == (0, 4 * LAYERS)


def test_other_rotation(device, monkeypatch):
    """Only its last pair is off, which real angles hardly turn."""
    stock_half = modeling_qwen3.rotate_half
    monkeypatch.setattr(
        modeling_qwen3, "rotate_half", lambda x: torch.nn.functional.pad(stock_half(x)[..., :-1], (0, 1))
    )
    report, calls = assert_patch_keeps_results(tiny("qwen3", device))
    assert len(report.left) == LAYERS
    assert calls.keys() == {"gate"}


def test_a_wrong_cache_write_is_caught(device):
    execute = rk.FusedRoPEForward.execute

    def one_row_late(self, *tensors, slots=None, **others):
        execute(self, *tensors, slots=None if slots is None else slots + 1, **others)

    with mock.patch.object(rk.FusedRoPEForward, "execute", one_row_late):
        report = patch(tiny("qwen3", device))
    text = report.swapped["model.layers.0.self_attn"]
    assert text.startswith("the rotary function alone, since the swap's results differ")
