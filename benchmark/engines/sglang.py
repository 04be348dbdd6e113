"""Drives SGLang's model runner as its own `sglang.benchmark.model_batch` does, but with its plugins loaded."""

import argparse
import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from sglang.srt.plugins import load_plugins

from benchmark import peers
from benchmark.engines import accuracy, driver
from benchmark.engines.models import Model, checkpoint
from rope_kernels.integrations.sglang import report

load_plugins()
model_batch = peers.module("sglang.benchmark.model_batch")


class Driver(driver.Driver):
    def __init__(self, model: Model, eager: bool, folder: Path, arguments: dict[str, Any]) -> None:
        super().__init__(model)
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        decode, prefill = ([size for size in driver.GRAPH_SIZES if size <= most] for most in (driver.MAX_BATCH, 512))
        graphs = {
            name: {"bs": sizes, "max_bs": sizes[-1]} for name, sizes in (("decode", decode), ("prefill", prefill[4:]))
        }
        defaults: dict[str, Any] = {
            "model_path": model.save_config(folder),
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "context_length": driver.MAX_PROMPT + driver.MAX_STEPS,
            "max_running_requests": driver.MAX_BATCH,
            # The other engine has the rest of the GPU.
            "mem_fraction_static": 0.99,
            "max_total_tokens": driver.CACHE_TOKENS,
            "disable_decode_cuda_graph": eager,
            "disable_prefill_cuda_graph": eager,
            "cuda_graph_config": not eager and json.dumps(graphs),
            "quantization": model.fp8_weights,
            "kv_cache_dtype": model.fp8_cache and "fp8_e4m3",
        }
        settings, shapes = _server_arguments(defaults | arguments), model.shapes()

        def load_weights(network: Any) -> None:
            network.load_weights(checkpoint(shapes, "cuda"))

        with (
            mock.patch.object(model_batch, "get_tokenizer"),
            mock.patch("sglang.srt.model_loader.loader.initialize_dummy_weights", load_weights),
        ):
            ports = model_batch.PortArgs.init_new(settings)
            self.runner, *_ = model_batch._load_rank_model(settings, ports, 0, 0, set_cpu_affinity=False)

    @property
    def network(self) -> torch.nn.Module:
        network: torch.nn.Module = self.runner.torch_runner.model
        return network

    def logits(self) -> accuracy.Logits:
        rows = []
        for batch in accuracy.batches():
            self.runner.clear()
            _, logits, running = self.runner.extend(_requests([prompt for prompt, _ in batch]))
            steps = [logits[:, accuracy.COLUMNS]]
            for _ in range(accuracy.STEPS - 1):
                forced = torch.tensor([token for _, token in batch], device="cuda")
                steps.append(self.runner.decode(forced, running)[1][:, accuracy.COLUMNS])
            rows.append(torch.stack(steps, dim=1).flatten(0, 1))
        result: accuracy.Logits = torch.cat(rows).float().cpu().numpy()
        return result

    def plugin_report(self) -> Any:
        return report()

    def fill(self, batch: int) -> None:
        self.runner.clear()
        prompts = [accuracy.tokens(driver.context_of(batch), seed) for seed in range(batch)]
        self._tokens, _, self._running = self.runner.extend(_requests(prompts))

    def step(self) -> None:
        self._tokens, _ = self.runner.decode(self._tokens, self._running)

    def time_prefill(self, length: int) -> float:
        self.runner.clear()
        requests = _requests([accuracy.tokens(length, 0)])
        return driver.clock(lambda: self.runner.extend(requests))

    def time_mixed(self) -> float:
        """SGLang mixes them as a prefill in which each running request has one new token."""
        self.runner.clear()
        running = _requests([accuracy.tokens(driver.MIXED_PROMPT, seed) for seed in range(driver.MIXED_BATCH)])
        self.runner.extend(running)
        times = []
        for number in range(2):
            for request in running:
                request.prefix_len = len(request.full_untruncated_fill_ids)
                request.full_untruncated_fill_ids.append(10)
                request.extend_end = request.prefix_len + 1
            (new,) = _requests([accuracy.tokens(driver.MIXED_PROMPT, number)])
            new.rid = len(running) + number
            times.append(driver.clock(lambda new=new: self.runner.extend([new, *running])))  # type: ignore[misc]
        return times[1]  # the first warms up


def _server_arguments(values: dict[str, Any]) -> Any:
    words = []
    for name, value in values.items():
        if value is not False and value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    parser = argparse.ArgumentParser()
    model_batch.ServerArgs.add_cli_args(parser)
    settings = model_batch.ServerArgs.from_cli_args(parser.parse_args(words))
    settings.resolve_once()
    model_batch._set_envs_and_config(settings)
    return settings


def _requests(prompts: list[list[int]]) -> list[Any]:
    requests: list[Any] = model_batch.prepare_synthetic_inputs_for_latency_test(
        len(prompts), 0, prompts, driver.MAX_STEPS
    )
    return requests
