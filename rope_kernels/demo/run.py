"""Runs, checks and times each model's op, and prints the table."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from rope_kernels.demo.models import MAX_TOKENS, MODELS, Model, Step
from rope_kernels.runtime import compiler, devices

LAUNCHES = 50


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        compiler.require_dsl()
        if device == "cpu":
            _compile_all()
        else:
            arch = devices.architecture(torch.empty(1, device=device).device)  # also starts CUDA
            print(f"{torch.cuda.get_device_name()} ({arch.name}): BF16, in a CUDA graph replayed on changed inputs")
        return 0 if _run_all(device) else 1
    except RuntimeError as error:
        raise SystemExit(f"error: {error}") from error


def _compile_all() -> None:
    print("No CUDA device. Compiling the kernels without running them, then running the torch backend on the CPU.")
    for arch in ("sm_90a", "sm_100a"):
        print(f"{arch}: compiled {sum(len(model.construct().compile(arch)) for model in MODELS)} kernels")


def _run_all(device: str) -> bool:
    print(f"\n{'op':<32}{'prepare s':>10}{'tokens':>8}{'µs':>10} {'GB/s':>8}  check")
    all_match = True
    for model in MODELS:
        start = time.perf_counter()
        op = model.construct().prepare(device)
        prepare_seconds = time.perf_counter() - start
        for tokens in (1, min(model.most_tokens, MAX_TOKENS if device == "cuda" else 64)):
            step = model.step(tokens, device)
            microseconds = _time_on_gpu(op, step) if device == "cuda" else _time_on_cpu(op, step)
            matches = _matches(model, op, step)
            all_match &= matches
            gigabytes = sum(tensor.nbytes for tensor in (*step.inputs, *step.outputs)) / 1e9
            rate = _three_digits(gigabytes / microseconds * 1e6)
            verdict = "MISMATCH" if not matches else "bit-exact" if model.exact and device == "cuda" else "within 1 ULP"
            figures = f"{prepare_seconds:>10.2f}{tokens:>8} {microseconds:>9.2f} {rate:>8}"
            print(f"{model.name:<32}{figures}  {verdict}")
    return all_match


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _time_on_gpu(op: Any, step: Step) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAUNCHES):
            step.execute(op)

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / LAUNCHES)

    return _median_on_new_inputs(step, replay)


def _time_on_cpu(op: Any, step: Step) -> float:
    def call() -> float:
        start = time.perf_counter()
        step.execute(op)
        return 1e6 * (time.perf_counter() - start)

    return _median_on_new_inputs(step, call)


def _median_on_new_inputs(step: Step, timed: Callable[[], float]) -> float:
    samples = []
    for _ in range(5):
        for tensor in step.inputs:
            step.draw(tensor)
        for tensor in step.outputs:
            tensor.fill_(torch.nan)
        samples.append(timed())
    return statistics.median(samples)


def _matches(model: Model, op: Any, step: Step) -> bool:
    """Within one BF16 or FP8 ULP of float64, with a floor where products cancel, and bit for bit where promised."""
    for output, exact in zip(step.outputs, step.expected(op), strict=True):
        mantissa_bits, floor = (3, 2**-9) if output.element_size() == 1 else (7, 1e-5)
        ulp = torch.exp2(exact.abs().log2().floor() - mantissa_bits)
        if not ((output.double() - exact).abs() <= ulp.clamp(min=floor)).all():
            return False
    if not model.exact or op.backend == "torch":
        return True
    from_kernel = [_bytes(output).clone() for output in step.outputs]
    step.execute(model.construct().prepare("cuda", backend="torch"))
    return all(torch.equal(a, _bytes(b)) for a, b in zip(from_kernel, step.outputs, strict=True))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(-1).view(torch.uint8)
