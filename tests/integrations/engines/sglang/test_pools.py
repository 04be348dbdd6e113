"""Our write to each kind of SGLang's real pools, and the reason for each that stays SGLang's."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rope_kernels.integrations.sglang import report
from tests.integrations.engines import formulas
from tests.integrations.engines.models import HEAD_DIM, KV_HEADS
from tests.integrations.engines.sglang import engine
from tests.integrations.engines.sglang.layers import SLOTS, assert_same_result, construct, load, run
from tests.support.memory import assert_same_bits

# isort: split
from sglang.srt.layers.attention.hybrid_attn_backend import HybridAttnBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.mem_cache import memory_pool

from rope_kernels.integrations.sglang import pool as our_pool

FP8, DECODE = torch.float8_e4m3fn, engine.ForwardMode.DECODE
SCALES = {"k_scale": torch.tensor(0.03, dtype=torch.float32), "v_scale": torch.tensor(0.07, dtype=torch.float32)}


def having(**attributes):
    return {"alter": lambda layer: vars(layer.attn).update(attributes)}


class OtherBackend(engine.TritonAttnBackend):
    pass


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
@pytest.mark.parametrize("scales", [{}, SCALES], ids=["unscaled", "scaled"])
@pytest.mark.parametrize("op", ["fused", "projection"])
def test_an_fp8_pool_has_the_plain_pools_values_quantized(dtype, scales, op, ours, theirs, request):
    if op == "projection":
        request.getfixturevalue("projections")
    layer = load(construct(**having(**scales)))
    actual = run(layer, mode=DECODE, dtype=dtype)
    assert (set(ours), theirs) == ({op}, {})
    for name, codes, plain in zip(SCALES, actual[1:], run(layer, mode=DECODE)[1:], strict=True):
        assert_same_bits(codes, formulas.quantize(plain, scales.get(name, torch.ones(())), dtype))
    step = torch.finfo(dtype).eps / 2
    assert_same_result(actual, run(construct(**having(**scales)), mode=DECODE, dtype=dtype), within=step)


@pytest.mark.parametrize(
    ("make_pool", "layer_id"),
    [(engine.make_window_pool, 0), (engine.make_window_pool, 1), (engine.make_hybrid_pool, 1)],
)
def test_a_pool_of_several_parts(make_pool, layer_id, ours, theirs):
    actual = run(load(construct(layer_id=layer_id)), make_pool=make_pool)
    assert (ours, theirs) == ({"fused": 1}, {})
    slots = SLOTS[:5] if layer_id else engine.in_window(SLOTS[:5])
    assert actual[1].flatten(1).any(dim=1).nonzero().flatten().tolist() == sorted(slots.tolist())
    assert_same_result(actual, run(construct(layer_id=layer_id), make_pool=make_pool))


@pytest.mark.parametrize("layer_id", [0, 1])
def test_the_slots_are_those_that_flash_attention_gives_a_fused_writer(layer_id):
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

    pool, attn = engine.make_window_pool(KV_HEADS, HEAD_DIM), construct(layer_id=layer_id).attn
    attn.sliding_window_size = -1 if layer_id else 32
    backend = FlashAttentionBackend.__new__(FlashAttentionBackend)
    vars(backend).update(
        token_to_kv_pool=pool, kv_cache_dtype=torch.bfloat16, use_mla=False, _kv_shard_pool=None,
        fa_skip_kv_cache=False, use_sliding_window_kv_pool=True,
        runner_ids=SimpleNamespace(is_translating=False, window_storage=pool.WINDOW_SUB_POOL),
        forward_metadata=SimpleNamespace(swa_out_cache_loc=engine.in_window(SLOTS)),
    )  # fmt: skip
    with engine.step(pool, formulas.Sequence(SLOTS, 5), SLOTS, DECODE, lambda *_: backend) as batch:
        target = our_pool.write_target(attn, batch, torch.bfloat16, torch.ones(1))
        theirs = backend.get_fused_kv_write_buffers(attn, batch)
    assert [each.data_ptr() for each in target.values()] == [each.data_ptr() for each in theirs]


def in_linear_hybrid(*arguments):
    inner, backend = engine.TritonAttnBackend(*arguments), HybridLinearAttnBackend.__new__(HybridLinearAttnBackend)
    vars(backend).update(full_attn_backend=inner, token_to_kv_pool=inner.token_to_kv_pool, forward=inner.forward)
    return backend


def with_another_prefill(*arguments):
    inner, backend = engine.TritonAttnBackend(*arguments), HybridAttnBackend.__new__(HybridAttnBackend)
    vars(backend).update(decode_backend=inner, prefill_backend=OtherBackend(*arguments), forward=inner.forward)
    vars(backend).update(token_to_kv_pool=inner.token_to_kv_pool)
    return backend


@pytest.mark.parametrize(
    ("backend", "mode", "writes"),
    [
        (in_linear_hybrid, DECODE, 0),
        (with_another_prefill, DECODE, 0),
        (with_another_prefill, engine.ForwardMode.EXTEND, 1),
    ],
)
def test_a_backend_that_chooses_another_is_seen_through(backend, mode, writes, theirs):
    run(load(construct()), mode=mode, backend=backend, dtype=FP8)
    assert theirs["store_cache"] == writes


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({}, {"dtype": torch.float16}, "its pool is torch.float16"),
        ({}, {"kv_cache_layout": "hnd"}, "in the layout hnd"),
        ({}, {"dtype": FP8, "backend": OtherBackend}, "OtherBackend may scale or place K and V in its own way"),
        (having(**SCALES), {"backend": OtherBackend}, "OtherBackend may scale"),
        (having(k_scale=0.5, v_scale=0.5), {"dtype": FP8}, "its scales are not FP32 values"),
        (having(allow_fused_kv_store=False), {}, "its attention keeps the write to itself"),
    ],
)
def test_any_other_write_is_sglangs_and_the_report_says_why(settings, options, reason, ours, monkeypatch):
    monkeypatch.setattr(memory_pool, "_is_cuda", False)
    layer = load(construct(**settings))
    actual = run(layer, mode=DECODE, **options)
    assert (ours, report().calls["kv_write"]) == ({"fused": 1}, (0, 1))
    assert report().fused["layer"].startswith("norm + RoPE in one launch, without the KV write")
    assert reason in report().fused["layer"]
    within = 2**-4 if options.get("dtype") is FP8 else 2**-6
    assert_same_result(actual, run(construct(**settings), mode=DECODE, **options), within)


def test_a_layer_with_rope_alone_is_then_left_whole(ours):
    layer = load(construct("llama.LlamaAttention"))
    run(layer, mode=DECODE, dtype=FP8, backend=OtherBackend)
    assert (ours, report().left["layer"]) == ({}, "OtherBackend may scale or place K and V in its own way")


def test_a_prefills_graph_leaves_a_window_to_sglang(ours, theirs):
    layer = load(construct())
    with mock.patch.object(our_pool, "is_in_prefill_graph_scope", return_value=True):
        actual = run(layer, make_pool=engine.make_window_pool)
    assert (ours, theirs) == ({"fused": 1}, {"store_cache": 1})
    assert_same_result(actual, run(construct(), make_pool=engine.make_window_pool))
