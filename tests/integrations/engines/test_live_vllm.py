"""A whole vLLM on a GPU, in the modes that decide what its CUDA graphs see. Each is held to an FP32 model."""

import importlib.util
import json
from contextlib import closing
from functools import cache

import pytest
import torch

from benchmark.engines import accuracy
from benchmark.engines.models import Model, seeded
from benchmark.engines.worker import Worker

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

QWEN, LLAMA = Model.parse("Qwen3-0.6B,layers=3"), Model.parse("Llama-3.2-3B,layers=3")
GRAPHS = {"cudagraph_capture_sizes": [1, 2, 4, 8, 24, 32, 64, 128]}
# vLLM's own are about 0.01 and 0.02. A token whose K and V are lost is over 0.1.
MEAN, WORST = 2**-6, 2**-5


@cache
def exact(label):
    return accuracy.fp32_logits(Model.parse(label), "cuda")


def assert_right(logits, expected):
    mean, worst = accuracy.distance(logits, expected)
    assert (mean <= MEAN, worst <= WORST) == (True, True), (mean, worst)


def start(folder, model, plugin=True, compilation=None, **arguments):
    worker = Worker("vllm", plugin, folder / f"{plugin}.log")
    try:
        worker.load(model, False, {"compilation_config": GRAPHS | (compilation or {}), **arguments}).result()
    except Exception:
        print(worker.log.read_text())
        worker.close()
        raise
    return closing(worker)


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (QWEN, {"compilation": {"cudagraph_mode": "PIECEWISE"}}),
        (LLAMA, {"compilation": {"use_inductor_graph_partition": True}, "attention_backend": "TRITON_ATTN"}),
        (LLAMA, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}}),
        (QWEN, {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}),
    ],
    ids=["padded piecewise graphs", "Inductor's partition", "n-gram speculation", "a draft model"],
)
def test_a_mode(model, arguments, tmp_path):
    if arguments.get("speculative_config", {}).get("method") == "draft_model":
        draft = {"model": model.save_config(tmp_path), **arguments["speculative_config"]}
        arguments = {"speculative_config": draft, "kv_cache_memory_bytes": 2**30}
    with start(tmp_path, model, **arguments) as worker:
        assert_right(worker.call("logits"), exact(model.label))
        assert worker.call("plugin_report").calls["qkv"].served


def test_graphs_that_break_at_attention(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    with start(tmp_path, QWEN) as worker:
        assert_right(worker.call("logits"), exact(QWEN.label))
        assert worker.call("plugin_report").calls["qkv"].served


def test_a_reload_mends_the_weights(tmp_path):
    with start(tmp_path, QWEN) as worker:
        assert accuracy.distance(worker.call("faulty_logits"), exact(QWEN.label))[0] > 0.1
        worker.call("llm.collective_rpc", "reload_weights")
        assert_right(worker.call("logits"), exact(QWEN.label))


@pytest.mark.alone  # vLLM asserts that the whole GPU has more free memory once it sleeps
@pytest.mark.parametrize("model", [QWEN, LLAMA], ids=lambda model: model.label)
def test_sleep(model, tmp_path):
    with start(tmp_path, model, enable_sleep_mode=True) as worker:
        for level in (1, 2):
            worker.call("llm.sleep", level)
            worker.call("llm.wake_up")
            if level == 2:  # it has dropped the weights
                worker.call("llm.collective_rpc", "reload_weights")
            assert_right(worker.call("logits"), exact(model.label))


def test_lora(tmp_path):
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    targets = {name: shape for name, shape in QWEN.shapes().items() if name.endswith("proj.weight")}
    adapter = {}
    for name, (rows, columns) in targets.items():
        for matrix, shape in (("lora_A", (8, columns)), ("lora_B", (rows, 8))):
            key = f"base_model.model.{name.removesuffix('weight')}{matrix}.weight"
            adapter[key] = seeded(key, shape, "cpu") / 2
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    modules = sorted({name.split(".")[-2] for name in targets})
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": modules}))

    def merged(name, shape, device):
        first, second = (f"base_model.model.{name.removesuffix('weight')}lora_{each}.weight" for each in "AB")
        update = adapter[second].float() @ adapter[first].float() if first in adapter else torch.zeros(())
        return seeded(name, shape, device).float() + update.to(device)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(accuracy, "seeded", merged)
        adapted = accuracy.fp32_logits(QWEN, "cuda")
    assert accuracy.distance(adapted, exact(QWEN.label))[0] > 0.1
    with start(tmp_path, QWEN, enable_lora=True, max_lora_rank=8) as worker:
        assert_right(worker.call("logits", lora_request=LoRARequest("adapter", 1, str(tmp_path))), adapted)
        assert_right(worker.call("logits"), exact(QWEN.label))
        assert worker.call("plugin_report").calls["linear"].served
