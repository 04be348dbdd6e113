"""vLLM's callers of its MLA kernels reach our op, and get the bytes that those kernels would leave."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rope_kernels.integrations.engines import latent
from rope_kernels.integrations.vllm import deepseek_v4
from tests.integrations.engines import formulas
from tests.integrations.engines import latent_caches as inputs
from tests.integrations.engines.latent_caches import FP8, HEADS, PAGE_SIZE, POSITIONS, SLOTS, assert_does_as, values
from tests.integrations.engines.vllm import mla_stand_ins, stand_ins  # noqa: F401
from tests.support.memory import assert_same_bits

# isort: split
from vllm import _custom_ops as ops
from vllm.compilation.passes.fusion import mla_rope_kvcache_cat_fusion
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v41 import attention as v41
from vllm.models.deepseek_v41.nvidia.dspark import _insert_context_kv
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.v1.attention.backend import MLAAttentionImpl

BF16, FP16, BYTES = torch.bfloat16, torch.float16, torch.uint8
ONE_OF_OURS = ({"latent": 1}, {})
SCALE = torch.tensor(0.03, dtype=torch.float32)
QUANT_INSERT = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
with_fewer_slots = pytest.mark.parametrize("count", [5, 3, 0], ids="{} slots".format)


@pytest.fixture(autouse=True)
def _eager(configure):
    configure(enforce_eager=True)
    torch.manual_seed(0)


def projected(latent_dim=512, rotary_dim=64, dtype=BF16):
    """The latent and `k_pe`, as views of a projection that also has Q's latent."""
    return values(64 + latent_dim + rotary_dim, dtype=dtype).split([64, latent_dim, rotary_dim], dim=1)[1:]


def update_cache(kv_c, k_pe, *arguments):
    MLAAttentionImpl.do_kv_cache_update(None, kv_c, k_pe[:, None], *arguments)


@with_fewer_slots
@pytest.mark.parametrize(
    ("name", "dtype", "width", "storage", "skip_scale"),
    [
        ("auto", BF16, 576, BF16, False),
        ("bfloat16", BF16, 576, BF16, True),
        ("float16", FP16, 576, FP16, False),
        ("fp8", BF16, 576, BYTES, False),
        ("fp8", BF16, 576, BYTES, True),
        ("fp8_e4m3", FP16, 576, FP8, False),
        ("fp8_ds_mla", BF16, 656, BYTES, False),
    ],
)
def test_the_cache_write(name, dtype, width, storage, skip_scale, count, ours, theirs):
    arguments = *projected(dtype=dtype), inputs.cache(width, storage), SLOTS[:count], name, SCALE, skip_scale
    assert_does_as(mla_stand_ins.concat_and_cache_mla, update_cache, *arguments)
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize(
    ("name", "dtype", "rotary_dim", "width"),
    [
        ("fp8_e5m2", BF16, 64, 576),
        ("nvfp4_ds_mla", BF16, 64, 352),
        ("fp8_ds_mla", FP16, 64, 656),
    ],
)
def test_other_rows_are_left_to_vllm(name, dtype, rotary_dim, width, ours, theirs):
    arguments = *projected(512, rotary_dim, dtype), inputs.cache(width), SLOTS, name, SCALE
    assert_does_as(mla_stand_ins.concat_and_cache_mla, update_cache, *arguments)
    assert (ours, theirs) == ({}, {"concat_and_cache_mla": 1})


@pytest.mark.parametrize(
    ("name", "width", "storage"),
    [("auto", 512, BF16), ("fp8", 512, BYTES), ("fp8_ds_mla", 528, BYTES), ("fp8_ds_mla", 656, BYTES)],
)
def test_rows_with_no_k_pe(name, width, storage, ours, theirs):
    arguments = *projected(rotary_dim=0), inputs.cache(width, storage), SLOTS, name, SCALE
    assert_does_as(mla_stand_ins.concat_and_cache_mla, update_cache, *arguments)
    assert (ours, theirs) == ONE_OF_OURS


def test_a_write_without_rope_is_served_when_first_called_during_a_capture(ours, theirs):
    latent.constant.cache_clear()
    with mock.patch.object(latent, "is_capturing", return_value=True):
        ops.concat_and_cache_mla(*projected(), inputs.cache(576, BF16), SLOTS, "auto", SCALE)
    assert (ours, theirs) == ({"latent": 1}, {})


def test_no_unit_scale_is_made_during_a_capture(ours, theirs):
    write = partial(ops.concat_and_cache_mla, *projected(), inputs.cache(576), SLOTS, "fp8", SCALE, skip_scale=True)
    capture = mock.patch.object(latent, "is_capturing", return_value=True)
    latent.constant.cache_clear()
    with capture:
        write()
    assert (ours, theirs) == ({}, {"concat_and_cache_mla": 1})
    write()
    with capture:
        write()
    assert (ours, theirs) == ({"latent": 2}, {"concat_and_cache_mla": 1})


def fused_by_the_pass(positions, q_pe, k_pe, kv_c, table, is_neox, slots, cache, name, scale):
    context = None, mock.Mock(), cache[:, None], slots
    with mock.patch.object(mla_rope_kvcache_cat_fusion, "get_attention_context", return_value=context):
        update = mla_rope_kvcache_cat_fusion.fused_rope_unified_mla_kv_cache_update_impl
        update(positions, q_pe, k_pe, kv_c, table, is_neox, name, scale, "attn")


@pytest.mark.parametrize("slots", [[6, 0, 19, 3, 9], [6, 0, 19]], ids=["every slot", "fewer slots"])
@pytest.mark.parametrize(("name", "storage"), [("auto", BF16), ("fp8", BYTES)])
@pytest.mark.parametrize(("latent_dim", "rotary_dim", "is_neox"), [(512, 64, False), (256, 32, True)])
def test_rope_with_the_cache_write(latent_dim, rotary_dim, is_neox, name, storage, slots, ours, theirs):
    q_pe, (kv_c, k_pe) = values(HEADS, 128 + rotary_dim)[..., 128:], projected(latent_dim, rotary_dim)
    table, cache = inputs.table(BF16, rotary_dim), inputs.cache(latent_dim + rotary_dim, storage)
    arguments = POSITIONS, q_pe, k_pe, kv_c, table, is_neox, torch.tensor(slots), cache, name, SCALE
    assert_does_as(mla_stand_ins.concat_and_cache_mla_rope_fused, fused_by_the_pass, *arguments)
    assert (ours, theirs) == ONE_OF_OURS


def test_a_token_with_no_slot_turns_as_it_does_without_the_pass(ours, theirs):
    def unfused(positions, q_pe, k_pe, kv_c, table, is_neox, slots, cache, name, scale):
        for x in (q_pe, k_pe):
            x.copy_(formulas.rope(x, positions, table, 64, is_neox))
        mla_stand_ins.concat_and_cache_mla(kv_c, k_pe, cache, slots, name, scale)

    (kv_c, k_pe), cache = projected(), inputs.cache(576, BF16)
    arguments = POSITIONS, values(HEADS, 64), k_pe, kv_c, inputs.table(BF16), False, SLOTS, cache, "auto", SCALE
    assert_does_as(unfused, fused_by_the_pass, *arguments)
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize("turns", [False, True], ids=["no RoPE", "RoPE"])
@pytest.mark.parametrize(
    ("name", "kernel", "dtype", "width", "storage"),
    [
        ("auto", "kv_cache", BF16, 576, BF16),
        ("auto", "kv_cache", FP16, 576, FP16),
        ("fp8_ds_mla", "ds_mla", BF16, 656, BYTES),
    ],
)
def test_kimi_k3_at_decode(name, kernel, dtype, width, storage, turns, ours, theirs):
    def layer(cache, *arguments):
        self = SimpleNamespace(kv_cache_dtype=name, kv_cache=cache)
        return MultiHeadLatentAttention._decode_concat_cache(self, *arguments)

    def stand_in(cache, q_nope, q_pe, kv_c, k_pe, positions, table, slots):
        q, insert = values(HEADS, 576, dtype=dtype), f"fused_kimi_k3_mla_decode_q_concat_{kernel}_insert"
        mla_stand_ins.KERNELS[insert](q_nope, q_pe, kv_c, k_pe, q, cache, slots, PAGE_SIZE, positions, table)
        return q

    head_major = values(HEADS, 512, dtype=dtype).transpose(0, 1).contiguous().transpose(0, 1)
    q = head_major, values(HEADS, 192, dtype=dtype)[..., 128:]
    row = values(512, dtype=dtype), projected(dtype=dtype)[1]
    angles = (POSITIONS, inputs.table()) if turns else (None, None)
    assert_does_as(stand_in, layer, inputs.cache(width, storage), *q, *row, *angles, SLOTS)
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize("turns", [False, True], ids=["no RoPE", "RoPE"])
def test_kimi_k3_in_fp8(turns, ours, theirs):
    q = values(HEADS, 512), values(HEADS, 192)[..., 128:]
    outputs = torch.zeros(len(SLOTS), HEADS, 576, dtype=FP8), inputs.cache(576, FP8)
    angles = (POSITIONS, inputs.table()) if turns else ()
    arguments = *q, *projected(), *outputs, SLOTS, 1 / SCALE, 3 / SCALE, PAGE_SIZE, *angles
    op = torch.ops._C.fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert
    assert_does_as(mla_stand_ins.kimi_fp8_decode, op, *arguments)
    assert (ours, theirs) == ONE_OF_OURS


def v4_layer(cache, table, **attributes):
    """What the attention layers of DeepSeek V4 and V4.1 read of themselves as they write."""
    defaults = {
        "swa_cache_layer": SimpleNamespace(prefix="swa", kv_cache=cache, block_size=PAGE_SIZE),
        "rotary_emb": SimpleNamespace(cos_sin_cache=table),
        "_flashinfer_fp8_kv_scale": SCALE,
        "_flashinfer_fp8_q_scale_inv": 3 / SCALE,
        "n_local_heads": HEADS,
        "padded_heads": HEADS,
        "head_dim": 512,
        "eps": 1e-6,
    }
    off = dict.fromkeys(["kv_mxfp8", "use_pcp", "accepts_unnormed_unroped_query", "_pads_q_by_copy"], False)
    return SimpleNamespace(**defaults | off | attributes)


def v4_prologue(q, kv, cache, slots, positions, table, model=v41, **attributes):
    metadata = {"swa": SimpleNamespace(slot_mapping=slots, block_size=PAGE_SIZE)}
    insert = model.DeepseekV4Attention._fused_qnorm_rope_kv_insert
    return insert(v4_layer(cache, table, **attributes), q, kv, positions, metadata)


def v4_arguments(width=584, storage=BYTES, count=5):
    return values(HEADS, 512), values(512), inputs.cache(width, storage), SLOTS[:count], POSITIONS, inputs.table()


@with_fewer_slots
@pytest.mark.parametrize(("width", "storage"), [(584, BYTES), (512, BF16), (512, FP8)])
def test_a_drafts_rows_in_v41(width, storage, count, ours, theirs):
    def draft(kv, cache, slots, positions, table):
        _insert_context_kv(v4_layer(cache, table), kv, positions, slots)

    stand_in = partial(mla_stand_ins.v4_kv_insert, page_size=PAGE_SIZE, scale=SCALE)
    assert_does_as(stand_in, draft, *v4_arguments(width, storage, count)[1:])
    assert (ours, theirs) == ONE_OF_OURS


@with_fewer_slots
def test_v41_with_packed_rows(count, ours, theirs):
    stand_in = partial(mla_stand_ins.v4_quant_insert, heads=HEADS, eps=1e-6, page_size=PAGE_SIZE, q_norm=False)
    assert_does_as(stand_in, v4_prologue, *v4_arguments(count=count))
    assert (ours, theirs) == ONE_OF_OURS


@with_fewer_slots
def test_v41_with_plain_rows_turns_q_in_place(count, ours, theirs):
    stand_in = partial(mla_stand_ins.v4_bf16_insert, eps=1e-6, page_size=PAGE_SIZE, q_norm=False)
    assert_does_as(stand_in, v4_prologue, *v4_arguments(512, BF16, count))
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize("q_norm", [False, True])
def test_no_heads_ask_for_the_row_alone(q_norm, ours, theirs):
    q, kv, cache, *places = v4_arguments()
    arguments = q, kv, cache.flatten(1), *places, 0, 1e-6, PAGE_SIZE, q_norm, False, False, True
    assert_does_as(mla_stand_ins.v4_quant_insert, getattr(torch.ops._C, QUANT_INSERT), *arguments)
    assert (ours, theirs) == ONE_OF_OURS


def unit_rms(q):
    """Heads whose norm multiplies by exactly 1/4, if nothing is added to their mean square."""
    return 4 * q.sign().where(q != 0, 1)


@pytest.mark.parametrize(("model", "width"), [(v4, 584), (v41, 584), (v41, 528)], ids=["V4", "V4.1", "V4.1 in MXFP8"])
def test_padded_heads(model, width, ours, theirs):
    q, *others = v4_arguments(width)
    options = {"heads": 64, "eps": 0.0, "page_size": PAGE_SIZE, "q_norm": model is v4, "mxfp8": width == 528}
    prologue = partial(v4_prologue, model=model, padded_heads=64, kv_mxfp8=width == 528, eps=0.0)
    assert_does_as(partial(mla_stand_ins.v4_quant_insert, **options), prologue, unit_rms(q), *others)
    assert (ours, theirs) == ONE_OF_OURS


def test_v4_with_plain_rows_normalizes_q_in_place(ours, theirs):
    q, *others = v4_arguments(512, BF16)
    stand_in = partial(mla_stand_ins.v4_bf16_insert, eps=48.0, page_size=PAGE_SIZE)
    assert_does_as(stand_in, partial(v4_prologue, model=v4, eps=48.0), unit_rms(q), *others)
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize("model", [v4, v41], ids=["V4", "V4.1"])
def test_q_and_rows_in_fp8(model, ours, theirs):
    def stand_in(q, kv, *places):
        out = torch.empty_like(q, dtype=FP8)
        mla_stand_ins.v4_fp8_insert(q, kv, out, *places, SCALE, 3 / SCALE, 0.0, PAGE_SIZE, model is v4)
        return out

    q, *others = v4_arguments(512, FP8)
    assert_does_as(stand_in, partial(v4_prologue, model=model, eps=0.0), unit_rms(q), *others)
    assert (ours, theirs) == ONE_OF_OURS


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize(("width", "storage"), [(584, BYTES), (528, BYTES), (288, BYTES), (512, BF16), (512, FP8)])
def test_the_compressed_rows_of_v41(width, storage, ratio, ours):
    _, kv, cache, slots, _, table = v4_arguments(width, storage, count=4)
    arguments = kv, POSITIONS, table, cache, slots, ratio, SCALE
    assert_does_as(mla_stand_ins.rope_quant_insert, deepseek_v4.rope_quant_insert, *arguments)
    assert ours == {"latent": 1}


@pytest.mark.parametrize(("group", "packed"), [(128, False), (128, True), (32, True)])
def test_the_outputs_inverse_rope(group, packed, ours):
    arguments = values(64, 512)[:, :HEADS], POSITIONS, inputs.table(), 2, HEADS // 2
    options = {"quant_group_size": group, "tma_aligned_scales": packed}
    results = (each.fused_inv_rope_fp8_quant(*arguments, **options) for each in (deepseek_v4, mla_stand_ins))
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
        assert_same_bits(actual, expected)
    assert ours == {"tail": 1}


@pytest.mark.parametrize(("q_turns", "in_chunks"), [(False, False), (True, True)])
def test_other_forms_of_q_are_left_to_vllm(q_turns, in_chunks, ours, theirs):
    getattr(torch.ops._C, QUANT_INSERT)(*v4_arguments(), HEADS, 1e-6, PAGE_SIZE, False, False, q_turns, in_chunks)
    assert (ours, theirs) == ({}, {QUANT_INSERT: 1})


def test_pages_of_another_size_than_the_kernel_is_told_are_left_to_vllm(ours, theirs):
    q, kv, cache, _, *angles = v4_arguments()
    getattr(torch.ops._C, QUANT_INSERT)(q, kv, cache, SLOTS // 2, *angles, HEADS, 1e-6, PAGE_SIZE // 2, False)
    assert (ours, theirs) == ({}, {QUANT_INSERT: 1})
