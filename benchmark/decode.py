"""Time a decode step of transformers models, stock and patched, under torch.compile with CUDA graphs or eagerly."""

import argparse
import copy
import json
import os
import random
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import asdict, dataclass, fields
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.profiler import profile

from benchmark.timing import summarize

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "llama-3.2-1b": {
        "model_type": "llama",
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128256,
    },
}
# The options of `patch`.
VARIANTS: dict[str, dict[str, bool] | None] = {
    "stock": None,
    "patched": {},
    "prologue": {"gate": False},
    "rope": {"gate": False, "qk_norm": False, "cache_write": False},
    "gate": {"rope": False},
    "projections": {"projections": True},  # the same as patched, with a --batch over 32
    "quantized": {"projections": True, "quantize_activations": True},  # the same as projections, without --fp8
    "norm": {"norm": True},  # the same as patched, without --eager
}
CHECKED_STEPS = 4
SPIN_CYCLES_A_STEP = 6_000_000  # about 3 ms, which is longer than the host takes to queue a step

Row = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    device: str
    layers: int | None
    batch: int
    cache_length: int
    steps: int
    fp8: bool
    eager: bool


class Variant(NamedTuple):
    model: str
    name: str
    settings: Settings


class Decoder:
    """A model with random weights, and a static cache that a prompt has half filled."""

    def __init__(self, variant: Variant) -> None:
        # Not at the top: the parent process would spend seconds on it before any worker starts.
        from rope_kernels.integrations.transformers import patch

        self.settings = settings = variant.settings
        self.model = _random_model(variant.model, settings)
        options = VARIANTS[variant.name]
        self.swaps = [] if options is None else str(patch(self.model, **options)).splitlines()
        self.prompt_length = settings.cache_length // 2
        shape = (settings.batch, self.prompt_length + CHECKED_STEPS)
        self.tokens = torch.randint(self.model.config.vocab_size, shape, device=settings.device)
        self.cache: Any = transformers.StaticCache(self.model.config, max_cache_len=settings.cache_length)
        self.model(self.tokens[:, : self.prompt_length], past_key_values=self.cache, logits_to_keep=1)
        self.run = self.model if settings.eager else torch.compile(self.model, fullgraph=True, mode="reduce-overhead")

    def step(self, token: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        logits: Tensor = self.run(token, past_key_values=self.cache).logits
        return logits

    def rewind(self) -> Tensor:
        """Back to the end of the prompt. Returns a token to start from."""
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.prompt_length)
        return self._token(0)

    def decode(self, token: Tensor) -> None:
        for _ in range(self.settings.steps):
            token = self.step(token).argmax(dim=-1)

    def logits(self) -> Tensor:
        """For the same tokens in every variant."""
        self.rewind()
        return torch.cat([self.step(self._token(index)).float() for index in range(CHECKED_STEPS)], dim=1)

    def exact_logits(self) -> Tensor:
        exact = copy.deepcopy(self.model).float()
        for layer in exact.modules():
            if hasattr(layer, "weight_scale"):
                layer.weight.mul_(layer.weight_scale.T)
                layer.__class__ = nn.Linear
        logits: Tensor = exact(self.tokens, logits_to_keep=CHECKED_STEPS).logits
        return logits

    def synchronize(self) -> None:
        if self.settings.device == "cuda":
            torch.cuda.synchronize()

    def _token(self, index: int) -> Tensor:
        return self.tokens[:, self.prompt_length + index, None].clone(memory_format=torch.contiguous_format)


def _random_model(name: str, settings: Settings) -> Any:
    sizes: dict[str, Any] = MODELS[name] | ({"num_hidden_layers": settings.layers} if settings.layers else {})
    config = transformers.AutoConfig.for_model(**sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(settings.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5)  # weights of 1 would hide a norm that drops them
    for path, linear in list(model.named_modules()):
        if settings.fp8 and path.endswith("_proj"):
            model.set_submodule(path, _fp8_layer(linear.weight))
    return model.eval()


def _fp8_layer(weight: Tensor) -> nn.Module:
    """With a scale for each channel: the one FP8 layer whose own GEMM needs no kernel from the hub."""
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear, quantize_fp8_per_row

    with torch.device("meta"):
        layer = CompressedTensorsFP8Linear(weight.shape[1], weight.shape[0])
    codes, scales = quantize_fp8_per_row(weight)
    layer.weight, layer.weight_scale = nn.Parameter(codes), nn.Parameter(scales[None])
    return layer


@cache
def _decoder(variant: Variant) -> Decoder:
    torch.set_grad_enabled(False)
    return Decoder(variant)


def warm_up(variant: Variant) -> Row:
    start = time.monotonic()
    decoder = _decoder(variant)
    decoder.logits()  # compiles and captures
    logits = decoder.logits()
    row = {"swaps": decoder.swaps, "logits": logits.cpu().numpy()}
    if variant.name == "stock":
        row["fp32_error"] = _distance(row["logits"], decoder.exact_logits().cpu().numpy())
    return row | {"warm_up_seconds": round(time.monotonic() - start)}


def time_block(variant: Variant) -> dict[str, float]:
    """Milliseconds a step: until the GPU ends, until the host does, and on the GPU with the host far ahead."""
    decoder = _decoder(variant)
    token, steps = decoder.rewind(), variant.settings.steps
    decoder.synchronize()
    start = time.perf_counter()
    decoder.decode(token)
    queued = time.perf_counter()
    decoder.synchronize()
    times = {"ms": 1e3 * (time.perf_counter() - start) / steps, "host_ms": 1e3 * (queued - start) / steps}
    if variant.settings.device == "cuda":
        token = decoder.rewind()
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(SPIN_CYCLES_A_STEP * steps)
        first.record()
        decoder.decode(token)
        last.record()
        last.synchronize()
        times["gpu_ms"] = first.elapsed_time(last) / steps
    return times


def count(variant: Variant) -> Row:
    """The compiler's counters, and the kernels of one step as [launches, microseconds]. On a CPU those are its ops."""
    decoder = _decoder(variant)
    token = decoder.rewind()
    decoder.synchronize()
    with profile(acc_events=True) as profiler:
        decoder.step(token)
        decoder.synchronize()
    place = variant.settings.device.upper()
    events = [event for event in profiler.events() if event.device_type.name == place and not event.is_user_annotation]
    launches = Counter(event.name for event in events)
    times = {name: sum(event.time_range.elapsed_us() for event in events if event.name == name) for name in launches}
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "cuda_graph_skips": counters["inductor"]["cudagraph_skips"],
        "cuda_graph_launches": sum(event.name.startswith("cudaGraphLaunch") for event in profiler.events()),
        "launches": len(events),
        "kernels": {name: [number, round(times[name], 1)] for name, number in launches.most_common()},
    }


class Team:
    """A process for each variant. One that fails or runs late is stopped, and the others go on."""

    def __init__(self, variants: list[Variant]) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        self.workers = {variant: ProcessPoolExecutor(1, get_context("spawn")) for variant in variants}
        self._process_ids = {variant: worker.submit(os.getpid) for variant, worker in self.workers.items()}
        self.failures: dict[Variant, str] = {}

    def together(self, task: Callable[[Variant], Row], seconds: float) -> dict[Variant, Row]:
        futures = {variant: worker.submit(task, variant) for variant, worker in self.workers.items()}
        wait(futures.values(), seconds)
        return {variant: row for variant, future in futures.items() if (row := self._result(variant, future, 0))}

    def in_turn(self, task: Callable[[Variant], Row], order: random.Random) -> dict[Variant, Row]:
        turns = order.sample(list(self.workers), len(self.workers))
        rows = {variant: self._result(variant, self.workers[variant].submit(task, variant), 60) for variant in turns}
        return {variant: row for variant, row in rows.items() if row}

    def stop(self, variant: Variant) -> None:
        self.workers.pop(variant).shutdown(wait=False, cancel_futures=True)

    def _result(self, variant: Variant, future: Future[Row], seconds: float) -> Row | None:
        try:
            return future.result(seconds)
        except Exception as error:
            self.failures[variant] = "".join(traceback.format_exception(error)) if future.done() else "it ran late"
            if not future.done():
                os.kill(self._process_ids[variant].result(), signal.SIGKILL)
            self.stop(variant)
            return None


def run(variants: list[Variant], blocks: int, seconds: float) -> list[Row]:
    team, order = Team(variants), random.Random(0)
    rows = team.together(warm_up, seconds)
    samples = [team.in_turn(time_block, order) for _ in range(blocks + 1)][1:]  # the first block warms up
    for variant in team.workers:
        for measure in samples[0][variant]:
            rows[variant][measure] = summarize([block[variant][measure] for block in samples])
    # Last, since a profiler leaves its process slower.
    for variant, counts in team.in_turn(count, order).items():
        rows[variant] |= counts
    for variant in list(team.workers):
        team.stop(variant)
    for variant, row in rows.items():
        if variant.name != "stock":
            row |= compare(row, rows.get(variant._replace(name="stock")))
    for variant, failure in team.failures.items():
        rows.setdefault(variant, {})["failure"] = failure
    for row in rows.values():
        row.pop("logits", None)
    return [{"model": variant.model, "variant": variant.name, **rows[variant]} for variant in variants]


def compare(row: Row, stock: Row | None) -> Row:
    if stock is None:
        return {"failure": "there is no stock model to check it against"}
    result: Row = {"logit_error": _distance(row["logits"], stock["logits"])}
    if "ms" in row and "ms" in stock:
        result["speedup"] = round(stock["ms"][0] / row["ms"][0], 4)
    # Two BF16 runs that round independently differ by √2 times the error of either.
    if not result["logit_error"] <= 2 * stock["fp32_error"]:
        result["failure"] = f"its logits are further from the stock model's than twice {stock['fp32_error']}"
    if not all(line.startswith("swapped") and "rotary function" not in line for line in row["swaps"]):
        result["failure"] = f"it is not fully patched: {row['swaps']}"
    return result


def _distance(logits: Any, reference: Any) -> float:
    return float(f"{np.linalg.norm(logits - reference) / np.linalg.norm(reference):.3g}")


def print_table(rows: list[Row]) -> None:
    columns = ["ms", "gpu_ms", "host_ms", "speedup", "launches", "graph_breaks", "cuda_graph_skips", "logit_error"]
    print(f"{'':<24}" + "".join(f"{name:>18}" for name in columns))
    for row in rows:
        values = (row.get(name, "") for name in columns)
        cells = (" ± ".join(map(str, value)) if isinstance(value, list) else str(value) for value in values)
        print(f"{row['model'] + ' ' + row['variant']:<24}" + "".join(f"{cell:>18}" for cell in cells))


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(prog="python -m benchmark.decode", description=__doc__)
    options.add_argument("--output", type=Path, metavar="FILE", help="write the results here, as JSON")
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="stock always runs")
    options.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options.add_argument("--layers", type=int, help="this many layers, in place of the model's own number")
    options.add_argument("--fp8", action="store_true", help="FP8 weights, with a scale for each channel")
    options.add_argument(
        "--eager", action="store_true", help="without torch.compile, so that the host bounds gpu_ms too"
    )
    options.add_argument("--batch", type=int, default=1)
    options.add_argument("--cache-length", type=int, default=512, help="the prompt fills half of it")
    options.add_argument("--steps", type=int, default=24, help="decode steps in a block")
    options.add_argument("--blocks", type=int, default=9)
    options.add_argument("--compile-seconds", type=float, default=300, help="drop the variants that take longer")
    return options


def main(arguments: list[str] | None = None) -> None:
    command = parser()
    options = command.parse_args(arguments)
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        command.error(f"--output must be a file in an existing folder, got {options.output}")
    if options.blocks < 2 or options.steps < 1 or max(options.steps, CHECKED_STEPS) > options.cache_length // 2:
        command.error("it takes at least two blocks, of steps that fit in half of --cache-length")
    if options.device == "cuda" and not torch.cuda.is_available():
        command.error("there is no CUDA device: --device cpu runs without one")
    start = time.monotonic()
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    names = dict.fromkeys(["stock", *options.variants])
    variants = [Variant(model, name, settings) for model in dict.fromkeys(options.models) for name in names]
    rows = run(variants, options.blocks, options.compile_seconds)
    if options.output:
        about = asdict(settings) | {
            "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "seconds": round(time.monotonic() - start),
        }
        options.output.write_text(json.dumps({"run": about, "variants": rows}, indent=1) + "\n", encoding="utf-8")
    print_table(rows)
    if failures := [f"{row['model']} {row['variant']}: {row['failure']}" for row in rows if "failure" in row]:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
