"""Records what a release promises. Run it in that release's checkout: `python -m tests.released.record FOLDER`."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import torch

import rope_kernels as rk
from tests.support import oracle
from tests.support.geometries import FORMATS, activation, fused, latent, rope, tail, vision
from tests.support.projection_calls import projection

SCALINGS = {
    "none": None,
    "linear": rk.Linear(factor=4),
    "dynamic": rk.DynamicNTK(factor=2, original_max_positions=8),
    "dynamic-alpha": rk.DynamicNTK(alpha=1000),
    "llama3": rk.Llama3(factor=8, original_max_positions=64, low_freq_factor=2, high_freq_factor=5),
    "yarn": rk.YaRN(factor=16, original_max_positions=64, beta_fast=8, beta_slow=2, truncate=False, amplitude=1.5),
    "longrope": rk.LongRoPE(factor=4, original_max_positions=8, short_factors=[1, 2, 3, 4], long_factors=[5, 6, 7, 8]),
    "proportional": rk.Proportional(fraction=0.5, factor=2),
}
TABLE = {"frequencies": rk.Frequencies(500.0, SCALINGS["yarn"]), "max_positions": 32}
UNUSUAL = {"inverse": True, "fma_order": "sin", "dtype": torch.float16, "alignment": 4, "pdl": False}
WINDOW = {"rotary_dim": 8, "rotary_offset": 4, "interleaved": True, "table_dtype": torch.bfloat16}
OPS = {
    "rope": rope(2, 1, 16, **TABLE),
    "rope-window": rope(2, 0, 16, **WINDOW, **UNUSUAL),
    "rope-mrope": rope(2, 1, 16, mrope_section=[2, 3, 3], **TABLE),
    "rope-mrope-interleaved": rope(2, 1, 16, mrope_section=[4, 2, 2], mrope_interleaved=True, **TABLE),
    "fused": fused(2, 1, 16, **TABLE),
    "fused-cache": fused(2, 1, 16, cache_dtype=torch.bfloat16, v_norm=True, eps=0.5, weight_offset=1.0, **TABLE),
    "fused-fp8": fused(2, 1, 16, cache_dtype=torch.float8_e4m3fn, qk_norm=False, **WINDOW, **UNUSUAL),
    "fused-weightless": fused(2, 1, 16, norm_weights=False, mrope_section=[2, 3, 3], **TABLE),
    "moonvit": vision(2, 16, **TABLE),
    "moonvit-freqs": vision(2, 16),
    "qwen-vl": vision(2, 16, layout="qwen_vl", **TABLE),
    "qwen-vl-freqs": vision(2, 16, layout="qwen_vl", **UNUSUAL),
    "tail": tail(2, 24, rotary_dim=8, **TABLE),
    "tail-cos-sin": tail(2, 24, rotary_dim=8, **UNUSUAL),
    **{f"{name}-{len(given)}": activation(name, 8, **given) for name, given in oracle.ACTIVATIONS},
    "rounded": activation("silu_and_mul", 8, round_activation=True, dtype=torch.float16, alignment=4, pdl=False),
    # A code would magnify a last bit, so the quantized ones have exact arithmetic and a table of the caller's.
    **{name: activation("relu_squared", 128, quantize=each) for name, each in FORMATS.items()},
    "masked": activation("relu_squared", 128, quantize=rk.FP8(128), masked=True),
    "tail-round-trip": tail(2, 32, rotary_dim=8, quantize=rk.MXFP4(), round_trip=True),
    "fused-engine-forms": fused(
        2, 1, 16, qk_norm=False, cache_dtype=torch.float8_e5m2, v_head_dim=8, short_slots=True, per_head_scales=True
    ),
    "latent": latent(2, latent_dim=16, rotary_dim=8, nope_dim=8, norm="latent", **TABLE),
    "latent-fp8": latent(2, latent_dim=16, rotary_dim=8, q_format=rk.StaticFP8(), cache_format=rk.StaticFP8()),
    "latent-v3.2": latent(1, cache_format="v3.2"),
    "latent-v4": latent(1, latent_dim=448, cache_format="v4"),
    "projection": projection(16, 8, bias=True),
    "projection-gate": projection(16, activation("silu_and_mul", 8)),
    "projection-prologue": projection(16, fused(2, 1, 16, cache_dtype=torch.bfloat16, **TABLE)),
}


def table_of(frequencies):
    op = rk.RoPEForward(num_heads=1, num_kv_heads=0, head_dim=8, frequencies=frequencies, max_positions=32)
    return op.prepare("cpu").table


def as_tensor(value):
    """Inside a file of tensors, which loads without running any code."""
    return torch.tensor(list(pickle.dumps(value)), dtype=torch.uint8)


def record_op(geometry):
    call = geometry.call(6, "cpu")
    if "cos_sin" in call.arguments:
        call.arguments["cos_sin"] = call.arguments["cos_sin"][:8]
        call.arguments["positions"].random_(8)
    if "scales_out" in call.arguments:  # a group that is not finite may have any codes
        call.arguments["x"].nan_to_num_(0, 0, 0)
    arguments = {name: tensor.clone() for name, tensor in call.arguments.items()}
    call.execute()
    written = {name: x.clone() for name, x in call.arguments.items() if name.endswith(("out", "cache"))}
    return {"pickle": as_tensor(call.op), "arguments": arguments, "results": written}


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def interface():
    """Each public name with its parameters, or None for what is not called, and each torch op's schema."""
    names = {}
    for name in rk.__all__:
        value = getattr(rk, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            names[name] = None
            continue
        names[name] = parameters(value)
        for member in dir(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                found = getattr(value, member)
                names[f"{name}.{member}"] = parameters(found) if callable(found) else None
    schemas = [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("rope_kernels::")]
    return {"names": names, "schemas": sorted(schemas)}


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    frequencies = {name: rk.Frequencies(100.0, scaling) for name, scaling in SCALINGS.items()}
    stored = {
        "ops": {name: record_op(geometry) for name, geometry in OPS.items()},
        "frequencies": {name: {"pickle": as_tensor(x), "table": table_of(x)} for name, x in frequencies.items()},
    }
    torch.save(stored, folder / "pickles.pt")
    names, schemas = interface().values()
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in names.items())
    (folder / "names.json").write_text(f"{{\n{lines}\n}}\n")
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
