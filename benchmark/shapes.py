"""Time projections against cuBLAS and CUTLASS over many models' linears. The plugins' token limits rest on this."""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark import peers, results, runner, timing
from benchmark.chains.columns import identity
from benchmark.chains.layers import GROUPS
from benchmark.measure import WrongResultError, are_close, timing_stream
from benchmark.suites.fused import PAGE_SIZE, shuffled_slots
from benchmark.workload import DTYPE, random
from rope_kernels.integrations.engines.token_limits import takes_16_bits
from rope_kernels.ops.projection.spec import TOKEN_TILES

BLOCKS = 7
# The order of a case's times: the peer, a projection with constant weights, and in BF16 one without.
PEER, OURS, DEFAULT = "peer", "ours", "default"
GATE, BY_TOKEN = "silu_and_mul", rk.FP8(None)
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
    """`heads` are those of Q and K, their width and whether they have a norm. An FP8 weight has one scale."""

    suite: ClassVar[str] = "shapes"
    epilogue: str
    rows: int
    columns: int
    heads: tuple[int, int, int, bool] | None = None
    is_fp8: bool = False
    tokens: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.epilogue} {self.columns} to {self.rows}{', FP8' * self.is_fp8}"


def linears() -> list[Linear]:
    found = [Linear("plain", rows, columns) for rows, columns in OTHERS]
    for hidden, heads, kv_heads, head_dim, mlp, normed in GEOMETRIES.values():
        found.append(Linear("prologue", (heads + 2 * kv_heads) * head_dim, hidden, (heads, kv_heads, head_dim, normed)))
        found.append(Linear("plain", hidden, heads * head_dim))
        found += [Linear("gate", 2 * mlp, hidden), Linear("plain", hidden, mlp)] if mlp else []
    both = [replace(each, is_fp8=is_fp8) for is_fp8 in (False, True) for each in dict.fromkeys(found)]
    return [replace(each, tokens=(1, *(n for n in TOKEN_TILES if n <= ops(each)[OURS].max_tokens))) for each in both]


@cache
def ops(linear: Linear) -> dict[str, Any]:
    """What comes before and after a peer's GEMM, if anything, and the projections.

    In FP8 they are as in the plugins: a norm has quantized for QKV and the gate, and the gate quantizes for the next.
    """
    found: dict[str, Any] = {}
    options: dict[str, Any] = {"in_features": linear.columns, "out_features": linear.rows}
    if linear.heads:
        heads, kv_heads, head_dim, normed = linear.heads
        geometry: dict[str, Any] = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim}
        table: dict[str, Any] = {"frequencies": rk.Frequencies(1e6), "max_positions": 2**12}
        found["after"] = options["then"] = rk.FusedRoPEForward(**geometry, **table, qk_norm=normed, cache_dtype=DTYPE)
    elif linear.epilogue == "gate":
        for target, name, quantize in ((found, "after", BY_TOKEN), (options, "then", GROUPS)):
            target[name] = rk.ActivationForward(
                GATE, width=linear.rows // 2, quantize=quantize if linear.is_fp8 else None
            )
    elif linear.is_fp8:
        found["before"] = rk.ActivationForward(identity, width=linear.columns, quantize=BY_TOKEN)
    if linear.is_fp8:
        is_widened = "before" in found and takes_16_bits(linear.rows, linear.columns)
        options |= {"weight_format": "fp8_tensor", "x_format": None if is_widened else BY_TOKEN}
    else:
        found[DEFAULT] = rk.ProjectionForward(**options)
    return found | {OURS: rk.ProjectionForward(**options, constant_weights=True)}


def warm_up(linear: Linear) -> None:
    for op in ops(linear).values():
        op.prepare()


def measure(linear: Linear, tokens: int, blocks: int) -> dict[str, Any]:
    """Microseconds a call. Each follows a small kernel of torch's, whose time is in every figure."""
    with timing_stream():
        x, weights = random(tokens, linear.columns, device="cuda"), _weights(linear)
        names = [name for name in (OURS, DEFAULT) if name in ops(linear) and tokens <= ops(linear)[name].max_tokens]
        ways = {name: _way(linear, name, x) for name in (PEER, *names)}
        results = []
        for way, read in ways.values():
            way(weights[0])
            results.append(read())
        if not are_close(results[1:], results[:1] * (len(ways) - 1), 2**-4 if linear.is_fp8 else 2**-6):
            raise WrongResultError(linear.label)

        def after_a_kernel(way: Callable[[Tensor], None], weight: Tensor) -> None:
            x.neg_()
            way(weight)

        calls = {name: [partial(after_a_kernel, way, weight) for weight in weights] for name, (way, _) in ways.items()}
        samples = timing.paired({name: timing.gpu_timer(each, cold=False) for name, each in calls.items()}, blocks)
    shape = {name: getattr(linear, name) for name in ("epilogue", "rows", "columns", "heads", "is_fp8")}
    return {**shape, "tokens": tokens, "times": [timing.summarize(times)[0] for times in samples.values()]}


@lru_cache(maxsize=1)
def _weights(linear: Linear) -> list[Tensor]:
    dtype = torch.float8_e4m3fn if linear.is_fp8 else DTYPE
    count = min(max(2, round(LEAST_BYTES / (dtype.itemsize * linear.rows * linear.columns))), MOST_WEIGHTS)
    torch.cuda.empty_cache()
    size = 1 if linear.is_fp8 else linear.columns**-0.5
    weights = [random(linear.rows, linear.columns, device="cuda").mul_(size).to(dtype) for _ in range(count)]
    torch.cuda.synchronize()
    return weights


def _way(linear: Linear, name: str, x: Tensor) -> tuple[Callable[[Tensor], None], Callable[[], Tensor]]:
    """A call that takes a weight, and one that reads its result."""
    before, after = (ops(linear).get(each) for each in ("before", "after"))
    op = None if name == PEER else ops(linear)[name]
    arguments, widths, read = _outputs(linear, op.options["then"] if op else after, x)
    product = x.new_empty(len(x), linear.rows) if after else arguments["out"]
    takes_codes = op.options["x_format"] if op else linear.is_fp8
    values, x_scale = BY_TOKEN.quantize(x) if takes_codes else (x, None)
    scale = x.new_full([1], linear.columns**-0.5, dtype=torch.float32) if linear.is_fp8 else None

    def way(weight: Tensor) -> None:
        if before and takes_codes:
            before.execute(x, out=values, scales_out=x_scale)
        if op:
            op.execute(values, weight, weight_scale=scale, x_scale=x_scale, **arguments)
            return
        if linear.is_fp8:
            peers.vllm_ops().cutlass_scaled_mm(product, values, weight.T, x_scale, scale, None)
        else:
            torch.mm(x, weight.T, out=product)
        if after:
            after.execute(*product.split(widths, dim=1), **arguments)

    return way, read


def _outputs(linear: Linear, then: Any, x: Tensor) -> tuple[dict[str, Any], list[int], Callable[[], Tensor]]:
    """The arguments of `then` but for its inputs, the widths of those, and a call that reads its result."""
    tokens = len(x)
    if linear.heads:
        heads, kv_heads, head_dim, normed = linear.heads
        widths = [count * head_dim for count in (heads, kv_heads, kv_heads)]
        (slots, pages), q = shuffled_slots(tokens, PAGE_SIZE, "cuda"), x.new_zeros(tokens, widths[0])
        k_cache, v_cache = x.new_zeros(2, pages, PAGE_SIZE, kv_heads, head_dim)
        arguments = {"q_out": q, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        arguments["positions"] = torch.arange(tokens, device="cuda") * 31
        return (
            arguments | dict.fromkeys(["q_weight", "k_weight"] if normed else [], x.new_ones(head_dim)),
            widths,
            q.float,
        )
    width = then.options["width"] if then else linear.rows
    if quantize := then and then.options["quantize"]:
        codes, scales = quantize.allocate((tokens, width))
        return {"out": codes, "scales_out": scales}, [linear.rows], partial(quantize.dequantize, codes, scales)
    out = x.new_zeros(tokens, width)
    return {"out": out}, [linear.rows], out.float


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
        tokens, times = case.pop("tokens"), case.pop("times")
        merged.setdefault(str(case), case | {"times": {}})["times"][tokens] = times
    results.save(options.output, results.describe_run(options.commit, start), list(merged.values()))
    if failures:
        raise SystemExit("\n".join(["incomplete:", *failures]))


if __name__ == "__main__":
    main()
