"""Greedy decoding of a real Llama, with fused projections, a paged cache and a CUDA graph.

Run it with `python`, or with `torchrun --nproc-per-node 3` for tensor parallelism.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import rope_kernels as rk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a Python function that adds two numbers."]
PAGE_SIZE = 16


class Llama:
    """One rank's share of a model, with a cache of `pages` pages."""

    def __init__(self, model: LlamaForCausalLM, pages: int) -> None:
        self.model, config, dtype = model, model.config, model.dtype
        rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.prologue = rk.FusedRoPEForward.from_config(config, tp_size=self.ranks, dtype=dtype, cache_dtype=dtype)
        self.silu = rk.ActivationForward("silu_and_mul", width=config.intermediate_size // self.ranks, dtype=dtype)

        def shard(linear: torch.nn.Linear, axis: int = 0, parts: int = self.ranks) -> Tensor:
            return linear.weight.chunk(parts, axis)[rank * parts // self.ranks]

        kv_parts = min(self.ranks, config.num_key_value_heads)  # past that, ranks have copies of a head
        self.weights = []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            k, v = shard(attention.k_proj, parts=kv_parts), shard(attention.v_proj, parts=kv_parts)
            qkv = torch.cat([shard(attention.q_proj), k, v])
            gate_up = torch.cat([shard(mlp.gate_proj), shard(mlp.up_proj)])
            self.weights.append((qkv, shard(attention.o_proj, axis=1), gate_up, shard(mlp.down_proj, axis=1)))
        page = PAGE_SIZE, self.prologue.options["num_kv_heads"], self.prologue.options["head_dim"]
        self.caches = torch.zeros(len(self.weights), 2, pages, *page, dtype=dtype, device=model.device)

    def __call__(self, tokens: Tensor, positions: Tensor, pages: Tensor) -> Tensor:
        """Each token's logits. `pages` has a row a token: its sequence's pages. Position -1 is padding."""
        places = positions.clamp(min=0)
        slots = pages.gather(1, places[:, None] // PAGE_SIZE)[:, 0] * PAGE_SIZE + places % PAGE_SIZE
        slots = slots.masked_fill(positions < 0, -1)
        x = self.model.model.embed_tokens(tokens)
        for layer, weights, cache in zip(self.model.model.layers, self.weights, self.caches, strict=True):
            qkv, output, gate_up, down = weights
            # At decode each projection is one launch. This one also rotates Q and K, and caches K and V.
            q = rk.project(
                layer.input_layernorm(x), qkv, then=self.prologue,
                positions=positions, slots=slots, k_cache=cache[0], v_cache=cache[1],
            )  # fmt: skip
            x = x + self.summed(rk.project(attend(q, cache, places, pages), output))
            hidden = rk.project(layer.post_attention_layernorm(x), gate_up, then=self.silu)
            x = x + self.summed(rk.project(hidden, down))
        return rk.project(self.model.model.norm(x), self.model.lm_head.weight)

    def summed(self, x: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(x)
        return x


def attend(q: Tensor, cache: Tensor, positions: Tensor, pages: Tensor) -> Tensor:
    """Causal attention over the cache, in plain PyTorch. An engine has a paged attention kernel here."""
    keys, values = cache[:, pages].flatten(2, 3).transpose(2, 3)
    seen = torch.arange(keys.shape[2], device=q.device) <= positions[:, None, None, None]
    return scaled_dot_product_attention(q[:, :, None], keys, values, seen, enable_gqa=True).flatten(1)


def graphed(llama: Llama, *inputs: Tensor) -> Callable[[], Tensor]:
    """A step on what those tensors then hold. On a GPU it is a CUDA graph."""
    if not inputs[0].is_cuda:
        return lambda: llama(*inputs)
    llama(*inputs)  # torch's attention needs a warm-up at this batch size
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = llama(*inputs)
    return lambda: graph.replay() or logits.clone()


@torch.inference_mode()
def generate(model: LlamaForCausalLM, prompts: list[list[int]], max_new_tokens: int) -> list[Tensor]:
    """For each prompt, the logits of its new tokens. The tokens are their argmax."""
    device, lengths = model.device, torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    pages_each = (int(lengths.max()) + max_new_tokens) // PAGE_SIZE + 1
    llama = Llama(model, len(prompts) * pages_each)
    pages = torch.randperm(len(prompts) * pages_each, device=device).view(len(prompts), -1)  # any order will do

    # Prefill takes all the prompts' tokens as one batch, through the same code.
    tokens = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    positions = torch.cat([torch.arange(len(prompt), device=device) for prompt in prompts])
    logits = llama(tokens, positions, pages.repeat_interleave(lengths, dim=0))[lengths.cumsum(0) - 1]

    # A graph reads fixed addresses, so the loop updates these in place.
    tokens, positions = logits.argmax(dim=1), lengths.clone()
    step, steps, counts = graphed(llama, tokens, positions, pages), [logits], torch.ones_like(lengths)
    for _ in range(max_new_tokens - 1):
        positions.masked_fill_(tokens == model.config.eos_token_id, -1)  # a finished sequence stays, as padding
        live = positions >= 0
        if not live.any():
            break
        steps.append(step())
        tokens.copy_(steps[-1].argmax(dim=1))
        positions += live
        counts += live
    return [each[:count] for each, count in zip(torch.stack(steps, dim=1), counts.tolist(), strict=True)]


def main(device: str, dtype: torch.dtype = torch.bfloat16) -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    return [tokenizer.decode(logits.argmax(dim=1)) for logits in generate(model, prompts, max_new_tokens=32)]


if __name__ == "__main__":
    rank, has_gpu = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(rank)
    if dist.is_torchelastic_launched():
        dist.init_process_group()
    answers = main("cuda" if has_gpu else "cpu")
    if rank == 0:
        print(*answers, sep="\n\n")
    if dist.is_initialized():
        dist.destroy_process_group()
