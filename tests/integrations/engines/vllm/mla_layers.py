"""The real attention layers of vLLM's MLA models, built as a model is, and run for one step.

Their Triton kernels are stood in for, and so is what selects keys and attends: it keeps what it was given.
"""

import json
import pkgutil
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch

from rope_kernels.integrations.engines.releases import resolve
from rope_kernels.integrations.vllm.wrapping import _wrap_function
from tests.integrations.engines import formulas, fp8_checkpoints
from tests.integrations.engines.latent_caches import FP8, PAGE_SIZE, PAGES, POSITIONS, SLOTS
from tests.integrations.engines.libraries import stub
from tests.integrations.engines.models import construct
from tests.integrations.engines.vllm import layers, mla_stand_ins, stand_ins

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.model_loader import utils
from vllm.v1.attention.backends.mla import flashmla_sparse

HIDDEN, HEADS, TOPK = 256, 4, 16
_COMMON = {
    "hidden_size": HIDDEN, "num_attention_heads": HEADS, "q_lora_rank": 128, "num_hidden_layers": 2, "vocab_size": 64,
    "max_position_embeddings": 128, "rms_norm_eps": 1e-3, "dtype": "bfloat16", "index_topk": TOPK, "index_n_heads": 8,
    "index_head_dim": 128, "qk_rope_head_dim": 64,
}  # fmt: skip
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "num_key_value_heads": HEADS}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
_V4 = {
    "head_dim": 512, "num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 128, "sliding_window": 16,
    "rope_theta": 1e4, "compress_rope_theta": 1.6e5, "rope_scaling": _YARN, "expert_dtype": "fp8",
}  # fmt: skip
_V32_LAYER = "deepseek_v32.attention:DeepseekV32Attention"
# Each model's layer under `vllm.models`, its architecture and type, and its other settings.
MODELS = {
    "DeepSeek V3.2": (_V32_LAYER, "DeepseekV32ForCausalLM", "deepseek_v32", _LATENT | {"rope_scaling": _YARN}),
    "GLM-5": (
        _V32_LAYER,
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        _LATENT | {"qk_nope_head_dim": 192, "indexer_rope_interleave": True, "indexer_types": ["full", "shared"]},
    ),
    "DeepSeek V4": (
        "deepseek_v4.nvidia.flashmla:DeepseekV4FlashMLAAttention",
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        _V4 | {"compress_ratios": [4, 0]},
    ),
    "DeepSeek V4.1": (
        "deepseek_v41.nvidia.flashmla:DeepseekV4FlashMLAAttention",
        "DeepseekV41ForCausalLM",
        "deepseek_v41",
        _V4 | {"compress_ratios": [2, 0], "kv_source_layer_ids": [0], "index_source_layer_ids": [0]},
    ),
    "Kimi K3": ("kimi_k3.nvidia.mla:MultiHeadLatentAttention", "KimiLinearForCausalLM", "kimi_linear", _LATENT),
    "GLM-5 Next": (
        "glm5next.common.attention:Glm5NextMLAAttention",
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        _LATENT
        | {"qk_nope_head_dim": 256, "v_head_dim": 256, "qk_rope_head_dim": 0, "skip_rope": True, "index_topk": None},
    ),
}


def save_config(folder, model, fp8=True, **changes):
    """Write a tiny config of that model, with its linears in block FP8 or in BF16. Returns the folder."""
    _, architecture, model_type, settings = MODELS[model]
    config = _COMMON | settings | {"architectures": [architecture], "model_type": model_type} | changes
    config |= {"text_config": dict(config)} if model == "DeepSeek V4.1" else {}
    config |= {"quantization_config": fp8_checkpoints.CONFIGS["block"]} if fp8 else {}
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    _stand_in_for_triton()
    return folder


def build(config, model, index=0, alter=None):
    """That model's layer of that index, with the same weights every time. `alter` runs before the plugin looks."""
    settings = vars(config.model_config.hf_text_config) | MODELS[model][3]
    given = {"vllm_config": config, "cache_config": config.cache_config, "quant_config": config.quant_config}
    given |= {"prefix": f"model.layers.{index}.attn", "topk_indices_buffer": torch.zeros(8, TOPK, dtype=torch.int32)}
    kind = pkgutil.resolve_name(f"vllm.models.{MODELS[model][0]}")
    with (
        mock.patch("torch.cuda.Event"),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        mock.patch.object(flashmla_sparse, "current_workspace_manager", create=True) as workspace,
        mock.patch.object(sparse_attn_indexer, "has_deep_gemm"),
    ):
        workspace().get_simultaneous = lambda *forms: [None] * len(forms)
        if "V4" in model:
            layer = kind(config, given["prefix"], given["topk_indices_buffer"])
        else:
            layer = construct(kind, **settings | given | {"config": config.model_config.hf_text_config})
    torch.manual_seed(0)
    for name, weight in layer.named_parameters():
        _randomize(name, weight.data)
    holder = torch.nn.ModuleDict({"layer": layer})
    utils.process_weights_after_loading(holder, config.model_config, torch.device("cpu"))
    if alter:
        alter(layer)
    return layers.load(config, holder).layer


def run(config, layer):
    """One decode step. Returns by name all that attention and the indexer would read, and the layer's output."""
    seen, context = {}, config.compilation_config.static_forward_context
    for name, part in context.items():
        if (form := _cache_form(part)) is not None:
            part.kv_cache = seen[name] = torch.zeros(PAGES, PAGE_SIZE, form[0], dtype=form[1])
    slots = {name: SLOTS.where(SLOTS < 0, (SLOTS + place) % 20) for place, name in enumerate(context)}
    metadata = {name: _metadata(slots[name]) for name in context}
    x = torch.randn(len(SLOTS), HIDDEN, generator=torch.Generator().manual_seed(1))
    with _recording(layer, seen), set_forward_context(metadata, config, slot_mapping=slots):
        seen["output"] = layer(positions=POSITIONS, hidden_states=x)
    return seen


def _randomize(name, weight):
    if weight.dtype is FP8:
        weight.copy_(torch.randn(weight.shape) * 64)
    elif "scale" in name:
        weight.uniform_(2**-10, 2**-9)
    elif weight.dim() == 2:
        weight.normal_(0, weight.shape[1] ** -0.5)
    else:
        weight.uniform_(0.25, 1.25)


def _cache_form(part):
    """The last axis and the dtype of a layer's cache."""
    if "Indexer" in type(part).__name__:
        return 132, torch.uint8
    if "V4" in type(part).__name__:
        return 584, torch.uint8
    if (name := getattr(part, "kv_cache_dtype", None)) is None:
        return None
    return {"auto": (part.head_size, torch.bfloat16), "fp8_ds_mla": (656, torch.uint8)}.get(
        name, (part.head_size, torch.uint8)
    )


def _metadata(slots):
    tokens = dict.fromkeys(["num_actual_tokens", "num_decode_tokens"], len(slots))
    return SimpleNamespace(
        slot_mapping=slots, block_size=PAGE_SIZE, max_seq_len=2**20, shardq=None, prefill=None, **tokens
    )


def _recording(layer, seen):
    """A context in which the layer's attention keeps its inputs in `seen`, and gives the same result every time."""

    def keep(out, **inputs):
        seen.update({name: x.clone() for name, x in inputs.items() if x is not None})
        return out.copy_(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)))

    def v32(positions, q_c, q_nope, q_pe, index_q, index_k, weights, kv_c, k_pe, ql_nope, q, out, *_):
        topk = layer.topk_indices_buffer
        keep(out, q_c=q_c, index_q=index_q, weights=weights, kv_c=kv_c, k_pe=k_pe, q=q, topk=topk)

    def v4(x, index_q, index_scale, weights, q, kv, positions, out):
        keep(out, index_q=index_q, weights=weights, q=q)

    def decode(q, *_):
        q = torch.cat(q, dim=2) if isinstance(q, tuple) else q
        return keep(torch.empty(*q.shape[:2], 512), q=q), None

    stack, patch = ExitStack(), mock.patch.object
    stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", return_value=True))
    for part in layer.modules():
        kind = type(part).__name__
        if hasattr(part, "_sparse_indexer_and_attn"):
            stack.enter_context(patch(part, "_sparse_indexer_and_attn", v32 if "V32" in kind else v4))
        elif kind == "MultiHeadLatentAttention":
            stack.enter_context(patch(part.impl, "forward_mqa", decode))
        elif kind == "MLAAttention":
            stack.enter_context(
                patch(
                    part, "forward_impl", lambda q, *a, output=None, **_: keep(a[4] if output is None else output, q=q)
                )
            )
        elif kind.endswith("Compressor"):  # it pools tokens into the latent of a compressed row
            stack.enter_context(patch(part, "forward", lambda *_: keep(torch.empty(len(SLOTS), 512))))
            stack.enter_context(patch(part.fused_wkv_wgate, "forward"))
        elif hasattr(part, "_produce_k"):
            stack.enter_context(patch(part, "_produce_k"))
    stack.enter_context(mock.patch("vllm.models.deepseek_v4.nvidia.ops.o_proj.fp8_einsum", _grouped_product))
    return stack


def _grouped_product(equation, x, weight, out, recipe):
    (codes, scales), weight = x, formulas.dequantize(*(each.flatten(0, -2) for each in weight))
    assert (scales.stride(0), scales.stride(2) % 4) == (1, 0), "DeepGEMM reads each column of scales through TMA"
    values = codes.double() * scales.repeat_interleave(recipe[2], dim=2)
    out.copy_(torch.einsum(equation, values, weight.view(*out.shape[1:], -1)))


@cache
def _stand_in_for_triton():
    """Under the plugin's hooks, which come with the first layer that it fuses."""

    stub("vllm.models.glm5next.common.model", "vllm.models.glm5next.common.mtp")  # their vision tower needs torchvision

    def counted(stand_in):
        def hook(theirs, *args, **kwargs):
            stand_ins.launches[stand_in.__name__] += 1
            return stand_in(*args, **kwargs)

        return hook

    for module, functions in mla_stand_ins.FUNCTIONS.items():
        for function in functions:
            target = f"vllm.models.{module}.{function.__name__}"
            _wrap_function(target, resolve(target), counted(function))
