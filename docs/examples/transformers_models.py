"""Swap the RoPE and the activation of a transformers Llama or Qwen3 for rope_kernels' own."""

import copy

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, PreTrainedModel, Qwen3Config
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rope_kernels as rk


class Attention(nn.Module):
    """The stock layer's weights and attention, around one in-place RoPE launch."""

    def __init__(self, stock: nn.Module, rope: rk.RoPEForward) -> None:
        super().__init__()
        self.stock, self.rope = stock, rope

    def forward(
        self,
        hidden_states: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,  # what older releases of transformers call the cache
        **_: object,
    ) -> tuple[Tensor, None]:
        stock, (batch, length) = self.stock, hidden_states.shape[:2]
        projections = (stock.q_proj, stock.k_proj, stock.v_proj)
        q, k, v = (project(hidden_states).view(batch * length, -1, stock.head_dim) for project in projections)
        if hasattr(stock, "q_norm"):
            q, k = stock.q_norm(q), stock.k_norm(k)
        self.rope.execute(q, k, positions=position_ids.expand(batch, length).flatten(), q_out=q, k_out=k)
        q, k, v = (x.unflatten(0, (batch, length)).transpose(1, 2) for x in (q, k, v))
        cache = past_key_values if cache is None else cache
        if cache is not None:
            k, v = cache.update(k, v, stock.layer_idx)
        attended, _weights = ALL_ATTENTION_FUNCTIONS["sdpa"](stock, q, k, v, attention_mask, scaling=stock.scaling)
        return stock.o_proj(attended.flatten(2)), None


class MLP(nn.Module):
    """One GEMM for the gate and the multiplier, then one launch."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.cat([stock.gate_proj.weight, stock.up_proj.weight]))
        self.down_proj = stock.down_proj

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.down_proj(rk.silu_and_mul(nn.functional.linear(hidden_states, self.gate_up)))


def swap(model: PreTrainedModel) -> PreTrainedModel:
    """Call it once the model is on its device and in its dtype. All layers share one op."""
    rope = rk.RoPEForward.from_config(model.config, dtype=model.dtype).prepare(model.device)
    for layer in model.model.layers:
        layer.self_attn, layer.mlp = Attention(layer.self_attn, rope), MLP(layer.mlp)
    return model


@torch.no_grad()
def logit_errors(config: PretrainedConfig, device: str) -> tuple[float, float]:
    """How far the stock and the swapped BF16 logits are from an FP32 run of the same weights."""
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    tokens = torch.randint(config.vocab_size, (2, 96), device=device)
    exact = copy.deepcopy(stock).float()(tokens).logits
    stock_error, swapped_error = (
        ((model(tokens).logits - exact).norm() / exact.norm()).item() for model in (stock, swap(copy.deepcopy(stock)))
    )
    return stock_error, swapped_error


def main(device: str) -> dict[str, tuple[float, float]]:
    size = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 1000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    configs = (LlamaConfig(**size, **heads), Qwen3Config(**size, **heads))
    errors = {config.model_type: logit_errors(config, device) for config in configs}
    for name, (stock, swapped) in errors.items():
        print(f"{name}: relative error of the BF16 logits is {stock:.5f} stock, {swapped:.5f} swapped")
    return errors


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
