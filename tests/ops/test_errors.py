"""Bad options and bad arguments get a clear error, and nothing is written."""

import re

import numpy as np
import pytest
import torch

import rope_kernels as rk
from tests.support.calls import OWN_TABLE, Layout
from tests.support.geometries import EVERY_OP, activation, fused, rope, tail, vision
from tests.support.parameters import every_op, over

ROPE, FUSED = rope(4, 2, 64), fused(4, 2, 64)

BAD_OPTIONS = [
    (ROPE.but(num_heads=0), ValueError, "num_heads must be at least 1, got 0"),
    (ROPE.but(num_heads=4.0), TypeError, "num_heads must be an integer, got 4.0"),
    (ROPE.but(num_heads=True), TypeError, "num_heads"),
    (ROPE.but(num_heads=10**6), ValueError, "num_heads must be at most"),
    (ROPE.but(num_kv_heads=-1), ValueError, "num_kv_heads"),
    (ROPE.but(head_dim=63), ValueError, "head_dim must be even, got 63"),
    (ROPE.but(rotary_dim=7), ValueError, "rotary_dim must be even, got 7"),
    (ROPE.but(rotary_dim=0), ValueError, "rotary_dim"),
    (ROPE.but(rotary_dim=66), ValueError, "rotary_dim must be at most head_dim=64, got 66"),
    (ROPE.but(rotary_dim=32, rotary_offset=34), ValueError, "got 34 + 32"),
    (ROPE.but(rotary_offset=-2), ValueError, "rotary_offset"),
    (ROPE.but(interleaved="yes"), TypeError, "interleaved"),
    (ROPE.but(fma_order="tan"), ValueError, "'cos', 'sin', 'complex', got 'tan'"),
    (ROPE.but(dtype=torch.float64), ValueError, "dtype"),
    (ROPE.but(dtype="bfloat16"), TypeError, "dtype"),
    (ROPE.but(table_dtype=torch.int32), ValueError, "table_dtype"),
    (ROPE.but(alignment=12), ValueError, "alignment"),
    (ROPE.but(alignment=2, dtype=torch.float32), ValueError, "alignment must be one of 4, 8, 16, 32, got 2"),
    (ROPE.but(frequencies=1e4, max_positions=8), TypeError, "frequencies"),
    (ROPE.but(frequencies=rk.Frequencies()), ValueError, "max_positions=None"),
    (ROPE.but(max_positions=8), ValueError, "frequencies=None"),
    (ROPE.but(frequencies=rk.Frequencies(), max_positions=2**31), ValueError, "max_positions must be at most 16777216"),
    (ROPE.but(mrope_section=[8, 8, 8]), ValueError, "rotary_dim / 2 = 32, got [8, 8, 8]"),
    (ROPE.but(mrope_section=[16, 16]), ValueError, "three"),
    (ROPE.but(mrope_section=32), TypeError, "mrope_section"),
    (ROPE.but(mrope_interleaved=True), ValueError, "mrope_section"),
    (vision(2, 66, **OWN_TABLE), ValueError, "head_dim must be a multiple of 4"),
    (vision(2, 64, layout="siglip"), ValueError, "'moonvit', 'qwen_vl'"),
    (tail(2, 32), ValueError, "rotary_dim must be at most head_dim=32, got 64"),
    (FUSED.but(cache_dtype=torch.float16), ValueError, "cache_dtype"),
    (FUSED.but(v_norm=True), ValueError, "cache_dtype"),
    (FUSED.but(eps=-1e-6), ValueError, "eps"),
    (FUSED.but(num_kv_heads=0, cache_dtype=torch.bfloat16), ValueError, "num_kv_heads"),
    (FUSED.but(head_dim=2048), ValueError, "head_dim must be at most 1024"),
    (FUSED.but(page_size=16), TypeError, "page_size"),
    (FUSED.but(v_head_dim=32), ValueError, "v_head_dim needs a cache_dtype"),
    (FUSED.but(v_head_dim=128, cache_dtype=torch.bfloat16), ValueError, "v_head_dim must be at most 64"),
    (FUSED.but(q_dtype=torch.float16), ValueError, "q_dtype"),
    (FUSED.but(weight_dtype=torch.float64), ValueError, "weight_dtype"),
    (vision(2, 64, cos_sin_dtype=torch.float32, **OWN_TABLE), ValueError, "cos_sin_dtype must be None"),
    (activation("swish", 8), ValueError, "'silu_and_mul', 'mul_and_silu', "),
    (activation("silu_and_mul", 0), ValueError, "width"),
    (activation("silu_and_mul", 8, limit=7.0), TypeError, "silu_and_mul takes no parameters, got limit"),
    (activation("situ_and_mul", 8, alpha=1.0), TypeError, "takes beta, linear_beta, got alpha"),
    (activation("silu_and_mul_with_clamp", 8), TypeError, "needs the parameter limit"),
    (activation("swigluoai_and_mul", 8, limit=-1.0), ValueError, "limit must be positive"),
    (activation("situ_and_mul", 8, beta=0.0), ValueError, "beta must be positive"),
    (activation("fatrelu_and_mul", 8, threshold=float("nan")), ValueError, "threshold must be finite"),
    (activation("swigluoai_and_mul", 8, limit=1e39), ValueError, "limit must be within FP32's range"),
]

# Each maps a valid call's arguments to the ones that spoil it.
BAD_ARGUMENTS = {
    "k's heads": (
        "rope",
        lambda a: {"k": a["q"]},
        ValueError,
        "k must have shape [8, 2, 64] or [8, 128], got [8, 4, 64]",
    ),
    "k without k_out": ("rope", lambda a: {"k_out": None}, TypeError, "k_out must be a torch.Tensor, got None"),
    "no k": ("rope", lambda a: {"k": None, "k_out": None}, TypeError, "k must be"),
    "one more position": ("rope", lambda a: {"positions": a["positions"].new_zeros(9)}, ValueError, "[8], got [9]"),
    "mrope positions": ("rope", lambda a: {"positions": a["positions"].expand(3, 8)}, ValueError, "[8], got [3, 8]"),
    "two tables": ("rope", lambda a: {"cos_sin": a["q"]}, ValueError, "cos_sin must be None"),
    "no table": ("rope-callers-table", lambda a: {"cos_sin": None}, TypeError, "cos_sin must be"),
    "swapped outputs": ("vision", lambda a: {"q_out": a["k"], "k_out": a["q"]}, ValueError, "q_out overlaps k"),
    "one output": ("vision", lambda a: {"k_out": a["q_out"]}, ValueError, "k_out overlaps q_out"),
    "one input in place": ("vision", lambda a: {"k": a["q"], "q_out": a["q"]}, ValueError, "q_out overlaps k"),
    "no angles": ("vision", lambda a: {"positions": None}, TypeError, "positions must be"),
    "transposed positions": ("vision", lambda a: {"positions": a["positions"].T}, ValueError, "[8, 2], got [2, 8]"),
    "positions without a table": (
        "vision-freqs",
        lambda a: {"positions": a["q"]},
        ValueError,
        "positions must be None",
    ),
    "lazy conjugate": ("vision-freqs", lambda a: {"freqs_cis": a["freqs_cis"].conj()}, ValueError, "resolve_conj"),
    "cos without its option": ("vision-freqs", lambda a: {"cos": a["q"]}, ValueError, "cos_sin_dtype is None"),
    "up beside a whole row": ("activation", lambda a: {"up": a["x"][:, 256:]}, ValueError, "[8, 256], got [8, 512]"),
    "cos with a table": ("tail", lambda a: {"cos": a["x"]}, ValueError, "cos must be None"),
    "no sin": ("tail-cos-sin", lambda a: {"sin": None}, TypeError, "sin must be"),
    "expanded output": (
        "tail",
        lambda a: {"out": a["out"][:1].expand(8, 3, 128)},
        ValueError,
        "out must not overlap itself",
    ),
    "shifted output": (
        "tail",
        lambda a: {"x": a["x"][:7], "out": a["x"][1:], "positions": a["positions"][:7]},
        ValueError,
        "out overlaps x",
    ),
    "strided channels": ("tail", lambda a: {"x": a["x"].repeat(1, 1, 2)[..., ::2]}, ValueError, "stride 1"),
    "no weight": ("fused", lambda a: {"k_weight": None}, TypeError, "k_weight must be"),
    "no scale": ("fused", lambda a: {"v_scale": None}, TypeError, "v_scale must be"),
    "float scale": ("fused", lambda a: {"k_scale": 1.0}, TypeError, "k_scale must be a torch.Tensor, got float"),
    "no slots": ("fused", lambda a: {"slots": None}, TypeError, "slots must be"),
    "no v": ("fused", lambda a: {"v": None}, TypeError, "v must be"),
    "head-major shape": (
        "fused",
        lambda a: {"k_cache": a["k_cache"].transpose(1, 2)},
        ValueError,
        "[pages, page_size, 2, 64]",
    ),
    "unequal caches": (
        "fused",
        lambda a: {"v_cache": a["v_cache"][1:]},
        ValueError,
        "v_cache must have shape [3, 5, 2, 64]",
    ),
    "one cache": ("fused", lambda a: {"v_cache": a["k_cache"]}, ValueError, "v_cache overlaps k_cache"),
    "k_out on v": ("fused", lambda a: {"k_out": a["v"]}, ValueError, "k_out overlaps v"),
    "odd gated width": ("activation", lambda a: {"x": a["x"][:, :511]}, ValueError, "[8, 512], got [8, 511]"),
    "gated in place": ("activation", lambda a: {"out": a["x"][:, :256]}, ValueError, "out overlaps x"),
    "two row strides": (
        "activation",
        lambda a: {name: x.view(2, 4, -1)[:, :3] for name, x in a.items()},
        ValueError,
        "one stride",
    ),
    "stream of the wrong kind": ("rope", lambda a: {"stream": "default"}, TypeError, "stream must be"),
    "negative stream": ("rope", lambda a: {"stream": -1}, ValueError, "stream must be"),
}


def assert_refused(call, changes, error, message):
    snapshot = call.snapshot()
    with pytest.raises(error, match=re.escape(message)):
        call.execute(**changes)
    snapshot.assert_unchanged()


def warm_call(geometry, device):
    """A call that has run, so that the checks must also beat the memo, and whose outputs would now change."""
    call = geometry.call(8, device)
    call.execute()
    call.refresh()
    return call


@pytest.mark.parametrize(
    ("geometry", "error", "message"), BAD_OPTIONS, ids=lambda value: value if isinstance(value, str) else ""
)
def test_bad_option(geometry, error, message):
    with pytest.raises(error, match=re.escape(message)):
        geometry.construct()


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    name, spoil, error, message = case
    call = warm_call(EVERY_OP[name], device)
    assert_refused(call, spoil(call.arguments), error, message)


@every_op
def test_every_tensor_is_checked(geometry, device):
    call = warm_call(geometry, device)
    for name, tensor in call.arguments.items():
        assert_refused(call, {name: np.zeros(tensor.shape)}, TypeError, f"{name} must be a torch.Tensor, got ndarray")
        assert_refused(
            call, {name: torch.empty_like(tensor, dtype=torch.float64)}, TypeError, f"{name} must have dtype"
        )
        assert_refused(call, {name: tensor.new_empty(*tensor.shape[:-1], 1000)}, ValueError, f"{name} must have")
        elsewhere = tensor.to("cpu" if device == "cuda" else "meta")
        expected = f"{name} must be on {tensor.device}, the op's device, got {elsewhere.device}"
        assert_refused(call, {name: elsewhere}, ValueError, expected)


@every_op
def test_gradients_are_refused_in_grad_mode_alone(geometry, device):
    call = warm_call(geometry, device)
    name, tensor = next(iter(call.arguments.items()))
    changes = {name: tensor.detach().requires_grad_()}
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            call.check(lambda: call.execute(**changes))
    call.refresh()
    assert_refused(call, changes, ValueError, f"{name} requires grad")


@every_op
@pytest.mark.parametrize(("layout", "fix"), [(Layout(offset=1), 2), (Layout(gap=4), 8)])
def test_misalignment_names_the_option(geometry, layout, fix, device):
    assert_refused(geometry.call(8, device, layout), {}, ValueError, f"alignment={fix}")
    geometry.but(alignment=fix).call(8, device, layout).check()


def test_an_output_on_the_ops_own_table(device):
    call = rope(1, 0, 64, dtype=torch.float32, **OWN_TABLE).call(8, device)
    assert_refused(call, {"q_out": call.op.table[:8]}, ValueError, "q_out overlaps the op's table")


def test_sparse_and_unexpected_tensors(device):
    call = rope(4, 0, 64).call(8, device)
    q = call.arguments["q"]
    assert_refused(call, {"q": q.to_sparse()}, TypeError, "q must be a dense tensor")
    assert_refused(call, {"k": q}, ValueError, "k must be None when num_kv_heads is 0")
    call = fused(4, 2, 64, qk_norm=False).call(8, device)
    for name in ("v", "q_weight", "k_cache", "slots", "v_scale"):
        assert_refused(call, {name: q}, ValueError, f"{name} must be None")


def test_a_view_of_freed_storage(device):
    call = rope(4, 2, 64).call(8, device)
    buffer = torch.empty(8, 256, 64, dtype=torch.bfloat16, device=device)
    k = buffer[:, -2:]
    buffer.untyped_storage().resize_(0)
    assert_refused(call, {"k": k}, TypeError, "k must have memory of its own")
