"""The attention layers of the most-served models that have no MLA, with their real heads and few of them."""

import importlib.util
import pkgutil
from typing import NamedTuple

import torch

from tests.integrations.engines import formulas, fp8_checkpoints
from tests.integrations.engines.libraries import stub
from tests.integrations.engines.vllm import layers, stand_ins
from tests.support import oracle

# isort: split
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import qwen3_next
from vllm.v1.attention.backends import flash_attn_diffkv, triton_attn_diffkv


class Model(NamedTuple):
    kind: str
    settings: dict


_MODELS = "vllm.model_executor.models"
_NEMOTRON = f"{_MODELS}.nemotron_h" if importlib.util.find_spec(f"{_MODELS}.nemotron_h") else None
_PLAIN = {"rope_type": "default", "rope_theta": 1000.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
_QUARTER = {**_PLAIN, "partial_rotary_factor": 0.25}
_MROPE = {**_QUARTER, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
_MIMO = {"head_dim": 192, "v_head_dim": 128, "v_scale": 0.707, "partial_rotary_factor": 0.334}


def _gate_in_one_kernel(layer):
    layer.use_fused_output_gate = True  # as Qwen3.5's decoder layer does


def _scale_scores(layer):
    """They are unscaled, and on random weights the softmax would magnify every rounding."""
    layer.attn.impl.scale = layer.head_dim**-0.5


MODELS = {
    "MiMo V2": Model(f"{_MODELS}.mimo_v2:MiMoV2Attention", _MIMO),
    "Hy3": Model(f"{_MODELS}.hy_v3:HYV3Attention", {"head_dim": 128, "qk_norm": True}),
    "Qwen3.5": Model(
        f"{_MODELS}.qwen3_next:Qwen3NextAttention",
        {"head_dim": 256, "rope_parameters": _MROPE, "alter": _gate_in_one_kernel},
    ),
    "Qwen3-Next": Model(f"{_MODELS}.qwen3_next:Qwen3NextAttention", {"head_dim": 256, "rope_parameters": _QUARTER}),
    "Nemotron 3": Model(f"{_NEMOTRON or 'vllm.models.nemotron_h.common.model'}:NemotronHAttention", {"head_dim": 128}),
    "gpt-oss": Model(f"{_MODELS}.gpt_oss:OAIAttention", {"rope_parameters": _PLAIN | _YARN}),
    "Gemma 4": Model(f"{_MODELS}.gemma4:Gemma4Attention", {"head_dim": 256, "alter": _scale_scores}),
}


def build(config, name, form=None, **settings):
    """The layer as loading leaves it, with the plugin's changes. `form` is that of its FP8 weights, if it has any."""
    kind, settings = pkgutil.resolve_name(MODELS[name].kind), MODELS[name].settings | settings
    if form:
        options = {key: value for key, value in fp8_checkpoints.CONFIGS[form].items() if key != "quant_method"}
        settings["quant_config"] = Fp8Config(is_checkpoint_fp8_serialized=True, **options)
    model = fp8_checkpoints.fill(layers.construct(config, kind, **settings), form)
    if form:
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    return layers.load(config, model).layer


def build_minimax(config):
    """One of MiniMax M3's sparse layers, which are all but its first few. It is only looked at, and never run."""
    stub("vllm.transformers_utils.processors.minimax_m3")  # it needs torchvision
    stub("vllm.models.minimax_m3.nvidia.ops.index_decode_score")  # and this, CuTe DSL
    sparse = {"index_n_heads": 2, "index_head_dim": 128, "index_topk_blocks": 16, "index_block_size": 128}
    kind = pkgutil.resolve_name("vllm.models.minimax_m3.nvidia.model:MiniMaxM3SparseAttention")
    return layers.build(config, kind, head_dim=128, layer_id=0, index_local_blocks=1, **sparse)


def _write_joined_cache(k, v, cache, *others):
    torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, *cache.split(k.shape[2], -1), *others)


def _split_gated(q_gate, k, q_weight, k_weight, table, positions, eps, head_dim, section):
    q, gate = q_gate.unflatten(1, (-1, 2, head_dim)).unbind(2)
    normed = [
        oracle.rms_norm(x.reshape(len(x), -1, head_dim), eps, weight, 1.0)
        for x, weight in ((q, q_weight), (k, k_weight))
    ]
    q, k = (formulas.rope(x.to(k.dtype), positions, table, head_dim, True, section, bool(section)) for x in normed)
    return [x.flatten(1).to(gate.dtype, copy=True) for x in (q, k, gate)]


def _gate_and_quantize(x, gate, scale=None, *key):
    """From 0.36 it returns scales too, and may make them."""
    out = x * gate.sigmoid()
    if scale is not None:
        out = formulas.quantize(out[:, None], scale, torch.float8_e4m3fn)[:, 0]
    elif key:
        out, scale = formulas.quantize_groups(out, 128)
        scale = scale.T.contiguous().T
    return (out, scale) if hasattr(qwen3_next, "kFp8Dynamic128Sym") else out


def _stand_in_for_triton():
    """The kernel of the gated Q is a torch op here, so that a compiler can trace its caller."""
    stand_ins._libraries["_C"].define(
        "split_gated(Tensor q_gate, Tensor k, Tensor q_weight, Tensor k_weight, Tensor table, Tensor positions, "
        "float eps, int head_dim, int[]? section) -> Tensor[]"
    )
    stand_ins._kernel("split_gated", _split_gated)

    @torch.library.register_fake("_C::split_gated")
    def _(q_gate, k, *_):
        return [k.new_empty(k.shape[0], width) for width in (q_gate.shape[1] // 2, k.shape[1], q_gate.shape[1] // 2)]

    def split_gated(*arguments, norm_beta, mrope_section):
        return torch.ops._C.split_gated(*arguments[:7], arguments[9], mrope_section)

    def gate(*arguments):
        stand_ins.launches["fused_sigmoid_gate_mul"] += 1
        return _gate_and_quantize(*arguments)

    qwen3_next.fused_qk_rmsnorm_rope_gate, qwen3_next.fused_sigmoid_gate_mul = split_gated, gate
    for module in (flash_attn_diffkv, triton_attn_diffkv):
        module.triton_reshape_and_cache_flash_diffkv = _write_joined_cache
    flash_attn_diffkv.FlashAttentionDiffKVImpl.forward = stand_ins._attend
    triton_attn_diffkv.TritonAttentionDiffKVImpl.forward = stand_ins._attend


_stand_in_for_triton()
