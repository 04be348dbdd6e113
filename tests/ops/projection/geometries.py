"""Projections of real models, and those that reach every branch."""

import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.calls import OWN_TABLE, Layout
from tests.support.geometries import COLUMNS, ENGINE_FORMS, FORMATS, FP8, NARROW, activation, fused
from tests.support.projection_calls import projection

BF16 = torch.bfloat16
GAPS = Layout(flat=True, gap=16, offset=16, index_dtype=torch.int32)

MODELS = {
    "llama-8b-qkv": projection(4096, fused(32, 8, 128, qk_norm=False, cache_dtype=BF16, **OWN_TABLE)),
    "qwen3-8b-qkv": projection(4096, fused(32, 8, 128, cache_dtype=BF16, **OWN_TABLE)),
    "qwen3-32b-tp4-gate-up": projection(5120, activation("silu_and_mul", 6400)),
    "qwen3-32b-tp4-down": projection(6400, 5120),
    "qwen3-32b-tp4-qkv": projection(5120, fused(16, 2, 128, cache_dtype=BF16, **OWN_TABLE)),
    "qwen3-32b-tp2-qkv": projection(5120, fused(32, 4, 128, cache_dtype=BF16, **OWN_TABLE)),
    "qwen3-0.6b-qkv": projection(1024, fused(16, 8, 128, cache_dtype=BF16, **OWN_TABLE)),
    "qwen3-8b-tp4-gate-up": projection(4096, activation("silu_and_mul", 3072)),
    "qwen3-8b-output": projection(4096, 4096),
    "gpt-oss-qkv": projection(2880, fused(64, 8, 64, qk_norm=False, cache_dtype=FP8), bias=True),
}

SMALL = {
    "plain": projection(1032, 37, bias=True),
    "gated": projection(264, activation("silu_and_mul", 96)),
    "prologue": projection(264, fused(4, 2, 128, cache_dtype=FP8, **OWN_TABLE), bias=True),
}

BRANCHES = {
    **SMALL,
    "plain-8": projection(8, 1),
    "plain-fp16": projection(2056, 264, dtype=torch.float16),
    "plain-unaligned": projection(200, 24, alignment=4, pdl=False),
    "gated-7": projection(72, activation("silu_and_mul", 7), bias=True),
    "alternating-7": projection(72, activation("swigluoai_and_mul", 7)),
    "alternating": projection(520, activation("swigluoai_and_mul", 120, dtype=torch.float16), bias=True),
    "ungated": projection(136, activation("gelu_new", 100), bias=True),
    **{
        name: projection(136, each, bias=True) for name, each in ENGINE_FORMS.items() if each.options.get("cache_dtype")
    },
    "fp32-weights": projection(72, ENGINE_FORMS["fp32-weights"].but(cache_dtype=BF16)),
    "odd": projection(72, NARROW["fused-odd-fp8"], bias=True),
    "72": projection(72, fused(3, 1, 72, cache_dtype=BF16, v_norm=True)),
    "80/20": projection(72, fused(3, 2, 80, rotary_dim=20, qk_norm=False, cache_dtype=BF16)),
    "adjacent": projection(72, fused(3, 1, 128, interleaved=True, rotary_dim=64, cache_dtype=BF16)),
    "mrope": projection(
        72, fused(3, 1, 256, rotary_dim=64, mrope_section=[11, 11, 10], mrope_interleaved=True, cache_dtype=BF16)
    ),
    "16": projection(72, fused(5, 2, 16, cache_dtype=torch.float16, dtype=torch.float16)),
    "130": projection(4096, fused(16, 2, 130, cache_dtype=BF16)),
    "191/2": projection(520, fused(16, 2, 191, rotary_dim=2, cache_dtype=BF16, qk_norm=False, v_norm=True)),
    "512": projection(72, fused(2, 1, 512, cache_dtype=BF16, v_norm=True)),
    "1024": projection(72, fused(1, 1, 1024, cache_dtype=BF16)),
}

QUANTIZING = {
    f"quantizing-{name}": projection(136, activation(formula, 384, quantize=FORMATS[name]), bias=True)
    for name, formula in {
        "static": "silu_and_mul",
        "fp8-columns": "silu_and_mul",
        "fp8-packed": "gelu_new",
        "mxfp8": "swigluoai_and_mul",
        "mxfp4-rows": "gelu_and_mul",
        "nvfp4-tiled": "silu_and_mul",
    }.items()
}

SMALL_FP8 = {
    "block": projection(
        384, activation("fatrelu_and_mul", 256, quantize=COLUMNS), weight_format="fp8_block", x_format=COLUMNS
    ),
    "channel": projection(272, 200, weight_format="fp8_channel", bias=True, constant_weights=True),
    "tensor": SMALL["prologue"].but(in_features=272, weight_format="fp8_tensor", x_format=rk.StaticFP8()),
}

FP8_FORMS = {
    **SMALL_FP8,
    "block-16-bit": projection(1040, 300, weight_format="fp8_block", dtype=torch.float16),
    "block-prologue": SMALL["prologue"].but(in_features=640, weight_format="fp8_block", x_format=rk.FP8()),
    "block-per-token": projection(
        400, activation("silu_and_mul", 208), weight_format="fp8_block", x_format=rk.FP8(None)
    ),
    "block-odd": projection(200, activation("silu_and_mul", 100), weight_format="fp8_block", bias=True),
    "block-packed": projection(1280, 136, weight_format="fp8_block", x_format=FORMATS["fp8-packed"]),
    "channel-tiled": projection(
        640, 72, weight_format="fp8_channel", x_format=rk.FP8(power_of_two=True, layout="tiled")
    ),
    "channel-per-token": SMALL["gated"].but(in_features=272, weight_format="fp8_channel", x_format=rk.FP8(None)),
    "channel-partial": BRANCHES["adjacent"].but(in_features=144, weight_format="fp8_channel"),
    "tensor-unaligned": projection(72, 24, weight_format="fp8_tensor", x_format=rk.FP8(None), alignment=4, pdl=False),
}

_W8A8 = {"weight_format": "fp8_block", "x_format": COLUMNS, "constant_weights": True}
FP8_MODELS = {
    "qwen3-8b-fp8-qkv": MODELS["qwen3-8b-qkv"].but(**_W8A8),
    "qwen3-8b-fp8-output": projection(4096, 4096, weight_format="fp8_block"),
    "qwen3-8b-fp8-gate-up": projection(4096, activation("silu_and_mul", 12288, quantize=COLUMNS), **_W8A8),
    "llama-8b-fp8-down": projection(14336, 4096, weight_format="fp8_channel", x_format=rk.FP8(None)),
}

# Those that take 128 tokens.
WIDE_MODELS = {
    **{
        f"constant-{name}": MODELS[name].but(constant_weights=True)
        for name in ("qwen3-8b-qkv", "qwen3-8b-output", "gpt-oss-qkv")
    },
    "constant-llama-8b-gate-up": projection(4096, activation("silu_and_mul", 14336), constant_weights=True),
    "constant-llama-8b-fp8-down": FP8_MODELS["llama-8b-fp8-down"].but(constant_weights=True),
}
SMALL_WIDE = {
    **{f"constant-{name}": each.but(constant_weights=True) for name, each in SMALL.items()},
    "constant-static": projection(272, 200, weight_format="fp8_tensor", x_format=rk.StaticFP8(), constant_weights=True),
}

# Several chains of MMAs in each warp, and then part of one.
LONG = {
    "long": projection(2**18 + 520, 37, bias=True),
    "long-gated": projection(2**18 + 72, activation("silu_and_mul", 24)),
    "long-prologue": projection(2**16 + 72, fused(1, 1, 1024, cache_dtype=BF16)),
}

ACTIVATIONS = {
    f"{name}-{len(given)}": projection(72, activation(name, 40, **given)) for name, given in oracle.ACTIVATIONS
}
