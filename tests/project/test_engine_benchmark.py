"""The parts of the live engines' benchmark that need no engine."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmark.engines import accuracy, measure, report
from benchmark.engines.__main__ import main
from benchmark.engines.models import MODELS, Model, checkpoint
from tests.integrations.engines.models import tiny_benchmark_model


def logits_of(model, dtype, alter=None):
    """By transformers with all its weights, one sequence at a time."""
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.config), dtype=dtype)
    network.load_state_dict(dict(checkpoint(model.shapes(), "cpu")), strict=False)
    with torch.no_grad():
        if alter:
            alter(network, model)
        sequences = [
            prompt + [forced] * (accuracy.STEPS - 1) for batch in accuracy.batches() for prompt, forced in batch
        ]
        rows = [network(torch.tensor([each])).logits[0, -accuracy.STEPS :, accuracy.COLUMNS] for each in sequences]
    return torch.cat(rows).float().numpy()


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Llama-3.1-8B", "Qwen2.5-7B"])
def test_the_fp32_model_is_transformers(name):
    model = tiny_benchmark_model(name)
    np.testing.assert_allclose(accuracy.fp32_logits(model, "cpu"), logits_of(model, torch.float32), atol=1e-4)


def test_the_verdict_passes_roundings_and_fails_faults():
    model = tiny_benchmark_model("Phi-4")
    exact, off = accuracy.fp32_logits(model, "cpu"), logits_of(model, torch.bfloat16)
    faulty, one_row = logits_of(model, torch.bfloat16, accuracy.plant_fault), off.copy()
    one_row[7] = faulty[7]

    def failures(on, faulty):
        return report.failures({"outputs": accuracy.judge(exact, off, off, on, faulty)})

    assert failures(off + 3, faulty) == []
    for on in (faulty, one_row, exact + 1.2 * (off - exact), off * np.nan):
        assert "further from FP32" in failures(on, faulty)[0]
    assert "did not find a planted fault" in failures(off, off)[0]


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-8B", 8.2), ("Llama-3.1-8B", 8.0), ("Qwen3-0.6B", 0.6)])
def test_a_model_has_its_real_size(name, billions):
    assert round(Model.parse(name).weight_bytes() / 2e9, 1) == billions


def test_a_ratio_leaves_out_slow_rounds_and_its_spread_shows_how_processes_differ():
    assert measure.compare([[12, 50, 12, 13]], [[90, 10, 11, 10]]) == {"off": 12, "on": 10, "speedup": [1.2, 0]}
    processes = [[time] * 4 for time in (10, 11, 9)]
    speedup, spread = measure.compare(processes, processes)["speedup"]
    assert (speedup, spread > 0.1) == (1, True)


def test_a_model_can_be_a_config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Phi-4"]))
    model = Model.parse(f"{tmp_path}/config.json,layers=3,kv8")
    assert (model.config["num_hidden_layers"], model.fp8_cache, model.fp8_weights) == (3, True, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Qwen4"], "a model is a config.json or one of"),
        (["Qwen3-8B,fp4"], "a model's options are"),
        (["Qwen3-8B,layers=0"], "a model's options are"),
        (["--batches", "129"], "--batches must be from 1 to 128"),
        (["--rounds", "3"], "--rounds must be 0 or"),
        (["--processes", "0"], "--processes must be at least 1"),
        (["--arguments", "[]"], "must be a JSON object"),
        (["--output", "missing/file.json"], "a folder that exists"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["vllm", *arguments])
    assert message in capsys.readouterr().err
