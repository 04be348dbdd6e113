"""The three RoPE ops equal the formula bit for bit."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch

import rope_kernels as rk
from rope_kernels.ops.rope.reference import fma
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE, Layout
from tests.support.geometries import EVERY_OP, ROTARY_MODELS, fused, rope, tail, vision
from tests.support.memory import assert_same_bits, awkward_values, bits, guarded
from tests.support.parameters import every_dtype, over

ODD_GEOMETRIES = {
    "72/72": rope(3, 1, 72),
    "80/20": rope(3, 2, 80, rotary_dim=20),
    "256/64": rope(3, 1, 256, rotary_dim=64),
    "one-pair": rope(1, 1, 2),
    "odd-offset": rope(2, 1, 21, rotary_dim=6, rotary_offset=7),
    "odd-offset-adjacent": rope(2, 3, 21, rotary_dim=10, rotary_offset=3, interleaved=True),
    "middle-window": rope(5, 3, 128, rotary_dim=48, rotary_offset=40),
    "no-k": rope(5, 0, 96, interleaved=True, inverse=True),
    "mrope-adjacent": rope(2, 1, 64, rotary_dim=32, interleaved=True, mrope_section=[5, 0, 11]),
    "mrope-all-adjacent": rope(2, 1, 48, interleaved=True, mrope_section=[10, 7, 7], mrope_interleaved=True),
    "vision-6": vision(2, 6),
    "vision-12": vision(2, 12, inverse=True, **OWN_TABLE),
    "qwen-vl-20": vision(2, 20, layout="qwen_vl", **OWN_TABLE),
    "tail-whole": tail(3, 64),
    "tail-77/6": tail(2, 77, rotary_dim=6),
}


@over("geometry", ROTARY_MODELS)
@every_dtype
def test_model_geometries(geometry, dtype, device):
    geometry = geometry.but(dtype=dtype)
    op = geometry.construct().prepare(device)
    for tokens in (0, 1, 4, 257, 4096, 16384) if device == "cuda" else (0, 1, 4, 17):
        for layout in (IN_PLACE, OUT_OF_PLACE):
            geometry.call(tokens, device, layout, op).check()


@over("geometry", ODD_GEOMETRIES)
@every_dtype
def test_odd_geometries(geometry, dtype, device):
    for tokens in (1, 67, 20011 if device == "cuda" else 130):
        for layout in (IN_PLACE, OUT_OF_PLACE):
            geometry.but(dtype=dtype).call(tokens, device, layout).check()


@over("geometry", {"rope": rope(4, 2, 128), "vision": vision(3, 128), "tail": tail(6, 128, inverse=True)})
@pytest.mark.parametrize("fma_order", ["cos", "sin", "complex"])
@every_dtype
def test_fma_orders(geometry, fma_order, dtype, device):
    geometry.but(dtype=dtype, fma_order=fma_order).call(4096 if device == "cuda" else 64, device).check()


def test_fma_orders_differ(device):
    call = rope(4, 0, 128, dtype=torch.float32).call(16, device)
    results = []
    for order in ("cos", "sin", "complex"):
        rope(4, 0, 128, dtype=torch.float32, fma_order=order).construct().prepare(device).execute(**call.arguments)
        results.append(tuple(bits(call.outputs[0]).flatten().tolist()))
    assert len(set(results)) == 3


def test_fma_rounds_once():
    # In the first triple, rounding to float64 makes a tie that the exact sum does not have.
    near_tie = torch.tensor([[1 + 2**-23, 2**-24 * (1 - 2**-23), 1 + 2**-23]])
    triples = torch.cat([near_tie, torch.randn(2000, 3) * torch.exp2(torch.randint(-20, 20, (2000, 3)).float())])
    results = fma(*triples.T)
    assert results[0] != (triples[0, 0].double() * triples[0, 1] + triples[0, 2]).float()
    neighbours = [results.nextafter(torch.tensor(bound)).tolist() for bound in (-math.inf, math.inf)]
    for (a, b, c), result, *others in zip(triples.tolist(), results.tolist(), *neighbours, strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(c)
        assert all(abs(Fraction(result) - exact) <= abs(Fraction(other) - exact) for other in others)


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"rotary_dim": 20}, OWN_TABLE])
@every_dtype
def test_half_precision_tables(table_dtype, options, dtype, device):
    rope(4, 2, 80, dtype=dtype, table_dtype=table_dtype, **options).call(33, device).check()


@over("geometry", EVERY_OP)
@pytest.mark.parametrize("in_place", [(False, False), (True, False), (False, True), (True, True)])
def test_strided_views(geometry, in_place, device):
    layout = Layout(in_place, gap=24, offset=8, index_dtype=torch.int32)
    for form in (layout, replace(layout, flat=True)):
        geometry.call(37, device, form).check()


@over("geometry", EVERY_OP)
@pytest.mark.parametrize("alignment", [2, 4, 8, 32])
def test_other_alignments(geometry, alignment, device):
    layout = Layout(gap=alignment // 2, offset=alignment // 2)
    geometry.but(alignment=alignment).call(37, device, layout).check()


@pytest.mark.parametrize("geometry", [rope, fused])
@pytest.mark.parametrize("interleaved", [False, True])
def test_mrope_takes_one_position_for_all_axes(geometry, interleaved, device):
    call = geometry(4, 2, 64, mrope_section=[12, 10, 10], mrope_interleaved=interleaved).call(3, device)
    text = call.arguments["positions"][0]
    call.arguments["positions"] = text.expand(3, -1)
    call.check(lambda: call.execute(positions=text))


@pytest.mark.parametrize("layout", ["moonvit", "qwen_vl"])
@every_dtype
def test_vision_with_cos_and_sin(layout, dtype, device):
    for head_dim in (72, 80):
        vision(4, head_dim, layout=layout, cos_sin_dtype=dtype).call(67, device, IN_PLACE).check()


def test_views_of_packed_qkv(device):
    call = rope(32, 8, 128, **OWN_TABLE).call(16, device, IN_PLACE)
    q, k, _ = awkward_values(guarded((16, 48, 128), torch.bfloat16, device)).split([32, 8, 8], dim=1)
    call.arguments |= {"q": q, "q_out": q, "k": k.flatten(1), "k_out": k}
    call.outputs = [q, k]
    call.check()


def test_k_has_its_own_head_stride(device):
    call = rope(64, 1, 64, interleaved=True).call(8, device)
    q = awkward_values(guarded((8, 64, 64), torch.bfloat16, device, (16384, 256, 1), 192))
    k = awkward_values(guarded((8, 1, 64), torch.bfloat16, device, (2624, 64, 1), 512))
    call.arguments |= {"q": q, "q_out": q, "k": k, "k_out": k}
    call.outputs = [q, k]
    call.check()


def test_inputs_may_overlap_and_broadcast(device):
    call = rope(4, 2, 64).call(9, device)
    call.arguments["k"] = call.arguments["q"][:, 1:2].expand(9, 2, 64)
    call.arguments["positions"] = call.arguments["positions"][:1].expand(9)
    call.check()


@over("geometry", {name: EVERY_OP[name] for name in ("rope", "vision", "tail")})
def test_positions_outside_the_table(geometry, device):
    call = geometry.but(max_positions=16).call(5, device)
    source, out = (call.arguments[name] for name in call.rotated[0])
    source.normal_()
    positions = torch.tensor([0, 15, 16, -1, 2**31])
    call.arguments["positions"].copy_(positions[:, None] if call.vision else positions)
    call.check()
    assert_same_bits(out[3], source[3])
    assert out[[2, 4], :, -64:].isnan().all()
    assert out[[0, 1]].isfinite().all()


def test_padding_keeps_nan_payloads(device):
    call = rope(4, 2, 64).call(3, device)
    bits(call.arguments["q"]).fill_(0x7F81)
    call.arguments["positions"].fill_(-1)
    call.execute()
    assert (bits(call.arguments["q_out"]) == 0x7F81).all()


def test_a_row_does_not_depend_on_its_batch(device):
    scaling = rk.LongRoPE(factor=4, original_max_positions=4096, short_factors=[1.0] * 32, long_factors=[3.0] * 32)
    op = rk.RoPEForward(
        num_heads=4, num_kv_heads=0, head_dim=64, frequencies=rk.Frequencies(scaling=scaling), max_positions=16384
    ).prepare(device)
    q = torch.randn(4, 4, 64, dtype=torch.bfloat16, device=device)
    positions, together, alone = torch.tensor([1, 0, 5000, 10000], device=device), q.clone(), q[:1].clone()
    op.execute(q, positions=positions, q_out=together)
    op.execute(q[:1], positions=positions[:1], q_out=alone)
    assert_same_bits(alone, together[:1])


@pytest.mark.parametrize("layout", ["moonvit", "qwen_vl"])
def test_vision_angles_follow_the_models(layout, device):
    """Both angle sources agree, and the table has the frequencies theta^(-4j/D)."""
    positions = rk.grid_positions([(2, 4, 6), (1, 512, 2)], merge_size=2)
    by_row, by_column = (positions[:, :, None] * (1 / 10000 ** (torch.arange(0, 72, 4) / 72))).unbind(1)
    angles = (
        torch.stack([by_column, by_row], -1).flatten(1) if layout == "moonvit" else torch.cat([by_row, by_column], 1)
    )
    q = torch.randn(len(positions), 2, 72, device=device)
    outputs = torch.empty(2, 2, *q.shape, device=device)
    sources = [
        (OWN_TABLE, {"positions": positions.to(device)}),
        ({}, {"freqs_cis": torch.complex(angles.cos(), angles.sin()).to(device)}),
    ]
    for (options, arguments), (q_out, k_out) in zip(sources, outputs, strict=True):
        op = rk.VisionRoPEForward(num_heads=2, head_dim=72, layout=layout, dtype=torch.float32, **options)
        op.prepare(device).execute(q, q, q_out=q_out, k_out=k_out, **arguments)
    torch.testing.assert_close(outputs[0], outputs[1], rtol=0, atol=1e-6)
