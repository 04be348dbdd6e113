"""SGLang's real layers reach our kernels wherever they would call one of SGLang's."""

import pytest
import torch

from tests.integrations.engines.sglang.layers import AXES, POSITIONS
from tests.support.memory import Snapshot, assert_within_ulps

# isort: split
from sglang.kernels.ops.attention import vision_rope
from sglang.srt.layers import activation
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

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


def test_kernels_that_are_as_fast_as_ours_stay(ours, theirs, capturing):
    activation.SiluAndMul()(torch.randn(TOKENS, 96))
    RotaryEmbedding(64, 64, 256, 1e3, True, torch.bfloat16)(POSITIONS, *packed()[:2])
    assert (ours, theirs) == ({}, {"silu_and_mul": 1, "apply_rope_inplace": 1})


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
