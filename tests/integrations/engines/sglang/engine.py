"""Starts SGLang's real runtime context and plugins, and steps its layers over its real KV pool."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import torch

from tests.integrations.engines.sglang import stand_ins  # noqa: F401

# isort: split
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, KVWriteLoc, MHATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel

SLOTS = 64


@cache
def start():
    with mock.patch("sglang.srt.utils.is_cuda", return_value=True):
        load_plugins()
    get_context().override_server_args(cuda_graph_config=CudaGraphConfig()).install()
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel()
    get_parallel().override_permanently(tp_rank=0, pp_rank=0, attn_tp_rank=0, attn_dp_rank=0)


def make_pool(heads, head_dim, layers=1, dtype=torch.bfloat16, **options):
    return MHATokenToKVPool(SLOTS, 1, dtype, heads, head_dim, layers, "cpu", False, enable_alt_stream=False, **options)


def make_window_pool(heads, head_dim, dtype=torch.bfloat16, **options):
    """Layer 0 has a sliding window, and layer 1 has none."""
    return SWAKVPool(SLOTS, SLOTS, 1, dtype, heads, head_dim, [0], [1], "cpu", enable_alt_stream=False, **options)


def make_hybrid_pool(heads, head_dim, dtype=torch.bfloat16, **options):
    """Layer 0 has a recurrent state, and layer 1 attends."""
    attending = make_pool(heads, head_dim, dtype=dtype, **options)
    return HybridLinearKVPool(SLOTS, dtype, 1, heads, head_dim, [1], "cpu", mock.MagicMock(), full_kv_pool=attending)


class TritonAttnBackend:
    """Writes to the pool as SGLang's attention backends do, and attends over one `formulas.Sequence`."""

    def __init__(self, pool, sequence, slots):
        self.token_to_kv_pool, self.sequence, self.window_slots = pool, sequence, in_window(slots)

    def _window_write_locs(self):
        return {SWAKVPool.WINDOW_SUB_POOL: self.window_slots}

    def forward(self, q, k, v, layer, batch, save_kv_cache, **_):
        cache, scales = self.token_to_kv_pool.layer_router.layer(layer.layer_id), (layer.k_scale, layer.v_scale)
        if save_kv_cache:
            cache.store(layer, KVWriteLoc.for_layer(batch, layer, window_locs=self._window_write_locs()), k, v, *scales)
        keys, values = (
            (x.transpose(1, 2).flatten(0, 1) if x.dim() == 4 else x).float() * (scale or 1 if x.itemsize == 1 else 1)
            for x, scale in zip(cache.kv(), scales, strict=True)
        )
        sequence = self.sequence if cache.owner else replace(self.sequence, slots=in_window(self.sequence.slots))
        return (
            sequence.attend(q.reshape(len(q), -1, layer.head_dim), keys, values, layer.scaling).flatten(1).to(q.dtype)
        )


def in_window(slots):
    """A sliding window's pool has slots of its own, and the same one for padding."""
    return (SLOTS + 1 - slots).where(slots > 0, 0)


@contextmanager
def step(pool, sequence, slots, mode=ForwardMode.EXTEND, backend=TritonAttnBackend):
    """The batch of one forward pass, inside its context."""
    with forward_context(ForwardContext(backend(pool, sequence, slots))), torch.inference_mode():
        yield ForwardBatch(
            forward_mode=mode,
            batch_size=1,
            input_ids=None,
            req_pool_indices=None,
            seq_lens=None,
            out_cache_loc=slots,
            seq_lens_sum=len(sequence.slots),
        )
