"""The attention layers of the most-served models that have no MLA, with their real heads and few of them."""

import pkgutil
from typing import Any, NamedTuple
from unittest import mock

import torch

from rope_kernels.integrations.engines.plugin import FUSION
from tests.integrations.engines import fp8_checkpoints, models
from tests.integrations.engines.sglang import engine, layers, stand_ins
from tests.support import oracle

# isort: split
from sglang.srt.layers import layernorm
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.models import gemma4_causal, qwen3_5, qwen3_next


class Model(NamedTuple):
    kind: str
    settings: dict
    make_pool: Any = engine.make_pool


_PLAIN = {"rope_type": "default", "rope_theta": 1000.0}
_MROPE = {**_PLAIN, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
_MIMO = {"head_dim": 192, "v_head_dim": 128, "v_scale": 0.707, "partial_rotary_factor": 0.334}
_GATED = {"head_dim": 256, "partial_rotary_factor": 0.25, "layer_id": 1, "full_attention_interval": 2}
_QWEN3_5 = {"rope_parameters": _MROPE, "model_type": "qwen3_5_text", "intermediate_size": 128, "hidden_act": "silu"}
_GEMMA = {"head_dim": 256, "layer_types": ["sliding_attention"], "sliding_window": 32, "rope_parameters": {}}
MODELS = {
    "MiMo V2": Model("mimo_v2.MiMoV2Attention", {**_MIMO, "sliding_window_size": 32}, engine.make_window_pool),
    "Hy3": Model("hunyuan_v3.HYV3Attention", {"head_dim": 128}),
    "Qwen3.5": Model("qwen3_5.Qwen3_5AttentionDecoderLayer", _GATED | _QWEN3_5, engine.make_hybrid_pool),
    "Qwen3-Next": Model("qwen3_next.Qwen3HybridAttentionDecoderLayer", _GATED, engine.make_hybrid_pool),
    "Nemotron 3": Model(
        "nemotron_h.NemotronHAttention",
        {"head_dim": 128, "layer_idx": 1, "sliding_window": None},
        engine.make_hybrid_pool,
    ),
    "gpt-oss": Model(
        "gpt_oss.GptOssAttention",
        {"layer_type": "sliding_attention", "sliding_window_size": 32},
        engine.make_window_pool,
    ),
    "Gemma 4": Model("gemma4_causal.Gemma4Attention", _GEMMA, engine.make_window_pool),
}


def construct(name, form=None, **settings):
    """A layer that the plugin has not seen. `form` is that of its FP8 weights, if it has any."""
    model = MODELS[name]
    if form:
        options = {key: value for key, value in fp8_checkpoints.CONFIGS[form].items() if key != "quant_method"}
        settings["quant_config"] = Fp8Config(True, **options)
    # Of a whole decoder layer only the attention runs, so it needs no experts and no neighbours.
    stages = {"append_stages": lambda *_: (None, None), "Qwen2MoeSparseMoeBlock": lambda **_: None}
    with mock.patch.multiple(qwen3_5, **stages), mock.patch.multiple(qwen3_next, **stages):
        kind = pkgutil.resolve_name(f"sglang.srt.models.{model.kind.replace('.', ':')}")
        layer = fp8_checkpoints.fill(models.construct(kind, **layers.DEFAULTS | model.settings | settings), form)
    for part in layer.modules():
        if form and getattr(part, "quant_method", None):
            part.quant_method.process_weights_after_loading(part)
    # Gemma's scores are unscaled, and on random weights the softmax would magnify every rounding.
    layer.attn.scaling = layer.attn.head_dim**-0.5
    return layer


def construct_minimax():
    """A layer of MiniMax M3. It is only looked at, and never run."""
    return layers.construct("minimax_m3.MiniMaxM3Attention", head_dim=128, rotary_dim=64, use_gemma_norm=True)


def run(name, layer, **options):
    positions = layers.AXES.contiguous() if name == "Qwen3.5" else layers.POSITIONS
    # Gemma 4 asks a tensor whether it is on a GPU, and has its own kernel for the norms if so.
    with mock.patch.object(gemma4_causal, "_is_cpu", FUSION not in vars(layer)):
        return layers.run(layer, positions, **{"make_pool": MODELS[name].make_pool} | options)


def _split_gated(q_gate, k, q_weight, k_weight, table, positions, eps, *sizes, has_gate, mrope_axis_map):
    head_dim, axes = sizes[2], [0] * (table.shape[1] // 2) if mrope_axis_map is None else mrope_axis_map.tolist()
    angles = oracle.gather(table, torch.atleast_2d(positions).T, [(axis, pair) for pair, axis in enumerate(axes)])
    q, gate = q_gate.unflatten(1, (-1, 2, head_dim)).unbind(2)
    heads = (q, q_weight), (k.unflatten(1, (-1, head_dim)), k_weight)
    q, k = (oracle.rotate(oracle.rms_norm(x, eps, weight, 1.0), *angles).to(k.dtype).flatten(1) for x, weight in heads)
    return q, k, gate.contiguous()


def _gate(x, gate, inplace, round_sigmoid=False):
    return x.mul_(gate.reshape(x.shape).float().sigmoid())


def _normalize_qkv(q, k, v, q_weight, k_weight, num_q_heads, num_kv_heads, head_dim, eps):
    for x, weight in ((q, q_weight), (k, k_weight), (v, None)):
        x.copy_(oracle.rms_norm(x.unflatten(1, (-1, head_dim)), eps, weight).flatten(1))


def _take_cuda_paths():
    qwen3_5._is_cuda = qwen3_next._is_cuda = True
    stand_ins._kernel(gemma4_causal, "gemma_qkv_rmsnorm", _normalize_qkv)
    stand_ins._kernel(qwen3_5, "fused_qk_gemma_rmsnorm_rope_gate", _split_gated)
    stand_ins._kernel(
        layernorm, "gemma_rmsnorm", lambda x, weight, eps: oracle.rms_norm(x, eps, weight, 1.0).to(x.dtype)
    )
    for module in (qwen3_5, qwen3_next):
        stand_ins._kernel(module, "fused_sigmoid_mul", _gate)


_take_cuda_paths()
