"""Each MLA model's real layer hands attention what it would with vLLM's kernels, from the launches that we report."""

from unittest import mock

import pytest
import torch

from rope_kernels.integrations.engines.hooks import Swap
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.vllm import report
from rope_kernels.integrations.vllm.deepseek_v4 import fused_inv_rope_fp8_quant
from tests.integrations.engines.vllm import mla_layers

V32, GLM, V4, V41, KIMI, NEXT = mla_layers.MODELS
QKV_NORM = {"fused_q_kv_rmsnorm": 1}
SPARSE = {"norm": 1, "latent": 1}, {}
# Our launches and vLLM's, but for those of linears.
CASES = {
    "V3.2": (V32, "auto", 0, *SPARSE),
    "V3.2, packed": (V32, "fp8_ds_mla", 0, *SPARSE),
    "GLM-5": (GLM, "auto", 0, *SPARSE),
    "GLM-5, no indexer": (GLM, "auto", 1, *SPARSE),
    "V4": (V4, "fp8", 0, {"latent": 1, "indexer": 1, "tail": 1}, QKV_NORM),
    "V4, window only": (V4, "fp8", 1, {"latent": 1, "tail": 1}, QKV_NORM),
    "V4.1": (V41, "fp8", 0, {"latent": 2, "indexer": 1, "tail": 1}, QKV_NORM),
    "Kimi K3": (KIMI, "auto", 0, {"latent": 1}, QKV_NORM),
    "Kimi K3, FP8": (KIMI, "fp8", 0, {"latent": 1}, QKV_NORM),
    "GLM-5 Next": (NEXT, "auto", 0, {"latent": 1}, QKV_NORM),
}


@pytest.fixture
def build(configure, tmp_path):
    def build(model, cache_dtype="auto", index=0, alter=None, fp8=True, **arguments):
        folder = mla_layers.save_config(tmp_path, model, fp8)
        config = configure(folder, enforce_eager=True, kv_cache_dtype=cache_dtype, **arguments)
        return config, mla_layers.build(config, model, index, alter)

    return build


def without_linears(launches):
    return {name: count for name, count in launches.items() if not name.startswith(("cutlass", "per_token"))}


def assert_as_vllm(actual, config, layer):
    """Our FP32 and the stand-ins' float64 round a few values apart, and those by one step."""
    with mock.patch.object(Swap, "suspended", True), mock.patch.dict(vars(layer)) as attributes:
        attributes.pop(FUSION, None)
        expected = mla_layers.run(config, layer)
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        ours, theirs = (x.contiguous().view(torch.uint8).int() for x in (actual[name], wanted))
        assert (ours - theirs).abs().max() <= 1, name
        assert (ours != theirs).sum() <= (theirs != 0).sum() / 200, name


@pytest.mark.parametrize(("model", "cache_dtype", "index", "of_ours", "of_theirs"), CASES.values(), ids=CASES)
def test_a_step(model, cache_dtype, index, of_ours, of_theirs, build, ours, theirs):
    config, layer = build(model, cache_dtype, index)
    theirs.clear()
    seen = mla_layers.run(config, layer)
    assert (ours, without_linears(theirs)) == (of_ours, of_theirs)
    assert any("KV write" in description for description in report().fused.values())
    assert not any(calls.passed_on for calls in report().calls.values())
    assert_as_vllm(seen, config, layer)


def test_v32_with_q_and_rows_in_fp8(build, ours):
    def as_flashinfer(layer):
        layer.kv_cache_dtype, layer._fp8_query, layer._k_scale_float = "fp8", True, 0.03
        layer._k_scale.fill_(0.03)
        layer._q_scale.fill_(0.02)

    config, layer = build(V32, alter=as_flashinfer)
    seen = mla_layers.run(config, layer)
    assert (seen["q"].dtype, seen["q"].shape[2], ours) == (torch.float8_e4m3fn, 576, SPARSE[0])
    assert_as_vllm(seen, config, layer)


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda layer: setattr(layer, "kv_cache_dtype", "nvfp4_ds_mla"), "no cache format is 'nvfp4_ds_mla'"),
        (lambda layer: setattr(layer, "use_sp_shardq", True), "its rows are gathered from other ranks"),
        (lambda layer: layer.indexer_rope_emb.cos_sin_cache.neg_(), "its indexer has other angles than its attention"),
    ],
    ids=["NVFP4", "sequence parallel", "two tables"],
)
def test_other_forms_of_v32_keep_vllms_kernels(alter, reason, build, ours, theirs):
    config, layer = build(V32, alter=alter)
    mla_layers.run(config, layer)
    assert (ours, report().left["layer"]) == ({}, reason)
    assert (theirs["fused_norm_rope"], theirs["fused_q"]) == (1, 1)


@pytest.mark.usefixtures("lenient")
def test_a_refusal_after_the_projection_runs_both_of_vllms_kernels(build, ours, theirs):
    config, layer = build(V32, alter=lambda layer: layer.indexer.k_norm.bfloat16())
    seen = mla_layers.run(config, layer)
    assert (ours, theirs["fused_norm_rope"], theirs["fused_q"]) == ({"norm": 1}, 1, 1)
    assert report().calls["deepseek_v32_prologue"] == (0, 1)
    assert "torch.bfloat16" in report().left["layer"]
    mla_layers.run(config, layer)
    assert (ours, theirs["fused_norm_rope"], theirs["fused_q"]) == ({"norm": 1}, 2, 2)
    assert_as_vllm(seen, config, layer)


def test_v4_keeps_vllms_kernels_outside_cuda_graphs(build, ours):
    mla_layers.run(*build(V4, "fp8", in_graph=False))
    assert not ours


def test_v4_says_why_its_output_in_bf16_stays_vllms(build, ours):
    mla_layers.run(*build(V4, "fp8", fp8=False))
    assert "not the output's inverse RoPE, as wo_a is not in FP8" in report().fused["layer"]
    assert "tail" not in ours


def test_v4_does_not_claim_an_inverse_rope_that_attention_does(build):
    build(V4, "fp8", alter=lambda layer: setattr(layer, "_fuse_rope_quant", True))
    assert "not the output's inverse RoPE, which its attention kernel does" in report().fused["layer"]


@pytest.mark.parametrize(("tokens", "padded"), [(1, 4), (5, 8)])
@pytest.mark.parametrize("groups", [1, 2])
def test_v4s_output_scales_are_as_deepgemm_reads_them_with_no_copy(tokens, padded, groups):
    o, table = torch.randn(tokens, 8 * groups, 512, dtype=torch.bfloat16), torch.rand(16, 64, dtype=torch.float32)
    _, scales = fused_inv_rope_fp8_quant(o, torch.arange(tokens), table, groups, 8)
    assert (scales.shape, scales.stride()) == ((tokens, groups, 32), (1, 32 * padded, padded))


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize(("model", "count"), [(V32, 5), (V4, 5), (V41, 5), (KIMI, 3), (NEXT, 3)])
def test_the_dense_linears_are_projections(model, count, build, ours, theirs):
    config, layer = build(model, "fp8" if "V4" in model else "auto")
    theirs.clear()
    mla_layers.run(config, layer)
    assert (ours["projection"], theirs["cutlass_scaled_mm"]) == (count, 0)
    assert ("layer.wo_a" in report().left) == ("V4" in model)
