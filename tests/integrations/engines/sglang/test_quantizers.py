"""SGLang's fused activation and quantizer reaches our kernel, and its plain quantizer does not."""

from types import SimpleNamespace

import pytest
import torch

import rope_kernels as rk
from tests.integrations.engines.sglang import stand_ins  # noqa: F401
from tests.support.quantized_oracle import assert_quantized

# isort: split
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.moe.moe_runner import deep_gemm
from sglang.srt.layers.quantization.fp8_activation import DenseSiluAndMulQuant

pytestmark = pytest.mark.usefixtures("capturing")

COLUMNS, PACKED = rk.FP8(layout="columns"), rk.FP8(power_of_two=True, layout="packed")


class OnCuda(torch.Tensor):
    is_cuda = True


def test_a_dense_mlp_at_decode(ours, theirs):
    x, down = torch.randn(7, 1280), SimpleNamespace(quant_method=None, weight=torch.empty(64, 640))
    helper = DenseSiluAndMulQuant(down)
    helper.enabled, helper.weight_shape = True, down.weight.shape  # as on SM100
    codes, scales = helper.forward_decode(x.as_subclass(OnCuda), SiluAndMul(), down)
    assert (ours, theirs) == ({"activation": 1}, {})
    assert_quantized(PACKED, codes, scales, rk.silu_and_mul(x))


@pytest.mark.parametrize("fmt", [rk.FP8(), PACKED], ids=["rows", "packed"])
def test_kimi_k3s_masked_experts(fmt, monkeypatch, ours):
    monkeypatch.setattr(deep_gemm.deep_gemm_wrapper, "DEEPGEMM_SCALE_UE8M0", fmt.power_of_two)
    x, counts = 9 * torch.randn(3, 6, 1024), [4, 0, 6]
    codes, scales = deep_gemm._varlen_deep_gemm_situ_mul_quant(x, torch.tensor(counts).int(), 128, 2, 4.0, 25.0)
    assert ours == {"activation": 1}
    for expert in (0, 2):
        live = expert, slice(counts[expert])
        assert_quantized(fmt, codes[live], scales[live], rk.situ_and_mul(x[live], beta=4.0, linear_beta=25.0))


@pytest.mark.parametrize("fmt", [COLUMNS, PACKED], ids=["columns", "packed"])
def test_deepgemms_masked_experts(fmt, monkeypatch, ours, theirs):
    monkeypatch.setattr(deep_gemm.deep_gemm_wrapper, "DEEPGEMM_SCALE_UE8M0", fmt.power_of_two)
    x, counts = torch.randn(3, 6, 1280), [4, 0, 6]
    codes, scales = deep_gemm._varlen_deep_gemm_silu_mul_quant(x, torch.tensor(counts).int(), group_size=128, topk=2)
    assert (ours, theirs) == ({"activation": 1}, {})
    for expert, count in enumerate(counts):
        y = rk.silu_and_mul(x[expert, :count], round_activation=True)
        assert_quantized(fmt, codes[expert, :count], scales[expert, :count], y)


@pytest.mark.parametrize(
    "options",
    [
        {"column_major_scales": True},
        {"fuse_silu_and_mul": True},
        {"fuse_silu_and_mul": True, "column_major_scales": True, "out_dtype": torch.int8},
    ],
    ids=["no activation", "scales in rows", "int8"],
)
def test_other_calls_are_left_to_sglang(options, ours, theirs):
    deep_gemm.per_token_group_quant(torch.randn(7, 512), **options)
    assert (ours, theirs) == ({}, {"_per_token_group_quant_custom_op": 1})


def test_outside_a_capture_sglang_keeps_its_kernel(monkeypatch, ours, theirs):
    monkeypatch.setattr("sglang.srt.model_executor.runner_utils.capture_mode.is_capture_mode", False)
    deep_gemm.per_token_group_quant(torch.randn(7, 512), fuse_silu_and_mul=True, column_major_scales=True)
    assert (ours, theirs) == ({}, {"_per_token_group_quant_custom_op": 1})
