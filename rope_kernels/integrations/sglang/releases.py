"""What the plugin knows of SGLang's releases. `python -m tools.upstream sglang` shows what another has changed."""

from rope_kernels.integrations.engines.releases import Releases

_KERNELS, _LAYERS, MODELS = "sglang.kernels.ops", "sglang.srt.layers", "sglang.srt.models"

# The MLA layers that are served, and the methods in which their rows reach attention through a norm and RoPE alone.
MLA_LAYERS = ("DeepseekV2AttentionMLA", "KimiK3MLAAttention")
MLA_MIXIN = f"{MODELS}.deepseek_common.attention_forward_methods.forward_mla.DeepseekMLAForwardMixin"
MLA_METHODS = {
    "forward_absorb_prepare": "e60b8c22",
    "forward_absorb_core": "1af9f715",
    "prepare_mla_qkv": "ebdde4ca",
    "_absorb_q": "c42c831e",
}
# At decode these backends write a row at the batch's slots, or not at all if it is there. So do these pools.
MLA_BACKENDS = ("dsa", "fa3", "flashinfer", "triton")
MLA_POOLS = ("MLATokenToKVPool", "DSATokenToKVPool", "HybridLinearKVPool")
MLA_POOL = "sglang.srt.mem_cache.memory_pool.MLATokenToKVPool"
# In these methods nothing reads Q between its kernel and the row's.
V4_LAYER = f"{MODELS}.deepseek_v4.MQALayer"
V4_METHODS = {"_forward_prepare": "0ddda3b2", "_compute_q_b": "d2c96a14", "_compute_kv_to_cache": "c3a6d993"}

RELEASES = Releases(
    "sglang",
    tested=("1.0.1",),
    fingerprints={
        f"{_KERNELS}.attention.dsv4.attn.fused_store_cache": "bb2f84c7",
        f"{_KERNELS}.attention.dsv4.norm_rope.fused_k_norm_rope_flashmla": "d5c12712",
        f"{_KERNELS}.attention.dsv4.norm_rope.fused_q_norm_rope": "30e06b35",
        f"{_KERNELS}.attention.set_mla_kv_concat_q.set_mla_kv_concat_q": "b4c3d12c",
        f"{_KERNELS}.attention.set_mla_kv_concat_q.set_mla_kv_concat_q_fp8": "a2ba4335",
        f"{_KERNELS}.attention.vision_rope.apply_fused_qk_complex_rope": "d4feb555",
        f"{_KERNELS}.attention.vision_rope.apply_fused_qk_complex_rope_inplace": "a3ca6be2",
        f"{_KERNELS}.moe.kimi_k3_situ_and_mul_quant.situ_and_mul_masked_post_quant": "cb1d679c",
        f"{_KERNELS}.quantization.per_token_group_quant.per_token_group_quant": "11a73300",
        f"{_KERNELS}.quantization.per_token_group_quant._allocate_outputs": "c4f78c5b",
        f"{_LAYERS}.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer": "4bfc5223",
        f"{_LAYERS}.layernorm.RMSNorm.forward_cuda": "07b36c9e",
        f"{_LAYERS}.qk_norm.apply_qk_norm_rope": "b00fcfba",
        f"{_LAYERS}.radix_attention.RadixAttention.forward": "d1ef55a4",
        f"{_LAYERS}.rotary_embedding.mrope.MRotaryEmbedding.forward_triton": "3e0c20fd",
        "sglang.srt.mem_cache.kv.router.KVLayer.store": "5205a9f4",
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool.set_kv_buffer": "43b68a16",
        f"{MLA_POOL}._write_mla_kv_buffer": "d1a6f8b3",
        **{f"{MLA_MIXIN}.{method}": known for method, known in MLA_METHODS.items()},
        **{f"{V4_LAYER}.{method}": known for method, known in V4_METHODS.items()},
        # The layers in which Q, K and V go from their projection through a norm and RoPE to attention, and nowhere
        # else. They branch on the batch, so no trial run could show as much.
        f"{MODELS}.afmoe.AfmoeAttention": "8b0bfee0",
        f"{MODELS}.bailing_moe.BailingMoEAttention": "a1d4066b",
        f"{MODELS}.bailing_moe_linear.BailingMoEAttention": "50c17615",
        f"{MODELS}.bailing_moe_v3.BailingMoEAttention": "50c17615",
        f"{MODELS}.exaone4.Exaone4Attention": "2ec9276c",
        f"{MODELS}.exaone_moe.ExaoneMoEAttention": "5c2dcbc2",
        f"{MODELS}.gemma4_causal.Gemma4Attention": "8fb4c5ca",
        f"{MODELS}.glm4_moe.Glm4MoeAttention": "deaac5fd",
        f"{MODELS}.gpt_oss.GptOssAttention": "c99e2e6c",
        f"{MODELS}.hunyuan_v3.HYV3Attention": "b2577b2d",
        f"{MODELS}.laguna.LagunaAttention": "8d087366",
        f"{MODELS}.llada2.LLaDA2MoeAttention": "71e72a67",
        f"{MODELS}.llama.LlamaAttention": "a46aabd1",
        f"{MODELS}.mellum.MellumAttention": "c53900a7",
        f"{MODELS}.mimo_v2.MiMoV2Attention": "37476602",
        f"{MODELS}.mixtral.MixtralAttention": "ef0c4907",
        f"{MODELS}.nemotron_h.NemotronHAttention": "80dfc743",
        f"{MODELS}.qwen2.Qwen2Attention": "ef0c4907",
        f"{MODELS}.qwen2_moe.Qwen2MoeAttention": "ef0c4907",
        f"{MODELS}.qwen3.Qwen3Attention": "a1772432",
        f"{MODELS}.qwen3_5.Qwen3_5AttentionDecoderLayer": "2b04a3d8",
        f"{MODELS}.qwen3_moe.Qwen3MoeAttention": "b41b68f0",
        f"{MODELS}.qwen3_next.Qwen3HybridAttentionDecoderLayer": "612a58f0",
        f"{MODELS}.sdar.SDARAttention": "b74f5df6",
    },
)

# They write the pool with the layer's own scales, and at decode they read K and V from there alone.
BACKENDS = ("FlashAttentionBackend", "FlashInferAttnBackend", "TritonAttnBackend")
# The methods and schemes of FP8 layers, the flags with which they repack a weight, and the block GEMM that takes codes.
FP8_METHODS = ("Fp8LinearMethod", "CompressedTensorsW8A8Fp8")
OTHER_FP8_KERNELS = ("use_marlin", "use_mxfp8", "block_fp8_as_mxfp8")
FP8_BLOCK_GEMM = "deepgemm_w8a8_block_fp8_linear_with_fallback"
# A layer that sets one of these has a fused kernel of SGLang's, which reads the QKV projection's result.
OWN_KERNELS = (
    "use_fused_qk_norm_mrope", "use_fused_qk_norm_rope", "use_fused_qk_norm_rope_cpu", "use_jit_qk_norm_rope",
    "use_table_qk_norm_rope",
)  # fmt: skip
