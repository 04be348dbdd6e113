"""The programs in docs/examples."""

import copy
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from rope_kernels.runtime import compiler
from tests.support.processes import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))


def test_patched_models_are_as_close_to_fp32(device):
    errors = example("transformers_models")["main"](device)
    assert errors.keys() == {"llama", "qwen3"}
    assert all(stock != patched and 0 < patched <= 1.05 * stock for stock, patched in errors.values())


def tiny_llama(device):
    """With prompts that together pass a projection's `max_tokens`. The weights are large, so that positions matter."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 200}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1)
    config.eos_token_id = -1
    prompts = [torch.randint(200, (length,)).tolist() for length in (30, 1, 14)]
    return transformers.LlamaForCausalLM(config).to(device).eval(), prompts


@torch.no_grad()
def uncached_logits(model, prompts, generated):
    """transformers' own for the same tokens, one whole sequence at a time."""
    parts = []
    for prompt, logits in zip(prompts, generated, strict=True):
        tokens = torch.tensor([prompt + logits[:-1].argmax(dim=1).tolist()], device=model.device)
        parts.append(model(tokens).logits[0, len(prompt) - 1 :])
    return torch.cat(parts)


def test_decode_loop_gives_the_logits_of_transformers(device):
    (model, prompts), generate = tiny_llama(device), example("decode_loop")["generate"]
    whole = [logits.argmax(dim=1).tolist() for logits in generate(model, prompts, 20)]
    end = model.config.eos_token_id = whole[1][5]
    generated = generate(model, prompts, 20)
    expected = [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in whole]
    assert [logits.argmax(dim=1).tolist() for logits in generated] == expected
    assert len(expected[1]) < max(map(len, expected)), "no step had padding"
    torch.testing.assert_close(torch.cat(generated), uncached_logits(model, prompts, generated), rtol=0, atol=1e-4)


def test_decode_loop_in_bf16_is_as_close_to_fp32(device):
    model, prompts = tiny_llama(device)
    exact_model = copy.deepcopy(model)
    for parameter, exact_parameter in zip(model.parameters(), exact_model.parameters(), strict=True):
        parameter.data = parameter.data.bfloat16()
        exact_parameter.data = parameter.data.float()
    generated = example("decode_loop")["generate"](model, prompts, 20)
    exact, stock = (uncached_logits(each, prompts, generated) for each in (exact_model, model))
    assert (torch.cat(generated) - exact).norm() <= 1.05 * (stock - exact).norm()


class ThreadRanks(threading.local):
    """Stands for `torch.distributed`, with a thread for each rank."""

    def __init__(self, barrier, parts):
        self.barrier, self.parts = barrier, parts

    def is_initialized(self):
        return True

    def get_rank(self):
        return self.rank

    def get_world_size(self):
        return len(self.parts)

    def all_reduce(self, x):
        self.parts[self.rank] = x.clone()
        self.barrier.wait()
        x.copy_(sum(self.parts))
        self.barrier.wait()


@pytest.mark.parametrize("size", [2, 4], ids=["divided KV heads", "replicated KV heads"])
def test_decode_loop_in_tensor_parallel(size):
    (model, prompts), generate = tiny_llama("cpu"), example("decode_loop")["generate"]
    ranks = generate.__wrapped__.__globals__["dist"] = ThreadRanks(threading.Barrier(size, timeout=60), [None] * size)

    def run(rank):
        ranks.rank = rank
        return generate(model, prompts, 6)

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(run, range(size)))
    for generated in results:
        torch.testing.assert_close(torch.cat(generated), uncached_logits(model, prompts, generated), rtol=0, atol=1e-4)


@pytest.mark.network
def test_decode_loop_gives_smollm2s_own_answers(device):
    loop = example("decode_loop")
    model = transformers.AutoModelForCausalLM.from_pretrained(loop["MODEL"], dtype=torch.float32).to(device)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(loop["MODEL"]), []
    for question in loop["QUESTIONS"]:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        tokens = model.generate(**prompt.to(device), do_sample=False, max_new_tokens=32)
        expected.append(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))
    assert "Paris" in expected[0]
    assert loop["main"](device, torch.float32) == expected


def test_moonvit(device):
    moonvit = example("moonvit")
    rope = moonvit["prepare"](device)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("compiled after prepare")):
        similarities = moonvit["main"](rope, device)
    assert similarities
    assert all(similarity >= 0.9999 for similarity in similarities)  # false for NaN
