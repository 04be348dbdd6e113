"""What the plugin knows of vLLM's releases. `python -m tools.upstream vllm` shows what another has changed."""

from rope_kernels.integrations.engines.releases import Releases

_LAYERS = "vllm.model_executor.layers"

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
# The values of `UnquantizedLinearMethod._gemm_impl` that come down to `F.linear`.
PLAIN_GEMMS = ("default_unquantized_gemm", "cuda_unquantized_gemm")
