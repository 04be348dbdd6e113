"""Patch a transformers Llama and a Qwen3, and compare each with its stock self and with an FP32 run."""

import copy

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PretrainedConfig, Qwen3Config

from rope_kernels.integrations.transformers import patch


@torch.no_grad()
def logit_errors(config: PretrainedConfig, device: str) -> tuple[float, float]:
    """How far the stock and the patched BF16 logits are from an FP32 run of the same weights."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    tokens = torch.randint(config.vocab_size, (2, 96), device=device)
    exact = copy.deepcopy(model).float()(tokens).logits

    def error() -> float:
        return ((model(tokens).logits - exact).norm() / exact.norm()).item()

    stock_error = error()
    print(patch(model))
    return stock_error, error()


def main(device: str) -> dict[str, tuple[float, float]]:
    size = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 1000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    errors = {}
    for config in (LlamaConfig(**size, **heads), Qwen3Config(**size, **heads)):
        stock, patched = errors[config.model_type] = logit_errors(config, device)
        print(f"{config.model_type}: relative error of the BF16 logits is {stock:.5f} stock, {patched:.5f} patched\n")
    return errors


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
