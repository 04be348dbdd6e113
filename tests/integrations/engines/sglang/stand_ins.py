"""Lets SGLang's CUDA code paths run on a CPU. Its GPU libraries and kernels are stood in for, and no more.

Import this before SGLang.
"""

import importlib
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import transformers.image_utils  # noqa: F401, so that it has seen that torchvision is missing

from rope_kernels.integrations.engines import fallbacks
from tests.integrations.engines import formulas, latent_caches
from tests.integrations.engines.libraries import stub
from tests.support import oracle

# Calls of the kernels below, which stand for SGLang's.
launches = Counter()


def _kernel(module, name, function):
    def counted(*args, **kwargs):
        if not fallbacks._is_checking:
            launches[name] += 1
        return function(*args, **kwargs)

    setattr(module, name, counted)


def _rope(q, k, cos_sin_cache, positions, *, is_neox, rope_dim=0):
    _rope_any_head(positions, q, k, q.shape[-1], cos_sin_cache, is_neox)


def _rope_any_head(positions, q, k, head_dim, table, is_neox, *mrope):
    for x in (q, k):
        x.copy_(formulas.rope(x, positions, table, head_dim, is_neox, *mrope))


def _rope_and_write(q, k, v, k_cache, v_cache, table, positions, slots, **options):
    _rope(q, k, table, positions, **options)
    k_cache[slots], v_cache[slots] = k.flatten(1), v.flatten(1)


def _mrope(q, k, table, positions, section, head_dim, rotary_dim, alternating, glm, is_neox, axis_map):
    if not glm:
        return _rope_any_head(positions, q, k, head_dim, table, is_neox, section, alternating)
    angles = oracle.gather(table, positions.T, [(axis, pair) for pair, axis in enumerate(axis_map.tolist())])
    for x in (q, k):
        x.copy_(oracle.rotate(x.double().view(len(x), -1, head_dim), *angles, interleaved=not is_neox).view(x.shape))


def _qk_norm(q, k, q_weight, k_weight, head_dim, eps):
    for x, weight in ((q, q_weight), (k, k_weight)):
        x.copy_(oracle.rms_norm(x, eps, weight))


def _store_cache(k, v, k_cache, v_cache, slots, **_):
    rows = slots != 0
    k_cache[slots[rows]], v_cache[slots[rows]] = k[rows], v[rows]


def set_kv_concat_q(rows, loc, k_nope, k_rope, q_nope, q_rope, q_out, warps, ranks=1, rank=0):
    """In BF16, or in FP8 with no scale. Ranks take the slots in turn."""
    q, k = torch.cat([q_nope, q_rope], dim=2), torch.cat([k_nope, k_rope], dim=1)
    one = torch.ones(1, dtype=torch.float32) if rows.itemsize == 1 else None
    q_out.copy_(q if one is None else formulas.quantize(q, one, q_out.dtype))
    latent_caches.write_plain(rows[:, None, : k.shape[1]], (loc // ranks).where(loc % ranks == rank, -1), k, one)


def _activation(name):
    return lambda x, out: out.copy_(oracle.activate(name, x))


def _take_cuda_paths():
    from sglang.kernels import fused_op
    from sglang.kernels.ops.attention import rope
    from sglang.srt.layers import activation, layernorm, qk_norm
    from sglang.srt.layers.attention import fused_set_kv_buffer
    from sglang.srt.layers.rotary_embedding import base, mrope
    from sglang.srt.mem_cache import memory_pool

    fused_op._platform_key = lambda: "cuda"
    for module in (base, qk_norm, fused_set_kv_buffer, memory_pool):
        module._is_cuda = True
    base.apply_rope_with_cos_sin_cache_inplace = rope.apply_rope_with_cos_sin_cache_inplace
    qk_norm.can_use_fused_inplace_qknorm = memory_pool.can_use_store_cache = lambda *_: True
    layernorm._jit_rmsnorm_family_available = lambda _: False
    layernorm.rmsnorm = lambda x, weight, eps: oracle.rms_norm(x, eps, weight).to(x.dtype)
    _kernel(layernorm, "fused_add_rmsnorm", formulas.add_and_normalize)
    _kernel(rope, "apply_rope_inplace", _rope)
    _kernel(rope, "apply_rope_inplace_with_kvcache", _rope_and_write)
    _kernel(rope, "rotary_embedding", _rope_any_head)
    _kernel(mrope, "triton_mrope_fused", _mrope)
    _kernel(qk_norm, "fused_inplace_qknorm", _qk_norm)
    _kernel(memory_pool, "store_cache", _store_cache)
    quantizer = importlib.import_module("sglang.kernels.ops.quantization.per_token_group_quant")
    _kernel(quantizer, "_per_token_group_quant_custom_op", lambda **_: None)
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        _kernel(activation, name, _activation(name))


def _quantize_tokens(x):
    return formulas.quantize_groups(x, x.shape[1])


def _quantize_groups(x, group, **_):
    return formulas.quantize_groups(x, group)


def _quantize_statically(x, scale, repeat_scale=False):
    return formulas.quantize(x, scale, torch.float8_e4m3fn), scale


def _multiply_blocks(x, weight, x_scale, weight_scale, block, output_dtype, output=None):
    return formulas.scaled_product(x, weight.T, x_scale, weight_scale.T).to(output_dtype)


def _multiply(x, weight, x_scale, weight_scale, out_dtype, bias):
    return formulas.scaled_product(x, weight, x_scale, weight_scale.view(1, -1), bias).to(out_dtype)


def _stand_in_for_fp8():
    """An H100 has CUTLASS for scales by tensor and by channel, and DeepGEMM for blocks."""
    from sglang.srt.layers.quantization import fp8, fp8_utils

    fp8_utils._is_cuda = fp8_utils.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM = True
    fp8.cutlass_fp8_supported = lambda: True
    fp8.get_device_capability = lambda: (9, 0)
    defaults = list(fp8_utils.apply_fp8_linear.__defaults__)
    fp8_utils.apply_fp8_linear.__defaults__ = (*defaults[:3], True, *defaults[4:])
    fp8_utils.get_w8a8_channelwise_fp8_config = lambda **_: None
    _kernel(fp8_utils, "sglang_per_token_quant_fp8", _quantize_tokens)
    _kernel(fp8_utils, "sglang_per_token_group_quant_fp8", _quantize_groups)
    _kernel(fp8_utils, "static_quant_fp8", _quantize_statically)
    _kernel(fp8_utils, "fp8_scaled_mm", _multiply)
    _kernel(fp8_utils, "w8a8_block_fp8_matmul_deepgemm", _multiply_blocks)


def _stand_in_for_mla_modules():
    """These functions of SGLang compile a module, and then call its kernel."""
    module = SimpleNamespace()
    _kernel(module, "set_mla_kv_concat_q", set_kv_concat_q)
    _kernel(module, "set_mla_kv_concat_q_fp8", set_kv_concat_q)
    _kernel(module, "run", lambda *_: None)
    _kernel(module, "forward", lambda *_: None)
    _kernel(module, "forward_with_q", lambda *_: None)
    concat = importlib.import_module("sglang.kernels.ops.attention.set_mla_kv_concat_q")
    store = importlib.import_module("sglang.kernels.ops.attention.dsv4.attn")
    concat.set_mla_kv_concat_q_module = concat.set_mla_kv_concat_q_fp8_module = lambda *_: module
    concat.can_use_set_mla_kv_concat_q = concat.can_use_set_mla_kv_concat_q_fp8 = lambda *_: True
    store._jit_fused_store_module = lambda **_: module
    norm_rope = importlib.import_module("sglang.kernels.ops.attention.dsv4.norm_rope")
    norm_rope._jit_main_k_norm_rope_flashmla_module = lambda *_: module
    norm_rope._jit_main_k_norm_rope_q_flashmla_module = lambda *_: module


# SGLang takes some kernels from vLLM if it finds it.
sys.modules["vllm"] = None
stub("torchvision", "torchvision.io", "torchvision.transforms", "torchvision.transforms.functional", "sgl_kernel")
stub("uvicorn")  # the model runner imports it, and some models and backends import that
_take_cuda_paths()
_stand_in_for_fp8()
_stand_in_for_mla_modules()
