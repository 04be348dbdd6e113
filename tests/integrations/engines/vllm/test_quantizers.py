"""vLLM's fused activations and quantizers reach our kernels, in the layouts that its GEMMs read."""

from types import SimpleNamespace

import pytest
import torch

import rope_kernels as rk
from rope_kernels.integrations.engines.hooks import Swap
from tests.integrations.engines.vllm import stand_ins  # noqa: F401
from tests.support import oracle, quantized_oracle
from tests.support.quantized_oracle import assert_quantized

# isort: split
from vllm import _custom_ops as ops
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT


@pytest.fixture(autouse=True)
def _default_mode(configure):
    configure()


def fused(x, key, monkeypatch, **linear):
    monkeypatch.setattr(fused_act_quant, "get_input_quant_key", lambda linear: key)
    return fused_act_quant.maybe_fused_act_quant(SiluAndMul(), x, SimpleNamespace(**linear))


@pytest.mark.parametrize("leading", [(6,), (2, 3)])
@pytest.mark.parametrize("suspended", [False, True], ids=["ours", "theirs"])
def test_a_static_scale(leading, suspended, monkeypatch, ours, theirs):
    monkeypatch.setattr(Swap, "suspended", suspended)
    x, scale = torch.randn(*leading, 96), torch.tensor(0.02, dtype=torch.float32)
    result = fused(x, quant_utils.kFp8StaticTensorSym, monkeypatch, input_scale=scale)
    assert (ours, theirs) == (({}, {"silu_and_mul_quant": 1}) if suspended else ({"activation": 1}, {}))
    expected = quantized_oracle.quantize(rk.StaticFP8(), SiluAndMul.forward_native(x).view(6, 48), scale)
    quantized_oracle.assert_codes(rk.StaticFP8(), result.data.view(6, 48), expected)


def test_groups_for_cutlass(monkeypatch, ours, theirs):
    x = torch.randn(7, 512)
    x[2] = 0
    result = fused(x, quant_utils.kFp8Dynamic128Sym, monkeypatch)
    assert (ours, theirs) == ({"activation": 1}, {})
    assert result.scale.stride() == (1, 7)
    assert result.scale[2].tolist() == pytest.approx([1 / (448 * 512)] * 2, rel=1e-6)
    assert_quantized(rk.FP8(floor=1 / 512), result.data, result.scale, rk.silu_and_mul(x))


def test_groups_for_the_triton_experts(ours, theirs):
    x = torch.randn(7, 512)
    codes, scales = ops.silu_and_mul_per_block_quant(x, 64, torch.float8_e4m3fn)
    assert (ours, theirs) == ({"activation": 1}, {})
    assert_quantized(rk.FP8(64, floor=1 / 512), codes, scales, rk.silu_and_mul(x))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.int8, None), (torch.float8_e4m3fn, 0.5)])
def test_what_no_format_has_is_left_to_vllm(dtype, bound, ours, theirs):
    x = torch.randn(7, 512)
    codes, scales = ops.silu_and_mul_per_block_quant(x, 128, dtype, bound and torch.tensor(bound))
    assert (ours, theirs) == ({}, {"silu_and_mul_per_block_quant": 1})
    y, steps = oracle.activate("silu_and_mul", x), scales.double().repeat_interleave(128, dim=1)
    rounding = steps / 2 if dtype is torch.int8 else y.abs() / 16 + steps / 1024
    assert ((codes.double() * steps - y).abs() <= rounding + 1e-6).all()


@pytest.mark.parametrize(
    ("name", "fmt"),
    [
        ("FLOAT32", rk.FP8(layout="columns")),
        ("FLOAT32_CEIL_UE8M0", rk.FP8(power_of_two=True, layout="columns")),
        ("UE8M0", rk.FP8(power_of_two=True, layout="packed")),
    ],
)
@pytest.mark.parametrize("limit", [None, 1.5])
def test_deepgemms_masked_experts(name, fmt, limit, ours, theirs):
    x, counts = torch.randn(3, 6, 1280), [4, 0, 6]
    codes, scales = batched_deep_gemm_moe.persistent_masked_m_silu_mul_quant(
        x, torch.tensor(counts), quant_scale_fmt=DeepGemmQuantScaleFMT[name], clamp_limit=limit
    )
    assert (ours, theirs) == ({"activation": 1}, {})
    for expert, count in enumerate(counts):
        rows = x[expert, :count]
        y = rk.silu_and_mul_with_clamp(rows, limit=limit) if limit else rk.silu_and_mul(rows)
        assert_quantized(fmt, codes[expert, :count], scales[expert, :count], y)
        assert not scales[expert, count:].any()
