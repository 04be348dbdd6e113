"""Hypothesis strategies for valid geometries and for layouts, valid or not."""

import torch
from hypothesis import strategies as st

import rope_kernels as rk
from tests.support import oracle
from tests.support.calls import OWN_TABLE, Layout
from tests.support.geometries import activation, fused, latent, rope, tail, vision

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])

layouts = st.builds(
    Layout,
    in_place=st.tuples(st.booleans(), st.booleans()),
    flat=st.booleans(),
    gap=st.sampled_from([0, 16, 0, 48, 8, 4, 2, 1]),
    offset=st.sampled_from([0, 16, 0, 32, 8, 4, 1]),
    index_dtype=st.sampled_from([torch.int64, torch.int32]),
)


@st.composite
def geometries(draw, kinds=("rope", "vision", "tail", "fused", "activation", "latent")):
    kind, dtype = draw(st.sampled_from(kinds)), draw(DTYPES)
    alignment = draw(st.sampled_from([size for size in (16, 32, 8, 4, 2) if size >= dtype.itemsize]))
    common, unit = {"dtype": dtype, "alignment": alignment}, draw(st.sampled_from([8, 16, 4, 2, 1]))
    if kind == "activation":
        name, parameters = draw(st.sampled_from(oracle.ACTIVATIONS))
        return activation(name, unit * draw(st.integers(1, 70)), **common, **parameters)
    common |= {"inverse": draw(st.booleans()), "fma_order": draw(st.sampled_from(["cos", "sin", "complex"]))}
    common |= draw(st.sampled_from([{}, OWN_TABLE]))
    heads, pairs = draw(st.integers(1, 9)), unit * draw(st.integers(1, 9))
    before, after = (unit * draw(st.integers(0, 5)) for _ in range(2))
    if kind == "vision":
        common |= {} if "frequencies" in common else {"cos_sin_dtype": draw(st.none() | DTYPES)}
        return vision(heads, 4 * pairs, layout=draw(st.sampled_from(["moonvit", "qwen_vl"])), **common)
    if kind == "tail":
        return tail(heads, before + 2 * pairs, rotary_dim=2 * pairs, **common)
    common |= {"rotary_dim": 2 * pairs, "interleaved": draw(st.booleans()), "table_dtype": draw(DTYPES)}
    if draw(st.booleans()):
        low, high = sorted(draw(st.integers(0, pairs)) for _ in range(2))
        common |= {"mrope_section": [low, high - low, pairs - high], "mrope_interleaved": draw(st.booleans())}
    if kind == "latent":
        return draw(_latent_geometries(common, unit))
    common |= {"rotary_offset": before}
    shape = (heads, draw(st.integers(0, 5)), before + 2 * pairs + after)
    if kind == "rope":
        return rope(*shape, **common)
    cache_dtype = draw(st.sampled_from([dtype, None, torch.float8_e4m3fn, torch.float8_e5m2])) if shape[1] else None
    if draw(st.booleans()):
        common |= {name: draw(st.booleans()) for name in ("short_slots", "per_head_scales")}
        common |= {"weight_dtype": draw(DTYPES), "q_dtype": draw(st.sampled_from([None, torch.float8_e4m3fn]))}
        common |= {"v_head_dim": unit * draw(st.integers(1, shape[2] // unit))} if cache_dtype else {}
        common |= draw(st.sampled_from([{}, {}, {"rotary_dim": 0}]))
        common |= {"q_gate": draw(st.booleans()), "v_out": bool(shape[1]) and draw(st.booleans())}
    v_step = draw(st.sampled_from([{}, {"v_norm": True}, {"v_multiplier": 0.707}])) if cache_dtype else {}
    return fused(
        *shape,
        qk_norm=draw(st.booleans()),
        norm_weights=draw(st.booleans()),
        weight_offset=draw(st.sampled_from([0.0, 1.0])),
        cache_dtype=cache_dtype,
        **v_step,
        **common,
    )


@st.composite
def _latent_geometries(draw, common, unit):
    heads, formats = draw(st.integers(0, 9)), st.sampled_from([None, rk.StaticFP8()])
    options = {
        "latent_dim": unit * draw(st.integers(1, 40)),
        "norm": draw(st.sampled_from([None, "latent", "row"])),
        "cache_format": draw(formats),
        "short_slots": draw(st.booleans()),
    }
    if heads:
        options |= {"nope_dim": unit * draw(st.integers(0, 9)), "q_format": draw(formats)}
    if common["dtype"] is torch.bfloat16 and "mrope_section" not in common and draw(st.booleans()):
        cache_format, latent_dim = draw(st.sampled_from([("v3.2", 512), ("v4", 448)]))
        options |= {"cache_format": cache_format, "latent_dim": latent_dim, "rotary_dim": 64}
    return latent(heads, **common | options)
