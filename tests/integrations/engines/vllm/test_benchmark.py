"""The benchmark's weights, as vLLM loads them, against its FP32 model."""

import pytest
import torch
from torch.nn.functional import silu

from benchmark.engines import accuracy
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.models import tiny_benchmark_model
from tests.integrations.engines.vllm import engine

# isort: split
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from benchmark.engines.vllm import register_seeded_weights


@pytest.fixture
def experts(monkeypatch):
    """PyTorch in the place of the kernels that route and run the experts, on the weights as vLLM has loaded them."""

    def forward(block, x):
        weights, chosen = block.gate(x)[0].float().softmax(-1).topk(8)
        held = block.experts.routed_experts
        gate, up = torch.einsum("tkoi,ti->tko", held.w13_weight[chosen], x).chunk(2, -1)
        outputs = torch.einsum("tkoi,tki->tko", held.w2_weight[chosen], silu(gate) * up)
        return (outputs * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(1).to(x.dtype)

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", forward)


@pytest.mark.usefixtures("projections", "experts")
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Llama-3.2-3B", "Qwen2.5-7B", "Phi-4", "Qwen3-30B-A3B"])
def test_vllm_has_the_fp32_models_weights_and_the_planted_fault_shows(name, configure, tmp_path):
    model, tokens = tiny_benchmark_model(name), 7 + accuracy.STEPS - 1
    register_seeded_weights(model)
    config = configure(model.save_config(tmp_path), load_format="seeded", enforce_eager=True, in_graph=False)
    network, ((prompt, forced),) = get_model(vllm_config=config), accuracy.batches()[0]
    with torch.inference_mode(False):
        exact = accuracy.fp32_logits(model, "cpu")[: accuracy.STEPS]
    engine.bind_caches(config)

    def distance():
        slots = torch.arange(tokens)
        with engine.step(config, Sequence(slots, tokens), slots):
            hidden = network(torch.tensor(prompt + [forced] * (accuracy.STEPS - 1)), slots)
        logits = network.compute_logits(hidden[-accuracy.STEPS :])[:, accuracy.COLUMNS]
        return accuracy.distance(logits.float().numpy(), exact)[0]

    assert distance() < 2**-6
    accuracy.plant_fault(network, model)
    assert distance() > 0.1
