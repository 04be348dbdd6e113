"""Time projections against cuBLAS over many models' linears. The plugins' token limits rest on this."""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import rope_kernels as rk
from benchmark import results, runner, timing
from benchmark.measure import WrongResultError, timing_stream
from benchmark.suites.fused import PAGE_SIZE, shuffled_slots
from benchmark.workload import DTYPE, random, text_positions

BLOCKS = 7
# Of the weights that a graph goes through. It is several times L2.
LEAST_BYTES, MOST_WEIGHTS = 300e6, 48
# Hidden size, heads of Q and of K, their width, the MLP's width or 0 for experts, and whether Q and K have a norm.
GEOMETRIES = {
    "SmolLM2-135M": (576, 9, 3, 64, 1536, False),
    "Qwen2.5-0.5B": (896, 14, 2, 64, 4864, False),
    "Qwen3-0.6B": (1024, 16, 8, 128, 3072, True),
    "Gemma-3-1B": (1152, 4, 1, 256, 6912, True),
    "Qwen2.5-1.5B": (1536, 12, 2, 128, 8960, False),
    "Llama-3.2-1B": (2048, 32, 8, 64, 8192, False),
    "Qwen3-1.7B": (2048, 16, 8, 128, 6144, True),
    "Qwen3-30B-A3B": (2048, 32, 4, 128, 0, True),
    "Qwen3-4B": (2560, 32, 8, 128, 9728, True),
    "gpt-oss": (2880, 64, 8, 64, 0, False),
    "Phi-3-mini": (3072, 32, 32, 96, 8192, False),
    "Gemma-3-12B": (3840, 16, 8, 256, 15360, True),
    "Qwen3-8B": (4096, 32, 8, 128, 12288, True),
    "Llama-3.1-8B": (4096, 32, 8, 128, 14336, False),
    "Llama-3.1-8B, TP2": (4096, 16, 4, 128, 7168, False),
    "Qwen3-8B, TP4": (4096, 8, 2, 128, 3072, True),
    "Qwen3-235B, TP8": (4096, 8, 1, 128, 0, True),
    "Mistral-Small-24B": (5120, 32, 8, 128, 32768, False),
    "Qwen3-32B": (5120, 64, 8, 128, 25600, True),
    "Qwen3-32B, TP2": (5120, 32, 4, 128, 12800, True),
    "Qwen3-32B, TP4": (5120, 16, 2, 128, 6400, True),
    "Gemma-3-27B, TP2": (5376, 16, 8, 128, 10752, True),
    "Yi-34B, TP2": (7168, 28, 4, 128, 10240, False),
    "Llama-3.1-70B, TP2": (8192, 32, 4, 128, 14336, False),
    "Llama-3.1-70B, TP4": (8192, 16, 2, 128, 7168, False),
    "Llama-3.1-70B, TP8": (8192, 8, 1, 128, 3584, False),
}
# Rows and columns: routers, shared experts and the linears of MLA.
OTHERS = [(128, 2048), (256, 7168), (576, 7168), (2112, 7168), (3072, 1536), (7168, 256), (7168, 2048), (24576, 1536)]


@dataclass(frozen=True)
class Linear:
    """`heads` are those of Q and K, their width and whether they have a norm."""

    suite: ClassVar[str] = "shapes"
    epilogue: str
    rows: int
    columns: int
    heads: tuple[int, int, int, bool] | None = None
    tokens: tuple[int, ...] = (1, 8, 16, 24, 32)

    @property
    def label(self) -> str:
        return f"{self.epilogue} {self.columns} to {self.rows}"


def linears() -> list[Linear]:
    found = [Linear("plain", rows, columns) for rows, columns in OTHERS]
    for hidden, heads, kv_heads, head_dim, mlp, normed in GEOMETRIES.values():
        found.append(Linear("prologue", (heads + 2 * kv_heads) * head_dim, hidden, (heads, kv_heads, head_dim, normed)))
        found.append(Linear("plain", hidden, heads * head_dim))
        found += [Linear("gate", 2 * mlp, hidden), Linear("plain", hidden, mlp)] if mlp else []
    return list(dict.fromkeys(found))


@cache
def warm_up(linear: Linear) -> tuple[Any, rk.ProjectionForward]:
    """The op that follows the GEMM, if any, and the projection."""
    then: Any = None
    if linear.heads:
        heads, kv_heads, head_dim, normed = linear.heads
        geometry: dict[str, Any] = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
        table: dict[str, Any] = {"frequencies": rk.Frequencies(1e6), "max_positions": 2**17}
        then = rk.FusedRoPEForward(**geometry, **table, qk_norm=normed, cache_dtype=DTYPE).prepare()
    elif linear.epilogue == "gate":
        then = rk.ActivationForward("silu_and_mul", width=linear.rows // 2).prepare()
    return then, rk.ProjectionForward(in_features=linear.columns, out_features=linear.rows, then=then).prepare()


def measure(linear: Linear, tokens: int, blocks: int) -> dict[str, Any]:
    """Microseconds a call. Each follows a small kernel of torch's, whose time is in both figures."""
    with timing_stream():
        x, weights = random(tokens, linear.columns, device="cuda"), _weights(linear)
        ways, out = _ways(linear, x)
        outputs = []
        for way in ways.values():
            way(weights[0])
            outputs.append(out.float())
            out.zero_()
        if not (outputs[0] - outputs[1]).norm() < 2**-6 * outputs[0].norm():
            raise WrongResultError(linear.label)

        def after_a_kernel(way: Callable[[Tensor], None], weight: Tensor) -> None:
            x.neg_()
            way(weight)

        calls = {name: [partial(after_a_kernel, way, weight) for weight in weights] for name, way in ways.items()}
        samples = timing.paired({name: timing.gpu_timer(each, cold=False) for name, each in calls.items()}, blocks)
    shape = {"epilogue": linear.epilogue, "rows": linear.rows, "columns": linear.columns, "heads": linear.heads}
    return {**shape, "tokens": tokens, **{name: timing.summarize(times)[0] for name, times in samples.items()}}


@lru_cache(maxsize=1)
def _weights(linear: Linear) -> list[Tensor]:
    count = min(max(2, round(LEAST_BYTES / (DTYPE.itemsize * linear.rows * linear.columns))), MOST_WEIGHTS)
    torch.cuda.empty_cache()
    return [random(linear.rows, linear.columns, device="cuda").mul_(linear.columns**-0.5) for _ in range(count)]


def _ways(linear: Linear, x: Tensor) -> tuple[dict[str, Callable[[Tensor], None]], Tensor]:
    """cuBLAS followed by our op, and the projection, with the tensor that both write."""
    then, projection = warm_up(linear)
    tokens, widths = len(x), [linear.rows]
    out = x.new_zeros(tokens, linear.rows // 2 if linear.epilogue == "gate" else linear.rows)
    arguments: dict[str, Any] = {"out": out}
    if linear.heads:
        heads, kv_heads, head_dim, normed = linear.heads
        widths = [count * head_dim for count in (heads, kv_heads, kv_heads)]
        (slots, pages), out = shuffled_slots(tokens, PAGE_SIZE, "cuda"), x.new_zeros(tokens, widths[0])
        k_cache, v_cache = x.new_zeros(2, pages, PAGE_SIZE, kv_heads, head_dim)
        arguments = {"q_out": out, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        arguments["positions"] = text_positions(tokens, "cuda")
        arguments |= dict.fromkeys(["q_weight", "k_weight"] if normed else [], x.new_ones(head_dim))

    def cublas(weight: Tensor) -> None:
        if then:
            then.execute(*functional.linear(x, weight).split(widths, dim=1), **arguments)
        else:
            torch.mm(x, weight.T, out=out)

    return {"cublas": cublas, "ours": lambda weight: projection.execute(x, weight, **arguments)}, out


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.shapes", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="write the results here, as JSON")
    parser.add_argument("--jobs", type=int, default=16, help="processes that compile side by side")
    parser.add_argument("--commit", help="the commit to record, outside a git checkout")
    options, start = parser.parse_args(arguments), time.monotonic()
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error(f"--output must be a file in a folder that exists, got {options.output}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA device")
    cases, failures = runner.run(linears(), sys.modules[__name__], BLOCKS, options.jobs)
    merged: dict[str, dict[str, Any]] = {}
    for case in cases:
        tokens, times = case.pop("tokens"), [case.pop("cublas"), case.pop("ours")]
        merged.setdefault(str(case), case | {"cublas_and_ours": {}})["cublas_and_ours"][tokens] = times
    results.save(options.output, results.describe_run(options.commit, start), list(merged.values()))
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
