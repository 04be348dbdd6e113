"""Lets vLLM's CUDA code paths run on a CPU. Its GPU libraries and attention kernels are stood in for, and no more.

Import this before vLLM.
"""

import importlib.util
import math
import mmap
import os
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch

from rope_kernels.integrations.engines import fallbacks
from tests.integrations.engines import formulas
from tests.integrations.engines.libraries import stub
from tests.integrations.engines.vllm import mla_stand_ins
from tests.support import oracle

# These kernels of vLLM round the activated gate before they multiply.
ROUNDED = ("silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul_with_clamp")
# Calls of the kernels below, which stand for vLLM's.
launches = Counter()
_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_C_cache_ops")}


def _define_ops():
    """From the schemas in vLLM's own library, which cannot load without a driver."""
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    with (folder / "_C_stable_libtorch.abi3.so").open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        schemas = set(re.findall(rb"\0([a-z][\w.]+\( *Tensor[ -~]*\) *-> *[ -~]+)(?=\0)", text))
    for schema in map(bytes.decode, schemas):
        _libraries["_C_cache_ops" if re.match("(reshape|concat)_and_cache", schema) else "_C"].define(schema)
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        _libraries["_C"].define(f"{name}(int capability) -> bool")
        _libraries["_C"].impl(name, lambda capability: True, "CompositeExplicitAutograd")


def _kernel(name, function, library="_C"):
    def counted(*args):
        if not fallbacks._is_checking:
            launches[name] += 1
        return function(*args)

    _libraries[library].impl(name, counted, "CPU")


def _rotary_embedding(positions, q, k, head_dim, table, is_neox, offset=0, inverse=False):
    for x in (q, k):
        if x is not None:
            x.copy_(formulas.rope(x, positions.flatten(), table, head_dim, is_neox, offset=offset, inverse=inverse))


def _rotary_embedding_out(positions, q, k, q_out, k_out, *geometry):
    _rotary_embedding(positions, q_out.copy_(q), None if k is None else k_out.copy_(k), *geometry)


def _rms_norm(out, x, weight, eps):
    out.copy_(oracle.rms_norm(x, eps, weight))


def _fp8(cache_dtype):
    return torch.float8_e5m2 if "e5m2" in cache_dtype else torch.float8_e4m3fn


def _write_cache(k, v, k_cache, v_cache, slots, cache_dtype, k_scale, v_scale):
    rows = (slots >= 0).nonzero()[:, 0]
    for x, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        if cache_dtype.startswith("fp8"):
            x = formulas.quantize(x, scale, _fp8(cache_dtype))
        cache[slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]] = x.view(cache.dtype)[rows]


def _quantize(out, x, scale, group_shape=None):
    out.copy_(formulas.quantize(x.reshape(len(x), scale.numel(), -1), scale, out.dtype).view(out.shape))


def _quantize_tokens(out, x, scales, scale_bound):
    for target, result in zip((out, scales), formulas.quantize_groups(x, x.shape[1], 1 / 512), strict=True):
        target.copy_(result)


def _quantize_groups(x, out, scales, group, floor, *_):
    for target, result in zip((out, scales), formulas.quantize_groups(x, group, floor), strict=True):
        target.copy_(result)


def _rms_norm_per_block_quant(out, x, weight, scales, eps, scale_bound, residual, group, transposed):
    y = oracle.rms_norm(x if residual is None else residual.add_(x), eps, weight).to(x.dtype)
    _quantize_groups(y, out, scales, group, 1 / 512)


def _scaled_mm(out, x, weight, x_scale, weight_scale, bias):
    by_block = x_scale.dim() == 2 and x_scale.shape[1] > 1
    assert not by_block or len(x) == 1 or x_scale.stride() == (1, len(x)), "CUTLASS reads no strides of the scales"
    weight_scale = weight_scale if by_block else weight_scale.reshape(1, -1)
    out.copy_(formulas.scaled_product(x, weight, x_scale, weight_scale, bias))


def _fused_qk_norm_rope(
    qkv, q_heads, k_heads, v_heads, head_dim, eps, q_weight, k_weight, table, is_neox, positions, *_
):
    q, k, _ = qkv.view(len(qkv), -1, head_dim).split([q_heads, k_heads, v_heads], dim=1)
    for x, weight in ((q, q_weight), (k, k_weight)):
        x.copy_(formulas.rope(oracle.rms_norm(x, eps, weight), positions, table, head_dim, is_neox))


def _silu_and_mul_quant(out, x, scale):
    _activation("silu_and_mul")(y := x.new_empty(out.shape), x)
    _quantize(out, y, scale)


def _silu_and_mul_per_block_quant(out, x, scales, group, scale_bound=None, transposed=False):
    """FP8 or INT8. The strides of `scales` say whether they are transposed."""
    groups = oracle.activate("silu_and_mul", x).float().unflatten(1, (-1, group))
    is_fp8 = out.dtype.is_floating_point
    limit = torch.finfo(out.dtype).max if is_fp8 else 127
    floor = 1 / (limit * 512) if is_fp8 else torch.finfo(torch.float32).eps
    scales.copy_((groups.abs().amax(dim=2) / limit).clamp(max=math.inf if scale_bound is None else scale_bound))
    codes = (groups / scales.clamp_(min=floor)[..., None]).clamp(-limit, limit).flatten(1)
    out.copy_(codes if is_fp8 else codes.round())


def _masked_silu_mul_quant(*_):
    raise NotImplementedError("persistent_masked_m_silu_mul_quant has no stand-in, since no test leaves it to vLLM")


def _define_kernels():
    _kernel("rotary_embedding", _rotary_embedding)
    _kernel("rotary_embedding_out", _rotary_embedding_out)
    _kernel("rms_norm", _rms_norm)
    _kernel("fused_add_rms_norm", formulas.add_and_normalize)
    _kernel("static_scaled_fp8_quant", _quantize)
    _kernel("dynamic_per_token_scaled_fp8_quant", _quantize_tokens)
    _kernel("per_token_group_fp8_quant", _quantize_groups)
    _kernel("rms_norm_per_block_quant", _rms_norm_per_block_quant)
    _kernel("cutlass_scaled_mm", _scaled_mm)
    _kernel("reshape_and_cache_flash", _write_cache, "_C_cache_ops")
    _kernel("fused_qk_norm_rope", _fused_qk_norm_rope)
    _kernel("silu_and_mul_quant", _silu_and_mul_quant)
    _kernel("silu_and_mul_per_block_quant", _silu_and_mul_per_block_quant)
    _kernel("persistent_masked_m_silu_mul_quant", _masked_silu_mul_quant)
    for name in {*oracle.GATED, *oracle.PLAIN} - {"swiglustep_and_mul", "gelu"}:  # vLLM has no such ops
        _kernel(name, _activation(name))
    for library, kernels in (("_C", mla_stand_ins.KERNELS), ("_C_cache_ops", mla_stand_ins.CACHE_KERNELS)):
        for name, kernel in kernels.items():
            _kernel(name, kernel, library)


def _activation(name):
    def kernel(out, x, *values):
        names = [argument.name for argument in getattr(torch.ops._C, name).default._schema.arguments[2:]]
        parameters = dict(zip(names, values, strict=False))
        if name in ROUNDED:
            gate, multiplier = oracle.GATED[name](*x.double().chunk(2, dim=-1), **parameters)
            out.copy_(gate.to(x.dtype) * multiplier)
        else:
            out.copy_(oracle.activate(name, x, **parameters))

    return kernel


def _attend(impl, layer, q, k, v, cache, sequence, output, **_):
    """Causal attention over the paged cache, for a batch whose metadata is one `formulas.Sequence`."""
    assert len({x.untyped_storage().data_ptr() for x in (q, output)}) == 2, "a real kernel writes as it reads"
    if sequence is None:
        return output.zero_()
    keys, values = cache.transpose(1, 2).flatten(0, 1).split(impl.head_size, dim=-1)
    if cache.dtype == torch.uint8:
        dtype = _fp8(layer.kv_cache_dtype)
        keys = keys.view(dtype).float() * layer._k_scale.reshape(-1, 1)
        values = values.view(dtype).float() * layer._v_scale.reshape(-1, 1)
    if q.dtype == torch.float8_e4m3fn:
        q = q.float().view(len(q), layer._q_scale.numel(), -1).mul(layer._q_scale.reshape(-1, 1)).view(q.shape)
    return output.copy_(sequence.attend(q, keys, values, impl.scale))


def _replace_attention():
    from vllm.v1.attention.backends import flash_attn, flashinfer, triton_attn

    for impl in (flash_attn.FlashAttentionImpl, flashinfer.FlashInferImpl, triton_attn.TritonAttentionImpl):
        impl.forward = _attend
    flashinfer.get_device_sm_count = flashinfer.get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_, **__: 132
    flashinfer._get_multi_ctas_kv_counter_buffer = lambda *_: None
    triton_attn.triton_reshape_and_cache_flash = torch.ops._C_cache_ops.reshape_and_cache_flash


def _inspect_models_here():
    """vLLM would start a process for that, which has none of these stand-ins."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def _let_mamba_import():
    """Its kernels read their Triton configs at import, and with no driver vLLM has a placeholder for Triton."""
    from vllm.triton_utils import triton

    triton.Config = lambda kwargs, num_stages=1, **options: SimpleNamespace(kwargs=kwargs, num_stages=1, **options)


def _pretend_to_be_an_h100():
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "H100")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        is_pin_memory_available = classmethod(lambda cls: False)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)

    vllm.platforms._current_platform = Platform()
    torch.accelerator.empty_cache = torch.accelerator.max_memory_allocated = lambda: 0


# Or vLLM would report its use, and look for FlashInfer's kernels online.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HAS_FLASHINFER_CUBIN="1")
_define_ops()
_define_kernels()
stub("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch")
stub("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
_pretend_to_be_an_h100()
stub("flashinfer", "flashinfer.decode", "flashinfer.prefill", "flashinfer.utils", "flashinfer.rope")
_let_mamba_import()
_replace_attention()
_inspect_models_here()
