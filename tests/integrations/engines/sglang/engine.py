"""Starts SGLang's real runtime context and plugins, and steps its layers over its real KV pool."""

import tempfile
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from tests.integrations.engines.sglang import stand_ins  # noqa: F401

# isort: split
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool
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


class TritonAttnBackend:
    """Writes to the pool as SGLang's attention backends do, and attends over one `formulas.Sequence`."""

    def __init__(self, pool, sequence):
        self.token_to_kv_pool, self.sequence = pool, sequence

    def forward(self, q, k, v, layer, batch, save_kv_cache, **_):
        cache = self.token_to_kv_pool.layer_router.layer(layer.layer_id)
        if save_kv_cache:
            cache.store(layer, KVWriteLoc.for_layer(batch, layer), k, v)
        keys, values = (x.transpose(1, 2).flatten(0, 1) if x.dim() == 4 else x for x in cache.kv())
        heads = q.reshape(len(q), -1, layer.head_dim)
        return self.sequence.attend(heads, keys.float(), values.float(), layer.scaling).flatten(1).to(q.dtype)


@contextmanager
def step(pool, sequence, slots, mode=ForwardMode.EXTEND):
    """The batch of one forward pass, inside its context."""
    with forward_context(ForwardContext(TritonAttnBackend(pool, sequence))), torch.inference_mode():
        yield ForwardBatch(
            forward_mode=mode,
            batch_size=1,
            input_ids=None,
            req_pool_indices=None,
            seq_lens=None,
            out_cache_loc=slots,
            seq_lens_sum=len(sequence.slots),
        )
