"""Activations and tail RoPE with quantized outputs. A label is a kind of case, and then its geometry."""

import rope_kernels as rk
from benchmark.suites.quantized.activation import MXFP8, Groups, Masked, PerToken, QuantizedGate, Situ, Static
from benchmark.suites.quantized.tail import InverseTail, RoundTrip

COLUMNS, PACKED = rk.FP8(layout="columns"), rk.FP8(power_of_two=True, layout="packed")

WORKLOADS = [
    *(
        Groups(label=f"SiLU to FP8/128, {each.layout}, {width}", format=each, width=width, quick=width == 2048)
        for each in (COLUMNS, PACKED)
        for width in (2048, 18432)
    ),
    Masked(label="masked SiLU to FP8/128, 32x512x2048", format=COLUMNS, width=2048),
    Situ(label="situ to FP8/128, 3072", format=rk.FP8(), width=3072),
    *(PerToken(label=f"SiLU to FP8 per token, {width}", format=rk.FP8(None), width=width) for width in (2048, 14336)),
    Static(label="SiLU to static FP8, 14336", format=rk.StaticFP8(), width=14336),
    MXFP8(label="SiLU to MXFP8, 12288", format=rk.FP8(32, power_of_two=True, layout="tiled"), width=12288),
    *(
        QuantizedGate(label=f"SiLU to FP4, {type(each).__name__}, 14336", format=each, width=14336)
        for each in (rk.NVFP4(layout="tiled"), rk.MXFP4(layout="tiled"))
    ),
    *(
        InverseTail(label=f"inverse tail to FP8/128, {each.layout}, 64x512", format=each, heads=64, head_dim=512)
        for each in (rk.FP8(power_of_two=True, layout="columns"), PACKED)
    ),
    RoundTrip(label="FP8 round trip, 1x512", format=rk.FP8(32, power_of_two=True, floor=1e-4), heads=1, head_dim=512),
    RoundTrip(label="FP4 round trip, 32x128", format=rk.MXFP4(), heads=32, head_dim=128),
]
