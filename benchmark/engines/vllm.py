"""Drives `vllm.LLM`, with its scheduler and its model runner in this process."""

import os
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from benchmark.engines import accuracy, driver
from benchmark.engines.models import Model, checkpoint
from rope_kernels.integrations.vllm import report

GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}


def register_seeded_weights(model: Model) -> None:
    shapes = model.shapes()

    class SeededLoader(BaseModelLoader):  # type: ignore[misc]
        def download_model(self, model_config: Any) -> None:
            """There is nothing to download."""

        def get_all_weights(self, model_config: Any, model: Any) -> Any:
            from vllm.platforms import current_platform

            return checkpoint(shapes, current_platform.device_type)

        def load_weights(self, model: Any, model_config: Any) -> None:
            model.load_weights(self.get_all_weights(model_config, model))

    register_model_loader("seeded")(SeededLoader)


class Driver(driver.Driver):
    def __init__(self, model: Model, eager: bool, folder: Path, arguments: dict[str, Any]) -> None:
        super().__init__(model)
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CACHE_ROOT=str(folder / "cache"))
        # Or a cold start and a warm one would each keep Triton's kernels in a folder of its own.
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
        register_seeded_weights(model)
        defaults = {
            "load_format": "seeded",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_logprobs": len(accuracy.COLUMNS),
            "max_model_len": driver.MAX_PROMPT + driver.MAX_STEPS,
            "max_num_batched_tokens": driver.MAX_PROMPT,
            "max_num_seqs": driver.MAX_BATCH,
            # The other engine has the rest of the GPU.
            "gpu_memory_utilization": 0.01,
            "kv_cache_memory_bytes": model.cache_bytes(driver.CACHE_TOKENS),
            "enforce_eager": eager,
            "compilation_config": {"cudagraph_capture_sizes": driver.GRAPH_SIZES},
            "quantization": "fp8_per_block" if model.fp8_weights == "block8" else model.fp8_weights,
            "kv_cache_dtype": "fp8" if model.fp8_cache else "auto",
        }
        self.llm = LLM(model.save_config(folder), **defaults | arguments)
        self.engine, self._numbers = self.llm.llm_engine, count()
        self._requests: list[str] = []

    @property
    def network(self) -> nn.Module:
        (network,) = self.llm.apply_model(lambda network: network)
        assert isinstance(network, nn.Module)
        return network

    def logits(self, **options: Any) -> accuracy.Logits:
        """Log-probabilities, which differ from the logits by a constant for each row."""
        self._drop_requests()
        rows = []
        for batch in accuracy.batches():
            asked = {"max_tokens": accuracy.STEPS, "logprob_token_ids": accuracy.COLUMNS, **GREEDY}
            sampling = [SamplingParams(allowed_token_ids=[forced], **asked) for _, forced in batch]
            prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch]
            for request in self.llm.generate(prompts, sampling, use_tqdm=False, **options):
                rows += [[step[token].logprob for token in accuracy.COLUMNS] for step in request.outputs[0].logprobs]
        return np.array(rows, dtype=np.float32)

    def plugin_report(self) -> Any:
        return report()

    def fill(self, batch: int) -> None:
        self._drop_requests()
        context = driver.context_of(batch)
        for _ in range(batch):
            self._add(context, driver.MAX_STEPS)
        for _ in range(batch * context // driver.MAX_PROMPT + 4):
            self.step()

    def step(self) -> None:
        self.engine.step()

    def time_prefill(self, length: int) -> float:
        self._drop_requests()
        self._add(length, 1)
        return driver.clock(self._finish)

    def time_mixed(self) -> float:
        def step() -> None:
            self._add(driver.MIXED_PROMPT, 1)
            self.step()

        step()
        return driver.clock(step, driver.HOST_BOUND_STEPS)

    def _add(self, length: int, tokens: int) -> None:
        number = next(self._numbers)
        self._requests.append(f"timed-{number}")
        prompt = {"prompt_token_ids": accuracy.tokens(length, number)}
        self.engine.add_request(self._requests[-1], prompt, SamplingParams(max_tokens=tokens, **GREEDY))

    def _drop_requests(self) -> None:
        self.engine.abort_request(self._requests)
        self._requests = []
        self._finish()

    def _finish(self) -> None:
        while self.engine.has_unfinished_requests():
            self.step()
