"""FlashInfer's kernel, which `DeepseekScalingRotaryEmbedding` calls on the strided heads of MLA."""

from rope_kernels.integrations.engines.hooks import HookSet, Swap
from rope_kernels.integrations.vllm.rope import rotary_embedding

HOOKS = HookSet(
    {
        "vllm::flashinfer_rotary_embedding(Tensor positions, Tensor(a1!) query, Tensor(a2!) key, SymInt head_size, "
        "Tensor cos_sin_cache, bool is_neox) -> ()": Swap(rotary_embedding)
    },
    relies_on=["vllm.model_executor.layers.rotary_embedding.common._flashinfer_rotary_embedding"],
)
