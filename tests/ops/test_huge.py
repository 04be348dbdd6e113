"""Offsets past 32 bits, on real tensors."""

import pytest
import torch

import rope_kernels as rk
from tests.support.calls import IN_PLACE, OWN_TABLE
from tests.support.geometries import EVERY_OP, activation, fused, rope, tail, vision
from tests.support.memory import assert_same_bits
from tests.support.parameters import every_op, over

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

SHARED = ("cos_sin", "q_weight", "k_weight", "k_scale", "v_scale", "k_cache", "v_cache", "weight", "cache")
CONTIGUOUS = {
    "rope-2^31": (rope(32, 0, 128, **OWN_TABLE), 524289),
    "rope-2^32": (rope(32, 1, 128, **OWN_TABLE), 1048577),
    "vision": (vision(12, 128), 2796203),
    "tail": (tail(64, 512), 131073),
    "fused": (fused(32, 1, 128), 1048577),
    "gated": (activation("silu_and_mul", 14336), 149910),
    "2^32-threads": (activation("gelu_quick", 1), 2**32 + 3),
}


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of free GPU memory")


def enlarge(call, grow):
    """The call's arguments with each per-token tensor replaced by `grow` of it. Aliases stay aliases."""
    grown = {}
    for name, tensor in call.arguments.items():
        if name not in SHARED and id(tensor) not in grown:
            grown[id(tensor)] = grow(tensor)
    return {name: grown.get(id(tensor), tensor) for name, tensor in call.arguments.items()}


@over("case", CONTIGUOUS)
def test_the_last_rows_equal_a_small_call(case):
    geometry, tokens = case
    call = geometry.call(2, "cuda", IN_PLACE)

    def grow(rows):
        big = rows.new_zeros(tokens, *rows.shape[1:])
        big[-2:] = rows
        return big

    arguments = enlarge(call, grow)
    call.op.execute(**arguments)
    call.check()
    for name in arguments.keys() & {"q_out", "k_out", "out"}:
        assert_same_bits(arguments[name][-2:], call.arguments[name])
        assert not arguments[name][:1024].any(), "a wrapped offset wrote near the start"


@every_op
@pytest.mark.parametrize("stride", [2**31, 2**32])
def test_two_rows_far_apart(geometry, stride):
    call = geometry.call(2, "cuda")
    arena, used = torch.empty(stride + 2**16, dtype=torch.bfloat16, device="cuda"), [0]

    def spread(rows):
        if rows.dtype is not torch.bfloat16:
            return rows
        used[0] += 2048
        strides = stride // (len(rows) - 1), *rows.stride()[1:]  # of several experts, the first and the last
        return arena.as_strided(rows.shape, strides, used[0]).copy_(rows)

    arguments = enlarge(call, spread)
    call.op.execute(**arguments)
    written = {name: tensor.clone() for name, tensor in arguments.items() if "out" in name or "cache" in name}
    call.check()
    for name, tensor in written.items():
        assert_same_bits(tensor, call.arguments[name])


def test_two_sequences_far_apart():
    small = torch.randn(2, 2, 3, 64, device="cuda").bfloat16()
    arena, cos = small.new_empty(2**31 + 2**16), small[:, 0]
    far = arena.as_strided(small.shape, (2**31, *small.stride()[1:])).copy_(small)
    assert_same_bits(*(rk.apply_rotary_pos_emb(x, x, cos, cos)[0] for x in (far, small)))


def test_the_last_row_of_a_huge_table():
    call = rope(2, 1, 128).call(1, "cuda")
    table = torch.empty(2**25 + 1, 128, device="cuda")
    table[-1] = call.arguments["cos_sin"][-1]
    q_out = torch.empty_like(call.arguments["q"])
    call.execute(cos_sin=table, positions=torch.tensor([2**25], device="cuda"), q_out=q_out)
    call.check()
    assert_same_bits(q_out, call.arguments["q_out"])


def test_the_last_slot_of_a_huge_cache():
    call = EVERY_OP["fused"].but(cache_dtype=torch.bfloat16).call(1, "cuda")
    k_cache, v_cache = torch.zeros(2**21 + 1, 2, 16, 2, 64, dtype=torch.bfloat16, device="cuda").unbind(1)
    call.execute(k_cache=k_cache, v_cache=v_cache, slots=torch.tensor([2**25 + 15], device="cuda"))
    assert_same_bits(k_cache[-1, -1], call.arguments["k_out"][0])
    assert_same_bits(v_cache[-1, -1], call.arguments["v"][0])
