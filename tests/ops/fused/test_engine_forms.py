"""The fused op on tensors as engines hold them."""

import re

import pytest
import torch

from tests.support import oracle
from tests.support.calls import IN_PLACE, OWN_TABLE, Layout
from tests.support.geometries import ENGINE_FORMS, fused
from tests.support.memory import assert_same_bits
from tests.support.parameters import over

BF16, FP8, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


@over("geometry", ENGINE_FORMS)
def test_forms(geometry, device):
    for tokens in (0, 1, 33, 700, 9001) if device == "cuda" else (0, 1, 33):
        for layout in (IN_PLACE, Layout(gap=16, offset=16, index_dtype=torch.int32, flat=True)):
            geometry.call(tokens, device, layout).check()


@pytest.mark.parametrize("cache_dtype", [FP8, E5M2])
def test_a_uint8_cache_as_vllm_lays_it_out(cache_dtype, device):
    call = fused(4, 2, 64, cache_dtype=cache_dtype).call(9, device)
    call.outputs[2:] = torch.zeros(3, 2, 5, 128, dtype=torch.uint8, device=device).transpose(1, 2).split(64, -1)
    call.arguments["k_cache"], call.arguments["v_cache"] = call.outputs[2:]
    call.check()
    assert call.arguments["v_cache"].any()


@pytest.mark.parametrize("count", [1, 2, 8])
def test_an_fp8_q_is_the_plain_q_quantized(count, device):
    plain = fused(8, 2, 128).call(300, device)
    plain.execute()
    scale = (torch.rand(count, 2, device=device) / 8 + 0.01)[:, 0]
    codes = torch.empty_like(plain.outputs[0], dtype=FP8)
    op = fused(8, 2, 128, q_dtype=FP8, per_head_scales=True).construct().prepare(device)
    op.execute(**plain.arguments | {"q_out": codes, "q_scale": scale})
    assert_same_bits(codes, oracle.quantize(plain.outputs[0], scale))


def test_v_is_rounded_between_its_norm_and_its_multiplier(device):
    normed = fused(4, 2, 64, v_norm=True, v_out=True).call(33, device)
    normed.check()
    op = fused(4, 2, 64, v_norm=True, v_out=True, v_multiplier=-0.707).construct().prepare(device)
    out = torch.empty_like(normed.arguments["v_out"])
    op.execute(**normed.arguments | {"v_out": out})
    assert_same_bits(out, normed.arguments["v_out"] * -0.707)


def test_spare_scales_are_ignored(device):
    call = fused(4, 2, 64, cache_dtype=BF16, spare_scales=True).call(9, device)
    scales = {"k_scale": torch.zeros(2), "v_scale": torch.full((), torch.nan, device=device), "q_scale": 0.5}
    call.check(lambda: call.execute(**scales))


@pytest.mark.parametrize("options", [{}, OWN_TABLE])
def test_a_layer_without_rope_ignores_its_positions(options, device):
    call = fused(4, 2, 64, rotary_dim=0, cache_dtype=BF16, **options).call(9, device)
    assert call.op.table is None
    call.check(lambda: call.execute(positions=torch.arange(9, device=device), cos_sin=torch.ones(9, 64)))


@pytest.mark.parametrize(
    ("options", "spoil", "message"),
    [
        ({}, lambda a: {"slots": a["slots"][:5]}, "short_slots=True"),
        ({"short_slots": True}, lambda a: {"slots": a["slots"].repeat(2)}, "slots must have shape [at most 9]"),
        ({}, lambda a: {"k_scale": a["k_scale"].repeat(2)}, "per_head_scales=True"),
        ({"per_head_scales": True}, lambda a: {"v_scale": a["v_scale"].repeat(2)}, "shape [1] or [2], got [4]"),
        ({"cache_dtype": BF16}, lambda a: {"k_scale": a["cos_sin"][0, :1]}, "spare_scales"),
        ({}, lambda a: {"q_scale": a["k_scale"]}, "q_dtype is not FP8"),
        ({"q_dtype": FP8}, lambda a: {"q_scale": None}, "q_scale must be a torch.Tensor"),
        ({}, lambda a: {"q_out": a["q_out"].to(FP8)}, "q_dtype"),
        ({"q_dtype": FP8}, lambda a: {"q_out": a["q"].view(FP8)[..., :64]}, "q_out overlaps q"),
        ({}, lambda a: {"k_cache": a["k_cache"].view(E5M2)}, "cache_dtype"),
        ({"cache_dtype": BF16}, lambda a: {"k_cache": a["k_cache"].view(torch.uint8)[..., :64]}, "cache_dtype"),
        ({}, lambda a: {"q_weight": a["q_weight"].float()}, "weight_dtype"),
        ({}, lambda a: {"v": a["v"][..., :32]}, "v_head_dim"),
        ({}, lambda a: {"v_out": a["v"]}, "the option v_out is False"),
        ({"v_out": True}, lambda a: {"v_out": a["k"]}, "v_out overlaps k"),
        ({}, lambda a: {"gate_out": a["q"]}, "q_gate is False"),
        ({"q_gate": True}, lambda a: {"gate_out": None}, "gate_out must be a torch.Tensor"),
        ({"q_gate": True}, lambda a: {"q": a["q"][:, :4]}, "Each gate counts as a head"),
        ({"q_gate": True}, lambda a: {"q_out": a["q"][:, ::2]}, "q_out overlaps q"),
        ({"q_gate": True}, lambda a: {"gate_out": a["q_out"]}, "gate_out overlaps q_out"),
        ({}, lambda a: {"positions": None}, "positions must be a torch.Tensor"),
    ],
)
def test_a_form_that_needs_an_option_names_it(options, spoil, message, device):
    call = fused(4, 2, 64, cache_dtype=FP8).but(**options).call(9, device)
    snapshot = call.snapshot()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call.execute(**spoil(call.arguments))
    snapshot.assert_unchanged()


@pytest.mark.parametrize(
    ("padding_slot", "written"), [(None, [0, 3, 9]), (0, [3, 9]), (9, [0, 3]), (2**32 - 2, [0, 3, 9])]
)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_only_the_padding_slot_is_skipped(padding_slot, written, index_dtype, device):
    op = fused(4, 2, 64, cache_dtype=BF16, padding_slot=padding_slot).construct().prepare(device)
    call = fused(4, 2, 64, cache_dtype=BF16).call(3, device, op=op)
    caches = [call.arguments[name].zero_() for name in ("k_cache", "v_cache")]
    call.execute(slots=torch.tensor([9, 0, 3], dtype=index_dtype, device=device))
    for cache in caches:
        assert (cache != 0).flatten(2).any(dim=2).flatten().nonzero().flatten().tolist() == written


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"padding_slot": -1}, ValueError, "padding_slot must be at least 0, got -1"),
        ({"padding_slot": 2**32 - 1}, ValueError, "padding_slot must be at most 4294967294"),
        ({"padding_slot": 0.0}, TypeError, "padding_slot must be an integer, got 0.0"),
        ({"padding_slot": 0, "cache_dtype": None}, ValueError, "padding_slot needs a cache_dtype"),
        ({"v_multiplier": 0.5, "cache_dtype": None}, ValueError, "v_multiplier needs a cache_dtype or v_out"),
        ({"v_multiplier": float("nan")}, ValueError, "v_multiplier must be"),
        ({"v_out": True, "num_kv_heads": 0, "cache_dtype": None}, ValueError, "v_out needs num_kv_heads"),
        ({"q_gate": 1}, TypeError, "q_gate must be"),
    ],
)
def test_a_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        fused(4, 2, 64, cache_dtype=BF16).but(**options).construct()
