"""SGLang's real layers reach our kernels wherever they would call one of SGLang's."""

import pytest
import torch

from tests.integrations.engines import models
from tests.integrations.engines.sglang.layers import AXES, POSITIONS, SLOTS
from tests.support import oracle
from tests.support.memory import Snapshot, assert_same_bits, assert_within_ulps

# isort: split
from sglang.kernels.ops.attention import rope, vision_rope
from sglang.srt.layers import activation
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding

TOKENS = len(POSITIONS)


def packed(head_dim=64):
    return torch.randn(TOKENS, 8 * head_dim).split([4 * head_dim, 2 * head_dim, 2 * head_dim], dim=1)


def assert_rotates_in_place(layer, positions, q, k, *also_written, **arguments):
    """As the layer's own PyTorch code does in float64."""
    snapshot = Snapshot(q, k, *also_written)
    results = layer(positions, q, k, **arguments)
    expected = layer.forward_native(positions, snapshot.before(q).double(), snapshot.before(k).double())
    for result, source, exact in zip(results, (q, k), expected, strict=True):
        assert result is source
        assert_within_ulps(result, exact, floor=1e-6)
    snapshot.assert_unchanged(but=[q, k, *also_written])


@pytest.mark.parametrize(
    ("kind", "arguments", "name", "parameters"),
    [
        ("SiluAndMul", (), "silu_and_mul", {}),
        ("GeluAndMul", ("none",), "gelu_and_mul", {}),
        ("GeluAndMul", ("tanh",), "gelu_tanh_and_mul", {}),
        ("SituAndMul", (), "situ_and_mul", {}),
        ("SituAndMul", (4.0, 2.0), "situ_and_mul", {"beta": 4.0, "linear_beta": 2.0}),
        ("ReLU2", (), "relu_squared", {}),
    ],
)
def test_activation(kind, arguments, name, parameters, ours, theirs):
    layer, x = getattr(activation, kind)(*arguments), 4 * torch.randn(TOKENS, 96)
    out = layer(x)
    assert (ours, theirs) == ({"activation": 1}, {})
    assert_within_ulps(out, oracle.activate(name, x, **parameters), floor=1e-6)
    models.assert_close(out, layer.forward_native(x.float()))


def test_a_refused_activation_reaches_sglangs_kernel(ours, theirs):
    x = torch.randn(TOKENS, 96, dtype=torch.float64)
    assert_same_bits(activation.SiluAndMul()(x), oracle.activate("silu_and_mul", x))
    assert (ours, theirs) == ({}, {"silu_and_mul": 1})


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(64, 64), (128, 32), (96, 96)])
def test_rope(head_dim, rotary_dim, is_neox, ours, theirs):
    layer = RotaryEmbedding(head_dim, rotary_dim, 256, 1e3, is_neox, torch.bfloat16)
    assert_rotates_in_place(layer, POSITIONS, *packed(head_dim)[:2])
    assert (ours, theirs) == ({"rope": 1}, {})
    assert layer.cos_sin_cache.dtype == (torch.bfloat16 if head_dim == 96 else torch.float32)


def test_rope_with_the_kv_write(ours, theirs):
    layer, (q, k, v) = RotaryEmbedding(64, 64, 256, 1e3, True, torch.bfloat16), packed()
    buffers = torch.zeros(2, 65, 128)
    write = rope.FusedSetKVBufferArg(v, *buffers, SLOTS)
    assert_rotates_in_place(layer, POSITIONS, q, k, buffers, fused_set_kv_buffer_arg=write)
    assert (ours, theirs) == ({"fused": 1}, {})
    expected = torch.zeros_like(buffers)
    expected[:, SLOTS[:5]] = torch.stack([k, v])[:, :5]
    assert_same_bits(buffers[:, 1:], expected[:, 1:])


def test_offsets_are_left_to_sglang(ours, theirs):
    RotaryEmbedding(64, 64, 256, 1e3, True, torch.bfloat16)(POSITIONS, *packed()[:2], offsets=POSITIONS)
    assert (ours, theirs) == ({}, {"apply_rope_inplace": 1})


def test_mla(ours):
    layer = DeepseekScalingRotaryEmbedding(64, 64, 64, 1e3, False, 4.0, torch.bfloat16, device="cpu")
    q, k = torch.randn(TOKENS, 4, 192)[..., 128:], torch.randn(TOKENS, 576)[:, None, 512:]
    assert_rotates_in_place(layer, POSITIONS, q, k)
    assert ours == {"rope": 1}


@pytest.mark.parametrize("alternating", [False, True])
@pytest.mark.parametrize("is_neox", [True, False])
def test_mrope(alternating, is_neox, ours, theirs):
    layer = MRotaryEmbedding(64, 32, 256, 1e3, is_neox, torch.bfloat16, [6, 5, 5], alternating)
    assert_rotates_in_place(layer, AXES, *packed()[:2])
    assert (ours, theirs) == ({"rope": 1}, {})


def test_glms_axes_are_left_to_sglang(ours, theirs):
    MRotaryEmbedding(64, 64, 256, 1e3, True, torch.bfloat16, [8, 12, 12], True, True)(AXES, *packed()[:2])
    assert (ours, theirs) == ({}, {"triton_mrope_fused": 1})


@pytest.mark.parametrize("in_place", [False, True])
def test_kimis_vision_towers(in_place, ours):
    qkv, freqs_cis = torch.randn(TOKENS, 3, 2, 72), torch.randn(TOKENS, 36, dtype=torch.complex64)
    expected = torch.view_as_complex(qkv[:, :2].double().unflatten(-1, (36, 2))) * freqs_cis[:, None, None]
    (q, k, _), snapshot = qkv.unbind(1), Snapshot(qkv)
    if in_place:
        prepared = vision_rope.prepare_fused_qk_complex_rope_inplace(freqs_cis)
        results = vision_rope.apply_fused_qk_complex_rope_inplace(q, k, prepared)
    else:
        results = vision_rope.apply_fused_qk_complex_rope(q, k, freqs_cis)
    assert ours == {"rope" if in_place else "vision": 1}
    assert_within_ulps(torch.stack(results, dim=1), torch.view_as_real(expected).flatten(-2), floor=1e-6)
    snapshot.assert_unchanged(but=[q, k] if in_place else [])
