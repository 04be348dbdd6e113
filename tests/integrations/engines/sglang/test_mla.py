"""SGLang's callers of its MLA kernels reach our op, and get the bytes that those kernels would leave."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.integrations.engines.latent_caches import (
    FP8,
    HEADS,
    POSITIONS,
    SLOTS,
    assert_does_as,
    table,
    tail_turned,
    values,
    write_v4,
)
from tests.integrations.engines.sglang import stand_ins
from tests.support import oracle
from tests.support.memory import guarded

# isort: split
from sglang.kernels.ops.attention.dsv4 import attn, norm_rope
from sglang.srt.layers.attention import trtllm_mla_backend
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4SingleKVPool, DeepSeekV4TokenToKVPool

pytestmark = pytest.mark.usefixtures("capturing")

# SGLang has no negative slot here.
LOC = SLOTS.where(SLOTS >= 0, 3)
PAGE_SIZE = 8


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def decode(rows, loc, k, k_rope, q, q_rope, ranks=1):
    """As the `trtllm_mla` backend does it."""
    backend, self = trtllm_mla_backend.TRTLLMMLABackend, mock.Mock()
    self.kv_layers.read().key.return_value = rows
    layer = SimpleNamespace(layer_id=0, tp_q_head_num=HEADS, v_head_dim=512, head_dim=576)
    parallel = SimpleNamespace(dcp_enabled=False, attn_dcp_size=ranks, attn_dcp_rank=0)
    write = backend._set_kv_and_concat_q_fp8_fused if rows.itemsize == 1 else backend._set_kv_and_concat_q_fused
    with mock.patch.object(trtllm_mla_backend, "get_parallel", return_value=parallel):
        return write(self, layer, loc=loc, k=k, k_rope=k_rope, q=q, q_rope=q_rope)


def kernel(rows, loc, k, k_rope, q, q_rope, ranks=1):
    q_out = torch.empty(len(q), HEADS, 576, dtype=FP8 if rows.itemsize == 1 else q.dtype)
    stand_ins.set_kv_concat_q(rows[:, 0], loc, k[:, 0], k_rope[:, 0], q, q_rope, q_out, 4, ranks)
    return q_out


def decode_arguments(dtype, index_dtype=torch.int64, width=576):
    head_major = values(HEADS, 512).transpose(0, 1).contiguous().transpose(0, 1)
    row, q = (values(1, 512), values(1, 640)[..., 576:]), (head_major, values(HEADS, 192)[..., 128:])
    return guarded((20, 1, width), dtype, "cpu"), LOC.to(index_dtype), *row, *q


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.uint8])
def test_q_is_joined_and_the_row_cached(dtype, index_dtype, ours, theirs):
    assert_does_as(kernel, decode, *decode_arguments(dtype, index_dtype))
    assert (ours, theirs) == ({"latent": 1}, {})


def test_slots_that_ranks_share_are_left_to_sglang(ours, theirs):
    assert_does_as(partial(kernel, ranks=2), partial(decode, ranks=2), *decode_arguments(FP8))
    assert (ours, theirs) == ({}, {"set_mla_kv_concat_q_fp8": 1})


def test_wider_rows_are_left_to_sglang(ours, theirs):
    assert_does_as(kernel, decode, *decode_arguments(torch.bfloat16, width=640))
    assert (ours, theirs) == ({}, {"set_mla_kv_concat_q": 1})


def v4_pool(layout):
    return DeepSeekV4SingleKVPool(24, PAGE_SIZE, FP8, 448, 64, 1, "cpu", False, kv_layout=layout)


def test_v4s_rows_go_to_its_pool(ours, theirs):
    pool = v4_pool("v4")

    def store(cache, loc, rows):
        pool.set_key_buffer_fused(0, loc, rows)

    stand_in = partial(write_v4, page_size=PAGE_SIZE, pads=False)
    assert_does_as(stand_in, store, pool.kv_buffer[0], LOC.int(), values(512))
    assert (ours, theirs) == ({"latent": 1}, {})


@pytest.mark.parametrize("options", [{"type": "indexer"}, {"type": "flashmla", "layout": "v41"}], ids=str)
def test_other_formats_are_left_to_sglang_though_v4s_rows_would_fit(options, ours, theirs):
    attn.fused_store_cache(values(512), v4_pool("v4").kv_buffer[0], LOC, page_size=PAGE_SIZE, **options)
    assert (ours, theirs) == ({}, {"run": 1})


def norm_rope_store(cache, loc, kv, weight, eps, angles, positions, layout="v4", q=None):
    """As V4's pool does it."""
    pool = mock.Mock(uniform_fp8=False, swa_page_size=PAGE_SIZE, kv_layout=layout)
    pool.get_swa_raw_buffer.return_value = cache
    freqs_cis = torch.complex(*angles.chunk(2, dim=1))
    store = DeepSeekV4TokenToKVPool.set_swa_key_buffer_radix_fused_norm_rope
    store(pool, 0, loc, kv, weight, eps, freqs_cis, positions, q)


def norm_rope_kernel(cache, loc, kv, weight, eps, angles, positions):
    """But for the rounding before the quantizer, which is ours."""
    rows = tail_turned(oracle.rms_norm(kv, eps, weight).double(), positions, angles).bfloat16()
    write_v4(cache, loc, rows, PAGE_SIZE, pads=False)


def norm_rope_arguments(eps=1e-6, index_dtype=torch.int64, dtype=torch.bfloat16):
    """The row is the end of a wider projection, and a negative slot marks a token outside the window."""
    kv, weight = values(128 + 512, dtype=dtype)[:, 128:], torch.randn(512, dtype=dtype)
    return v4_pool("v4").kv_buffer[0], SLOTS.int(), kv, weight, eps, table(), POSITIONS.to(index_dtype)


@pytest.mark.parametrize(("eps", "index_dtype"), [(1e-6, torch.int64), (1e-2, torch.int32)])
def test_v4s_rows_are_normed_and_rotated_on_their_way(eps, index_dtype, ours, theirs):
    assert_does_as(norm_rope_kernel, norm_rope_store, *norm_rope_arguments(eps, index_dtype))
    assert (ours, theirs) == ({"latent": 1}, {})


@pytest.mark.parametrize(("layout", "dtype"), [("v41", torch.bfloat16), ("v4", torch.float16)], ids=str)
def test_other_normed_rows_are_left_to_sglang(layout, dtype, ours, theirs):
    norm_rope_store(*norm_rope_arguments(dtype=dtype), layout)
    assert (ours, theirs) == ({}, {"forward": 1})


def test_a_launch_that_turns_q_too_is_left_to_sglang(ours, theirs):
    with mock.patch.object(norm_rope, "_is_hip", True):
        norm_rope_store(*norm_rope_arguments(), q=values(HEADS, 512))
    assert (ours, theirs) == ({}, {"forward_with_q": 1})


def test_real_angles_get_sglangs_error():
    cache, loc, kv, weight, eps, angles, positions = norm_rope_arguments()
    with pytest.raises((RuntimeError, TypeError), match="complex"):
        norm_rope.fused_k_norm_rope_flashmla(kv, weight, eps, angles, positions, loc, cache, PAGE_SIZE)
