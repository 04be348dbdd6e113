"""The fused norm, rotation and cache write."""

import pytest
import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.calls import IN_PLACE, OUT_OF_PLACE, OWN_TABLE, Layout
from tests.support.contract import captured
from tests.support.geometries import fused, rope
from tests.support.memory import assert_same_bits, bits
from tests.support.parameters import every_dtype, half_dtypes, over

FP8 = torch.float8_e4m3fn

VARIANTS = {
    "no-cache": fused(4, 2, 128, cache_dtype=None),
    "no-k": fused(3, 0, 128, cache_dtype=None),
    "no-weights": fused(4, 2, 128, norm_weights=False, eps=1e-2),
    "no-norm": fused(4, 2, 128, qk_norm=False, rotary_dim=64),
    "no-norm-no-cache": fused(4, 2, 128, qk_norm=False, rotary_dim=64, cache_dtype=None),
    "v-norm-alone": fused(4, 2, 128, qk_norm=False, v_norm=True),
    "gemma-4": fused(8, 1, 512, v_norm=True),
    "gemma-4-fp8": fused(4, 2, 256, v_norm=True, cache_dtype=FP8),
    "qwen3.5": fused(6, 1, 256, rotary_dim=64, weight_offset=1.0, mrope_section=[11, 11, 10], mrope_interleaved=True),
    "mrope-chunked": fused(7, 1, 128, mrope_section=[16, 24, 24], **OWN_TABLE),
    "adjacent-512": fused(3, 1, 512, interleaved=True, inverse=True, fma_order="sin"),
    "80/20": fused(3, 2, 80, rotary_dim=20, table_dtype=torch.bfloat16),
    "middle-window": fused(3, 2, 192, rotary_dim=64, rotary_offset=72),
    "odd-fp8": fused(2, 1, 21, rotary_dim=6, rotary_offset=7, cache_dtype=FP8),
}


def with_cache(geometry, dtype):
    return geometry.but(dtype=dtype, cache_dtype=geometry.options.get("cache_dtype", dtype))


@pytest.mark.parametrize("head_dim", [64, 72, 80, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])
@half_dtypes
def test_head_sizes(head_dim, fp8, dtype, device):
    geometry = fused(8, 2, head_dim, dtype=dtype, cache_dtype=FP8 if fp8 else dtype)
    for tokens in (0, 1, 4, 257, 4096) if device == "cuda" else (0, 1, 19):
        for layout in (IN_PLACE, OUT_OF_PLACE):
            geometry.call(tokens, device, layout).check()


@over("geometry", VARIANTS)
@every_dtype
def test_variants(geometry, dtype, device):
    for tokens in (33, 9001) if device == "cuda" else (33,):
        for layout in (IN_PLACE, Layout(gap=8, offset=16, index_dtype=torch.int32)):
            with_cache(geometry, dtype).call(tokens, device, layout).check()


@pytest.mark.parametrize("page_size", [1, 7, 16, 1024])
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
def test_cache_layouts(page_size, head_major, cache_dtype, device):
    call = fused(4, 2, 64, cache_dtype=cache_dtype).call(50, device)
    call.allocate_cache(page_size, head_major)
    call.refresh()
    call.check()


def test_k_can_go_to_the_cache_alone(device):
    call = fused(4, 2, 64, cache_dtype=torch.bfloat16).call(20, device)
    k_cache = call.arguments["k_cache"]
    empty = k_cache.clone()
    call.check()
    expected = k_cache.clone()
    k_cache.copy_(empty)
    snapshot = call.snapshot()
    call.execute(k_out=None)
    assert_same_bits(k_cache, expected)
    snapshot.assert_unchanged(but=[k_cache])


def test_slots_outside_the_cache_write_nothing(device):
    call = fused(4, 2, 64, cache_dtype=FP8).call(6, device)
    capacity = call.arguments["k_cache"].shape[:2].numel()
    call.arguments["slots"].copy_(torch.tensor([-1, -(2**63), capacity, 2**31, 2**32, -(2**32)]))
    snapshot = call.snapshot()
    call.execute()
    snapshot.assert_unchanged(but=call.outputs[:2])


@half_dtypes
@pytest.mark.parametrize("cache_dtype", [FP8, torch.float8_e5m2])
def test_fp8_rounds_and_saturates_every_value(cache_dtype, dtype, device):
    call = fused(1, 1, 128, dtype=dtype, cache_dtype=cache_dtype).call(512, device)
    bits(call.arguments["v"]).copy_(torch.arange(-(2**15), 2**15).view(512, 1, 128))
    call.arguments["slots"].copy_(torch.arange(512))
    for scale in (1.0, 0.3, 7.0):
        call.arguments["v_scale"].fill_(scale)
        call.check()


@pytest.mark.parametrize("options", [{}, {"rotary_dim": 32, "interleaved": True, "fma_order": "complex"}])
@half_dtypes
def test_without_a_norm_it_has_the_bits_of_rope(options, dtype, device):
    plain = rope(8, 2, 128, dtype=dtype, **options).call(300, device)
    plain.execute()
    q_out, k_out = (torch.empty_like(out) for out in plain.outputs)
    op = fused(8, 2, 128, qk_norm=False, dtype=dtype, **options).construct().prepare(device)
    op.execute(**plain.arguments | {"q_out": q_out, "k_out": k_out})
    assert torch.equal(bits(q_out), bits(plain.outputs[0]))
    assert torch.equal(bits(k_out), bits(plain.outputs[1]))


def attend(q, k_cache, v_cache, slots):
    """One token's attention over the slots of its sequence."""
    k, v = (cache.flatten(0, 1)[slots].transpose(0, 1).float() for cache in (k_cache, v_cache))
    return torch.nn.functional.scaled_dot_product_attention(q.float()[:, None], k, v, enable_gqa=True)


def test_prefill_then_decode_matches_unfused_attention(device):
    op = rk.FusedRoPEForward(num_heads=8, num_kv_heads=2, head_dim=128, cache_dtype=torch.bfloat16, **OWN_TABLE)
    op.prepare(device)
    caches, unfused_caches = torch.zeros(2, 2, 12, 4, 2, 128, dtype=torch.bfloat16, device=device)
    weights = (1 + torch.randn(2, 128, device=device) / 4).bfloat16()
    sequences = (torch.randperm(12).view(3, 4, 1) * 4 + torch.arange(4)).flatten(1).to(device)
    lengths = [0, 0, 0]

    def buffers(rows):
        qkv = torch.zeros(rows, 12, 128, dtype=torch.bfloat16, device=device)
        (positions, slots), (q, k, v) = torch.full((2, rows), -1, device=device), qkv.split([8, 2, 2], dim=1)
        inputs = {"positions": positions, "slots": slots, "q_weight": weights[0], "k_weight": weights[1]}
        return (
            qkv,
            positions,
            slots,
            lambda: op.execute(q, k, v, q_out=q, k_cache=caches[0], v_cache=caches[1], **inputs),
        )

    def step(members, qkv, positions, slots, run):
        """A row for each entry of `members`, and padding after them."""
        qkv.normal_(), positions.fill_(-1), slots.fill_(-1)
        for row, member in enumerate(members):
            positions[row], slots[row] = lengths[member], sequences[member, lengths[member]]
            lengths[member] += 1
        live = len(members)
        q, k, v = qkv[:live].clone().split([8, 2, 2], dim=1)
        angles = oracle.gather(op.table, positions[:live, None], oracle.pair_sources(64))
        q, k = (
            oracle.rotate(oracle.rms_norm(x, 1e-6, w), *angles).bfloat16() for x, w in zip((q, k), weights, strict=True)
        )
        unfused_caches.flatten(1, 2)[:, slots[:live]] = torch.stack([k, v])
        run()
        for row, member in enumerate(members):
            context = sequences[member, : int(positions[row]) + 1]
            ours, theirs = attend(qkv[row, :8], *caches, context), attend(q[row], *unfused_caches, context)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-7)
        assert torch.equal(caches[1], unfused_caches[1])

    step([0] * 7 + [1] * 3 + [2] * 5, *buffers(15))
    *decode, execute = buffers(4)
    replay = captured(execute).replay if device == "cuda" else execute
    for members in ([0, 1, 2], [2, 0], [1], [1, 2, 0], [], [0, 2], [2, 1, 0]):
        step(members, *decode, replay)
