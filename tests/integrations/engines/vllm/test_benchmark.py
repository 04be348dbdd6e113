"""The benchmark's weights, as vLLM loads them, against its FP32 model."""

import pytest
import torch

from benchmark.engines import accuracy
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.models import tiny_benchmark_model
from tests.integrations.engines.vllm import engine

# isort: split
from vllm.model_executor.model_loader import get_model

from benchmark.engines.vllm import register_seeded_weights


@pytest.mark.usefixtures("projections")
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Llama-3.2-3B", "Qwen2.5-7B", "Phi-4"])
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
