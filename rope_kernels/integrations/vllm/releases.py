"""What the plugin knows of vLLM's releases. `python -m tools.upstream vllm` shows what another has changed."""

from rope_kernels.integrations.engines.releases import Releases

_LAYERS = "vllm.model_executor.layers"
_V32, _V4, _V41 = (f"vllm.models.deepseek_{name}" for name in ("v32", "v4", "v41"))

# The classes of MLA layers, with the part that serves each.
V32_LAYER = f"{_V32}.attention.DeepseekV32Attention"
MLA_LAYERS = {
    V32_LAYER: "deepseek_v32",
    **{f"{model}.attention.DeepseekV4Attention": "deepseek_v4" for model in (_V4, _V41)},
    "vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention": "kimi_mla",
    f"{_LAYERS}.attention.mla_attention.MLAAttention": "mla_cache",
}
# Their linears whose product is not that of their method.
OWN_PRODUCTS = {
    "DeepseekV4GroupedWoA": "each group of heads has its own rows of the weight",
    "DeepseekV4CompressorKVScoreLinear": "its result is in FP32",
}
# The functions of those layers that we replace, and then the Triton code behind them, with their fingerprints.
V32_KERNELS = {
    f"{_V32}.common.kernels.fused_norm_rope": "ef23a471",
    f"{_V32}.common.kernels.fused_q": "f4ae5d37",
    f"{_V32}.common.kernels._fused_norm_rope_kernel": "55efc04e",
    f"{_V32}.common.kernels._fused_q_kernel": "beb79cec",
    f"{_V32}.common.kernels._fp8_quant_and_cache_write": "4a573401",
    f"{_V32}.common.kernels._fp8_ue8m0_quantize": "74b96b8b",
}
V4_OUTPUT = {
    f"{_V4}.common.ops.fused_inv_rope_fp8_quant.fused_inv_rope_fp8_quant": "5190a865",
    f"{_V4}.common.ops.fused_inv_rope_fp8_quant._fused_inv_rope_fp8_quant_kernel_impl": "fca1f47d",
    f"{_V4}.common.ops.fused_inv_rope_fp8_quant.FusedInvRopeFP8QuantKernel.kernel": "2f2d8d5b",
}
V4_INDEXER_Q = {
    f"{_V4}.common.ops.fused_indexer_q.fused_indexer_q_rope_quant": "471f3fc7",
    f"{_V4}.common.ops.fused_indexer_q.FusedIndexerQRopeQuantTritonKernel.kernel": "9c70355e",
}
V41_COMPRESSED_ROWS = {
    f"{_V41}.common.ops.fused_compress_quant_cache.rope_quant_insert": "828e8b2c",
    f"{_V41}.common.ops.fused_compress_quant_cache._store_v4_record": "10dd8aa5",
    f"{_V41}.common.ops.fused_compress_quant_cache._rope_quant_insert_mxfp8_kernel": "0c6f08a7",
    f"{_V41}.common.ops.fused_compress_quant_cache._rope_quant_insert_nvfp4_kernel": "ef24e013",
}

# The fused layers need no entry, since each is compared with vLLM's own code at start-up. Nor does a torch op,
# whose arguments are bound by name.
RELEASES = Releases(
    "vllm",
    tested=("0.35.0", "0.36.0"),
    fingerprints={
        "vllm.compilation.caching.compute_env_and_config_hashes": "76b21298",
        f"{_LAYERS}.activation.swiglustep_and_mul_triton": "e52f4209",
        f"{_LAYERS}.rotary_embedding.common._flashinfer_rotary_embedding": "fd895d7a",
        f"{_LAYERS}.rotary_embedding.common.ApplyRotaryEmb.forward_cuda": "04061ec7",
        f"{_LAYERS}.rotary_embedding.mrope.MRotaryEmbedding.forward_cuda": "1fc6a74a",
        f"{_LAYERS}.rotary_embedding.packed_qk_rope.packed_qk_rope_": "5722ad77",
        f"{V32_LAYER}.forward": "1bb384e8 868b6c16",
        **V32_KERNELS,
        **V4_OUTPUT,
        **V4_INDEXER_Q,
        **V41_COMPRESSED_ROWS,
    },
)

# Their caches are [pages, heads, page size, K and V], and a decoder's attention reads K and V from there alone.
BACKENDS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl",
    "vllm.v1.attention.backends.flash_attn_diffkv.FlashAttentionDiffKVImpl",
    "vllm.v1.attention.backends.flashinfer.FlashInferImpl",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionImpl",
    "vllm.v1.attention.backends.triton_attn_diffkv.TritonAttentionDiffKVImpl",
)
# The method in which Qwen3.5's and Qwen3-Next's layers take Q, K, V and the gate from their projection's result.
SPLIT_GATE = "_project_qkv_gate"
# The kernels of FP8 layers, by their names in each release, with the GEMM to which they give codes and scales.
FP8_KERNELS = {
    **dict.fromkeys(["CutlassFP8ScaledMMLinearKernel", "CutlassFp8LinearKernel"], "CUTLASS"),
    **dict.fromkeys(["CutlassFp8BlockScaledMMKernel", "CutlassFp8BlockLinearKernel"], "CUTLASS blocks"),
    **dict.fromkeys(["DeepGemmFp8BlockScaledMMKernel", "DeepGemmFp8BlockLinearKernel"], "DeepGEMM"),
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "DeepGEMM",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel": "DeepGEMM",
}
# These do nothing but call the layer's `scheme`. Another may transform the input first.
SCHEME_METHODS = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
# A linear layer that sets one of these, as a router may, seldom or never calls its `quant_method`.
OWN_GEMMS = ("use_skinny_gemm", "allow_cublas_router_gemm")
# The values of `UnquantizedLinearMethod._gemm_impl` that come down to `F.linear`.
PLAIN_GEMMS = ("default_unquantized_gemm", "cuda_unquantized_gemm")
