"""The geometries of real models, and one small geometry of each op."""

import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.calls import OWN_TABLE, ActivationCall, FusedCall, Geometry, RotaryCall
from tests.support.indexer_calls import IndexerCall
from tests.support.latent_calls import LatentCall
from tests.support.norm_calls import NormCall
from tests.support.quantized_calls import QuantizedActivationCall, QuantizedTailCall


def by_format(plain, quantized):
    """A `Call` that is the second where the options quantize or mask."""

    def new_call(op, options, *others):
        return (quantized if options.get("quantize") or options.get("masked") else plain)(op, options, *others)

    return new_call


def rope(q_heads, k_heads, head_dim, **options):
    return Geometry(
        rk.RoPEForward, RotaryCall, {"num_heads": q_heads, "num_kv_heads": k_heads, "head_dim": head_dim, **options}
    )


def fused(q_heads, k_heads, head_dim, **options):
    return Geometry(rk.FusedRoPEForward, FusedCall, rope(q_heads, k_heads, head_dim, **options).options)


def vision(heads, head_dim, **options):
    return Geometry(rk.VisionRoPEForward, RotaryCall, {"num_heads": heads, "head_dim": head_dim, **options})


def tail(heads, head_dim, **options):
    new_call = by_format(RotaryCall, QuantizedTailCall)
    return Geometry(rk.TailRoPEForward, new_call, {"num_heads": heads, "head_dim": head_dim, **options})


def latent(heads, **options):
    return Geometry(rk.LatentRoPEForward, LatentCall, {"num_heads": heads, **options})


def indexer(heads, **options):
    return Geometry(rk.IndexerRoPEForward, IndexerCall, {"num_heads": heads, **options})


def activation(name, width, **options):
    new_call = by_format(ActivationCall, QuantizedActivationCall)
    return Geometry(rk.ActivationForward, new_call, {"name": name, "width": width, **options})


def norm(width, **options):
    return Geometry(rk.NormForward, NormCall, {"width": width, **options})


def table(theta, scaling=None):
    return {"frequencies": rk.Frequencies(theta, scaling), "max_positions": 16384}


_LLAMA = table(5e5, rk.Llama3(factor=8, original_max_positions=8192))
_DEEPSEEK = table(1e4, rk.YaRN(factor=40, original_max_positions=4096, amplitude=1.0))
_COMPRESSED = table(1.6e5, rk.YaRN(factor=16, original_max_positions=65536, amplitude=1.0))

ROTARY_MODELS = {
    "llama-8b": rope(32, 8, 128, **_LLAMA),
    "llama-70b": rope(64, 8, 128, **_LLAMA),
    "qwen3-32b": rope(64, 8, 128, **table(1e6)),
    "qwen3-235b": rope(64, 4, 128, **table(1e6)),
    "qwen2.5-vl": rope(28, 4, 128, mrope_section=[16, 24, 24], **table(1e6)),
    "qwen3-vl": rope(32, 8, 128, mrope_section=[24, 20, 20], mrope_interleaved=True, **table(5e6)),
    "qwen3.5": rope(24, 4, 256, rotary_dim=64, mrope_section=[11, 11, 10], mrope_interleaved=True, **table(1e7)),
    "gpt-oss": rope(64, 8, 64, **table(1.5e5, rk.YaRN(factor=32, original_max_positions=4096, truncate=False))),
    "gemma-4-local": rope(32, 16, 256, **table(1e4)),
    "gemma-4-global": rope(32, 4, 512, **table(1e6, rk.Proportional(fraction=0.25))),
    "deepseek-v3.2": rope(128, 1, 64, interleaved=True, **_DEEPSEEK),
    "deepseek-v3.2-whole-q": rope(128, 0, 192, rotary_dim=64, rotary_offset=128, interleaved=True, **_DEEPSEEK),
    "minimax-m3": rope(64, 4, 128, rotary_dim=64, **table(5e6)),
    "kimi-k3": vision(12, 128, **OWN_TABLE),
    "kimi-k3-freqs": vision(12, 128),
    "kimi-k2.5": vision(16, 72, **OWN_TABLE),
    "kimi-k2.5-freqs": vision(16, 72),
    "qwen2.5-vl-vision": vision(16, 80, layout="qwen_vl", **OWN_TABLE),
    "qwen3-vl-vision-72": vision(16, 72, layout="qwen_vl", **OWN_TABLE),
    "qwen3-vl-vision-64": vision(16, 64, layout="qwen_vl", **OWN_TABLE),
    "qwen3-vl-vision-freqs": vision(16, 72, layout="qwen_vl"),
    "v4-query": tail(64, 512),
    "v4-output": tail(64, 512, inverse=True, **_COMPRESSED),
    "v4-query-tp8": tail(8, 512, **table(1e4)),
    "v4-index-query": tail(32, 128, **_COMPRESSED),
    "v4-index-query-tp8": tail(4, 128, inverse=True),
    "v4-kv": tail(1, 512, **table(1e4)),
    "v4-index-key": tail(1, 128),
}

COLUMNS, MXFP8 = rk.FP8(layout="columns"), rk.FP8(32, power_of_two=True, layout="tiled")
# Each format in each of its layouts.
FORMATS = {
    "static": rk.StaticFP8(),
    "fp8": rk.FP8(),
    "fp8-columns": COLUMNS,
    "fp8-packed": rk.FP8(power_of_two=True, layout="packed"),
    "fp8-64-powers": rk.FP8(64, power_of_two=True, floor=1e-4, layout="columns"),
    "mxfp8": MXFP8,
    "per-token": rk.FP8(None),
    **{f"mxfp4-{layout}": rk.MXFP4(layout=layout) for layout in ("rows", "columns", "packed", "tiled")},
    **{f"nvfp4-{layout}": rk.NVFP4(layout=layout) for layout in ("rows", "columns", "packed", "tiled")},
}

EVERY_OP = {
    "rope": rope(4, 2, 64, **OWN_TABLE),
    "rope-callers-table": rope(4, 2, 64, rotary_dim=32),
    "vision": vision(3, 64, **OWN_TABLE),
    "vision-freqs": vision(3, 64),
    "vision-cos-sin": vision(3, 64, layout="qwen_vl", cos_sin_dtype=torch.bfloat16),
    "tail": tail(3, 128, **OWN_TABLE),
    "tail-cos-sin": tail(3, 128),
    "fused": fused(4, 2, 64, cache_dtype=torch.float8_e4m3fn),
    "activation": activation("silu_and_mul", 256),
    "activation-fp8": activation("silu_and_mul", 256, quantize=COLUMNS),
    "activation-masked": activation("silu_and_mul", 256, quantize=rk.NVFP4(layout="tiled"), masked=True),
    "tail-fp8": tail(3, 128, quantize=FORMATS["fp8-packed"], **OWN_TABLE),
    "norm": norm(256, residual=True),
    "norm-fp8": norm(384, residual=True, quantize=COLUMNS),
    "latent": latent(3, latent_dim=64, nope_dim=32, cache_format=FORMATS["static"]),
    "latent-v4": latent(3, latent_dim=448, norm="row", cache_format="v4", **OWN_TABLE),
    "latent-sparse": latent(2, norm="latent", indexer=indexer(3, cache_scales="fp32", topk=8).construct()),
    "indexer": indexer(3, interleaved=True, cache_scales="fp32", topk=8, **OWN_TABLE),
}

FP8 = torch.float8_e4m3fn

WIDE = {
    "neox": rope(32, 8, 128, **OWN_TABLE),
    "adjacent-fp16": rope(
        128, 1, 64, interleaved=True, dtype=torch.float16, table_dtype=torch.float16, fma_order="sin"
    ),
    "partial-fp32": rope(3, 0, 192, rotary_dim=64, rotary_offset=64, dtype=torch.float32, table_dtype=torch.bfloat16),
    "mrope": rope(28, 4, 128, mrope_section=[16, 24, 24], fma_order="complex"),
    "mrope-interleaved": rope(32, 8, 128, mrope_section=[24, 20, 20], mrope_interleaved=True),
    "moonvit": vision(12, 128, **OWN_TABLE),
    "moonvit-freqs": vision(12, 128),
    "qwen-vl": vision(16, 64, layout="qwen_vl", **OWN_TABLE),
    "tail": tail(64, 512, inverse=True),
    "tail-table": tail(1, 128, **OWN_TABLE),
    "fused": fused(32, 8, 128, cache_dtype=torch.bfloat16),
    "fused-fp8": fused(8, 2, 512, cache_dtype=FP8, v_norm=True, dtype=torch.float16),
    "gated": activation("silu_and_mul", 14336, round_activation=True),
    "alternating": activation("swigluoai_and_mul", 2880, dtype=torch.float16),
    "plain": activation("gelu_new", 4096, dtype=torch.float32),
}
NARROW = {
    "odd-offset": rope(2, 1, 21, rotary_dim=6, rotary_offset=7, interleaved=True),
    "80/20": rope(3, 2, 80, rotary_dim=20),
    "qwen-vl-72": vision(16, 72, layout="qwen_vl", **OWN_TABLE),
    "fused-odd-fp8": fused(2, 1, 21, rotary_dim=6, rotary_offset=7, cache_dtype=FP8),
    "fused-no-norm": fused(2, 1, 72, qk_norm=False, rotary_dim=36),
    "width-7": activation("swigluoai_and_mul", 7),
}

MIMO_V = {"v_head_dim": 128, "v_multiplier": 0.707}
ENGINE_FORMS = {
    "short-slots": fused(4, 2, 128, cache_dtype=torch.bfloat16, short_slots=True),
    "padding-slot": fused(4, 2, 128, cache_dtype=torch.bfloat16, short_slots=True, padding_slot=0),
    "padding-slot-fp8": fused(4, 2, 64, cache_dtype=FP8, padding_slot=7),
    "per-head-scales": fused(6, 3, 128, cache_dtype=FP8, per_head_scales=True),
    "e5m2": fused(4, 2, 64, cache_dtype=torch.float8_e5m2),
    "fp32-weights": fused(4, 2, 128, weight_dtype=torch.float32, weight_offset=1.0),
    "narrow-v": fused(4, 2, 192, rotary_dim=64, v_head_dim=128, cache_dtype=torch.bfloat16),
    "narrow-normed-v": fused(3, 1, 64, v_head_dim=20, v_norm=True, cache_dtype=FP8),
    "mimo-v2": fused(4, 2, 192, rotary_dim=64, qk_norm=False, cache_dtype=FP8, **MIMO_V),
    "v-out": fused(4, 2, 256, v_norm=True, v_out=True, cache_dtype=torch.bfloat16),
    "v-out-alone": fused(5, 1, 192, rotary_dim=64, qk_norm=False, v_out=True, q_dtype=FP8, **MIMO_V),
    "gated-q": fused(4, 1, 256, rotary_dim=64, q_gate=True, weight_offset=1.0, cache_dtype=torch.bfloat16),
    "gated-fp8-q": fused(3, 3, 64, q_gate=True, q_dtype=FP8, per_head_scales=True, cache_dtype=FP8),
    "gated-q-alone": fused(3, 0, 72, rotary_dim=36, q_gate=True, qk_norm=False),
    "fp8-q": fused(4, 2, 128, q_dtype=FP8, cache_dtype=FP8),
    "fp8-q-alone": fused(6, 2, 64, q_dtype=FP8, qk_norm=False, per_head_scales=True, cache_dtype=torch.bfloat16),
    "no-rope": fused(4, 2, 128, rotary_dim=0, cache_dtype=torch.bfloat16),
    "no-rope-no-norm": fused(4, 2, 72, rotary_dim=0, qk_norm=False, interleaved=True, cache_dtype=FP8),
}

QUANTIZED = {
    "tail-groups": tail(6, 512, quantize=COLUMNS, inverse=True, takes_table=True, out_groups=2),
    **{f"silu-{name}": activation("silu_and_mul", 2048, quantize=fmt) for name, fmt in FORMATS.items()},
    **{
        f"masked-{name}": activation("gelu_new", 384, quantize=FORMATS.get(name), masked=True)
        for name in ("plain", "static", "fp8-columns", "per-token", "nvfp4-tiled")
    },
    "per-token-widest": activation("situ_and_mul", 65536, quantize=rk.FP8(None), dtype=torch.float32),
    "per-token-odd": activation("silu_and_mul", 65535, quantize=rk.FP8(None)),
    "per-token-most-held": activation("gelu_and_mul", 32768, quantize=rk.FP8(None), round_activation=True, masked=True),
    **{
        f"tail-{name}{'-round-trip' * trip}": tail(64, 512, quantize=FORMATS[name], round_trip=trip, **OWN_TABLE)
        for name in ("static", "fp8-columns", "mxfp8", "mxfp4-rows", "nvfp4-tiled")
        for trip in (False, True)
    },
}

_STATIC = FORMATS["static"]
INDEXERS = {
    "indexer-v3.2": indexer(64, cache_scales="fp32", topk=2048, weight_scale=2**-6.5),
    "indexer-v4": indexer(64, rotary_offset=64, interleaved=True, **_COMPRESSED),
    "indexer-odd": indexer(
        5, rotary_dim=48, rotary_offset=8, cache_scales="ue8m0", topk=5, short_slots=True, dtype=torch.float16
    ),
}
_V4 = {"latent_dim": 448, "nope_dim": 448}
_RECIPROCAL = {"q_format": _STATIC, "cache_format": _STATIC, "reciprocal_q_scale": True}
_GLM_INDEXER = indexer(32, interleaved=True, cache_scales="ue8m0", topk=2048, eps=1e-3).construct()
# The options that one family of models has.
MODEL_FORMS = {
    "form-v3.2-indexer": latent(16, norm="latent", cache_format="v3.2", indexer=INDEXERS["indexer-v3.2"].construct()),
    "form-glm-5-indexer": latent(
        8, nope_dim=512, norm="latent", q_format=_STATIC, table_dtype=torch.bfloat16, indexer=_GLM_INDEXER
    ),
    "form-v4": latent(8, **_V4, q_norm=True, padded_heads=64, cache_format="v4", short_slots=True),
    "form-v4-in-place": latent(5, **_V4, q_norm=True, eps=1e-3),
    "form-v4-fp8": latent(3, **_V4, q_norm=True, **_RECIPROCAL),
    "form-v4.1": latent(3, **_V4, padded_heads=4, cache_format="v4.1", norm="row"),
    "form-v4.1-fp4": latent(0, latent_dim=448, cache_format="v4.1-fp4", compress_ratio=2, short_slots=True),
    "form-kimi-k3": latent(12, nope_dim=512, rotate=False, **_RECIPROCAL, reciprocal_cache_scale=True),
    "form-glm-5-next": latent(0, rotary_dim=0, norm="latent", cache_format="v3.2"),
    "form-no-k-pe": latent(3, rotary_dim=0, nope_dim=512, q_format=_STATIC, padded_heads=4),
    "form-odd": latent(
        3, latent_dim=37, rotary_dim=6, nope_dim=5, q_norm=True, padded_heads=5, interleaved=False, dtype=torch.float32
    ),
}
LATENT = {
    "deepseek-v3.2": latent(128, norm="latent", cache_format="v3.2", **_DEEPSEEK),
    "deepseek-absorbed": latent(16, nope_dim=512, **_DEEPSEEK),
    "deepseek-absorbed-fp8": latent(128, nope_dim=512, q_format=_STATIC, cache_format=_STATIC),
    "glm-5": latent(64, norm="latent", eps=1e-5, nope_dim=192, table_dtype=torch.bfloat16),
    "mistral-4": latent(32, latent_dim=256, norm="latent", cache_format=_STATIC, short_slots=True),
    "minicpm3": latent(40, latent_dim=256, rotary_dim=32, interleaved=False, norm="latent", dtype=torch.float16),
    "deepseek-v4": latent(0, latent_dim=448, norm="row", cache_format="v4", **_COMPRESSED),
    "deepseek-v4-query": latent(8, latent_dim=448, nope_dim=448, cache_format="v4", short_slots=True),
    "latent-padding-slot": latent(3, nope_dim=64, padding_slot=0),
    "latent-padding-slot-v4": latent(0, latent_dim=448, cache_format="v4", short_slots=True, padding_slot=7),
    "latent-nope": latent(16, nope_dim=512, rotate=False, q_format=_STATIC, cache_format=_STATIC),
    "latent-nope-normed": latent(3, rotate=False, norm="row", interleaved=False, **OWN_TABLE),
    "latent-nope-v4": latent(0, latent_dim=448, rotate=False, cache_format="v4"),
    "latent-complex": latent(3, latent_dim=448, norm="row", cache_format="v4", table_dtype=torch.complex64),
    "latent-mrope": latent(5, mrope_section=[12, 10, 10], mrope_interleaved=True, cache_format="v3.2"),
    "latent-odd": latent(
        3, latent_dim=37, rotary_dim=6, nope_dim=5, norm="row", q_format=_STATIC, cache_format=_STATIC, inverse=True
    ),
    "latent-widest-norm": latent(1, latent_dim=768, rotary_dim=256, norm="row", dtype=torch.float32, fma_order="sin"),
    "latent-wide": latent(2, latent_dim=2200, rotary_dim=200, nope_dim=24, interleaved=False),
    **MODEL_FORMS,
}

NORMS = {
    "norm": norm(4096),
    "norm-gemma": norm(5376, residual=True, eps=1e-5, weight_offset=1.0),
    "norm-residual-out": norm(4096, residual=True, residual_out=True),
    "norm-residual-out-fp8": norm(1024, residual=True, residual_out=True, quantize=FORMATS["per-token"]),
    "norm-head": norm(128, dtype=torch.float16),
    "norm-odd": norm(1001, residual=True),
    "norm-unaligned": norm(2048, residual=True, alignment=4, pdl=False),
    "norm-widest": norm(32768, residual=True, quantize=FORMATS["per-token"]),
    "norm-per-token-odd": norm(21, quantize=FORMATS["per-token"]),
    **{
        f"norm-{name}": norm(7168, residual=True, quantize=FORMATS[name])
        for name in ("static", "fp8-columns", "per-token", "mxfp8", "nvfp4-tiled")
    },
}

# What `python -m tools.machine_code` compiles: every branch of every kernel.
COMPILED = {
    **WIDE,
    **NARROW,
    **ENGINE_FORMS,
    **QUANTIZED,
    **LATENT,
    **INDEXERS,
    **NORMS,
    **{f"{name}-no-pdl": WIDE[name].but(pdl=False) for name in ("neox", "fused", "gated")},
    "fused-v-norm-alone": fused(4, 2, 128, qk_norm=False, v_norm=True, cache_dtype=torch.bfloat16),
    "fused-qwen3.5": fused(6, 1, 256, rotary_dim=64, weight_offset=1.0, mrope_section=[11, 11, 10]),
    "fused-no-k": fused(3, 0, 128, norm_weights=False),
    **{
        f"{name}-{len(given)}-{dtype}": activation(name, 4096, dtype=dtype, **given)
        for name, given in oracle.ACTIVATIONS
        for dtype in (torch.bfloat16, torch.float32)
    },
}
