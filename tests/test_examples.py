"""The programs in docs/examples."""

import runpy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rope_kernels.runtime import compiler
from tests.support.processes import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))


def test_swapped_models_are_as_close_to_fp32(device):
    errors = example("transformers_models")["main"](device)
    assert errors.keys() == {"llama", "qwen3"}
    assert all(0 < swapped <= 1.05 * stock for stock, swapped in errors.values())


@pytest.mark.network
def test_real_weights_generate_the_same_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    prompts = ["The three largest cities in France are", "def fibonacci(n):"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    options = {"do_sample": False, "max_new_tokens": 32, "min_new_tokens": 32}
    stock = model.generate(**batch, **options)
    assert torch.equal(example("transformers_models")["swap"](model).generate(**batch, **options), stock)


def test_decode_loop(device):
    assert example("decode_loop")["main"](device) < 2**-7


def test_moonvit(device):
    moonvit = example("moonvit")
    rope = moonvit["prepare"](device)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("compiled after prepare")):
        similarities = moonvit["main"](rope, device)
    assert similarities
    assert all(similarity >= 0.9999 for similarity in similarities)  # false for NaN
