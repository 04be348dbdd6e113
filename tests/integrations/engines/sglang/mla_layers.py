"""The real attention layers of SGLang's MLA models, built as a model is, and run for one decode step over a pool.

The pool's kernels and the indexer are stood in for, and so is attention, which reads Q and the pool.
"""

import pkgutil
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import PreTrainedConfig

from tests.integrations.engines import latent_caches, models, served_configs
from tests.integrations.engines.sglang import engine, layers, stand_ins
from tests.support import oracle

# isort: split
from sglang.kernels.ops.attention.dsv4 import norm_rope
from sglang.srt.layers.rotary_embedding import rope_variant
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v2, deepseek_v4
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla

HEADS = 4
V4_SLOTS = layers.SLOTS.where(layers.SLOTS > 0, -1).int()
_SHAPE = {
    "hidden_size": models.HIDDEN, "num_heads": HEADS, "num_attention_heads": HEADS, "q_lora_rank": 128,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-3,
    "max_position_embeddings": models.POSITIONS, "layer_id": 0, "layer_idx": 0, "num_hidden_layers": 2,
}  # fmt: skip
_SPARSE = {"index_topk": 16, "index_n_heads": 8, "index_head_dim": 128}
_YARN = {"rope_type": "deepseek_yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LAYER = "deepseek_v2:DeepseekV2AttentionMLA"
# Each model's layer under `sglang.srt.models`, its architecture, its backend on an H100, and its other settings.
MODELS = {
    "DeepSeek V3.2": (_LAYER, "DeepseekV32ForCausalLM", "dsa", _SPARSE | {"rope_scaling": _YARN}),
    "GLM-5": (_LAYER, "GlmMoeDsaForCausalLM", "dsa", _SPARSE | {"qk_nope_head_dim": 192}),
    "GLM-5 Next": (_LAYER, "Glm5NextForCausalLM", "dsa", _SPARSE | {"qk_rope_head_dim": 0, "skip_rope": True}),
    "Kimi K3": ("kimi_k3:KimiK3MLAAttention", "KimiK3ForConditionalGeneration", "fa3", {}),
}
# DeepSeek V4's layer has a pool of its own, so `run_v4` runs it.
V4_MODELS = {
    "DeepSeek V4": {"model_type": "deepseek_v4", "q_head_norm": True},
    "DeepSeek V4.1": {"model_type": "deepseek_v41", "q_head_norm": False},
}
_V4_SHAPE = {"head_dim": 512, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 64, "compress_ratios": [0]}


def config_of(model):
    """What its config.json would have."""
    if model in V4_MODELS:
        return _SHAPE | _V4_SHAPE | V4_MODELS[model] | {"rope_theta": 1e4, "compress_rope_theta": 1e5}
    return _SHAPE | MODELS[model][3] | {"model_type": served_configs.MLA_TYPES[model], "rope_theta": 1e4}


def construct(model, alter=None):
    """A layer that the plugin has not seen. Its weights are the same every time."""
    layer = _construct_v4(model) if model in V4_MODELS else _construct(model)
    if alter:
        alter(layer)
    return layer


def _construct_v4(model):
    torch.manual_seed(0)
    layer = models.randomize(models.construct(deepseek_v4.MQALayer, **_SHAPE, **_V4_SHAPE, **V4_MODELS[model]))
    layer.attn_tp_size = 2  # so that it pads Q's heads
    return layer


def _construct(model):
    name, architecture, backend, settings = MODELS[model]
    settings, config = _SHAPE | settings, PreTrainedConfig()
    vars(config).update(settings, architectures=[architecture])
    with (
        mock.patch.object(deepseek_v2, "dsa_indexer_cls", return_value=_Indexer),
        mock.patch.object(rope_variant, "get_device", return_value="cpu"),
    ):
        layer = models.construct(pkgutil.resolve_name(f"sglang.srt.models.{name}"), **settings, config=config)
    torch.manual_seed(0)
    models.randomize(layer)
    by_head = layer.kv_b_proj.weight.unflatten(0, (HEADS, -1))
    layer.w_kc, layer.w_vc = by_head[:, : layer.qk_nope_head_dim], by_head[:, layer.qk_nope_head_dim :].mT
    layer.current_attention_backend = backend
    return layer


def make_pool(layer, dtype=torch.bfloat16, packed=False):
    rotary_dim = layer.qk_rope_head_dim
    options = {"use_dsa": True, "override_kv_cache_dim": 528 + 2 * rotary_dim} if packed else {}
    return memory_pool.MLATokenToKVPool(engine.SLOTS, 1, dtype, 512, rotary_dim, 1, "cpu", False, **options)


def run(layer, pool, mode=engine.ForwardMode.DECODE):
    """Returns the Q that attention got, the pool's rows as it found them, and the layer's output."""
    x, backend = layers.hidden_states(), _Backend(pool)
    inputs = mock.Mock(fetch_qkv_latent=lambda: layer.fused_qkv_a_proj_with_mqa(x)[0])
    with (
        engine.step(pool, SimpleNamespace(slots=()), layers.SLOTS, mode) as batch,
        forward_context(ForwardContext(backend)),
        mock.patch.object(forward_mla, "get_attn_tp_context", return_value=inputs),
        mock.patch.multiple(memory_pool, **_POOL_KERNELS),
    ):
        output = layer.forward_absorb_core(*layer.forward_absorb_prepare(layers.POSITIONS, x, batch, None))
    return *backend.seen, output[0] if isinstance(output, tuple) else output


def run_v4(layer, layout="v4"):
    """Returns the Q that attention got, and the pages as it found them."""
    pool = mock.Mock(uniform_fp8=False, swa_page_size=8, kv_layout=layout)
    pool.get_swa_raw_buffer.return_value = pages = torch.zeros(engine.SLOTS // 8 + 1, 8, 584, dtype=torch.uint8)
    store = partial(DeepSeekV4TokenToKVPool.set_swa_key_buffer_radix_fused_norm_rope, pool)
    pool.set_swa_key_buffer_radix_fused_norm_rope, seen = store, []
    backend = mock.Mock(token_to_kv_pool=pool, forward_metadata=None)
    backend.get_swa_out_cache_loc.return_value = V4_SLOTS
    backend.forward = lambda q, **_: seen.extend([q.clone(), pages.clone()]) or q
    with (
        engine.step(pool, SimpleNamespace(slots=()), layers.SLOTS, engine.ForwardMode.DECODE) as batch,
        forward_context(ForwardContext(backend)),
        mock.patch.multiple(norm_rope, **_V4_MODULES),
        mock.patch.object(deepseek_v4, "_is_cuda", True),
        mock.patch.object(deepseek_v4, "fused_rope_inplace", side_effect=lambda *_, **__: torch.zeros(1)),  # counted
    ):
        layer(layers.hidden_states(), layers.POSITIONS, batch)
    return seen


class _Indexer(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()

    def forward(self, x, **_):
        return torch.zeros(len(x), 16, dtype=torch.int32)


class _Backend:
    def __init__(self, pool):
        self.token_to_kv_pool, self.kv_cache_dtype = pool, pool.dtype

    def forward(self, q, k, v, layer, batch, save_kv_cache, q_rope=None, k_rope=None, **_):
        if save_kv_cache:
            cache = self.token_to_kv_pool.layer_router.layer(layer.layer_id)
            cache.store_mla(layer, memory_pool.KVWriteLoc.for_layer(batch, layer), k, k_rope)
        self.seen = torch.cat([q, q_rope], dim=2), self.token_to_kv_pool.kv_buffer[0].clone()
        return q.flatten(1)


def _scatter(rows, slots, *parts):
    stand_ins.launches["set_mla_kv_buffer"] += 1
    rows[slots[slots != 0]] = torch.cat(parts, dim=2)[slots != 0]


def _quantize(latent, k_pe, scale_ue8m0):
    """With scales that are powers of two, whichever the pool asks for."""
    stand_ins.launches["quantize_k_cache"] += 1
    rows = torch.zeros(len(latent), 1, 528 + 2 * k_pe.shape[2], dtype=torch.uint8)
    latent_caches.write_v32(rows, torch.arange(len(rows)), torch.cat([latent, k_pe], dim=2)[:, 0])
    return rows.tensor_split([528], dim=2)


def _turned(x, angles, positions):
    """SGLang's V4 kernels have each cosine beside its sine."""
    return latent_caches.tail_turned(x.double(), positions, angles.unflatten(1, (-1, 2)).mT.flatten(1)).bfloat16()


def _v4_query(q, q_out, angles, positions, eps):
    stand_ins.launches["fused_q_norm_rope"] += 1
    q_out[:] = _turned(oracle.rms_norm(q, eps) if eps else q, angles, positions)


def _v4_row(kv, weight, angles, positions, slots, pages, eps):
    stand_ins.launches["fused_k_norm_rope_flashmla"] += 1
    latent_caches.write_v4(pages, slots, _turned(oracle.rms_norm(kv, eps, weight), angles, positions), 8)


_V4_MODULES = {
    "_jit_main_q_norm_rope_module": lambda *_: SimpleNamespace(forward=_v4_query),
    "_jit_main_k_norm_rope_flashmla_module": lambda *_: SimpleNamespace(forward=_v4_row),
}
_POOL_KERNELS = {"set_mla_kv_buffer_dcp_sharded_triton": _scatter, "quantize_k_cache_separate": _quantize}
