"""One suite for each op, and one for their quantized forms."""

from collections.abc import Sequence
from dataclasses import replace

from benchmark.suites import activation, fused, latent, quantized, rope, tail, vision
from benchmark.workload import HUGE, Workload


def _with_huge_case(workloads: Sequence[Workload], label: str) -> list[Workload]:
    return [replace(each, tokens=(*each.tokens, HUGE)) if each.label == label else each for each in workloads]


SUITES: dict[str, Sequence[Workload]] = {
    "rope": _with_huge_case(rope.WORKLOADS, "Llama-3.1-8B 32/8x128"),
    "vision": _with_huge_case(vision.WORKLOADS, "MoonViT 12x128, in place, positions"),
    "tail": _with_huge_case(tail.WORKLOADS, "index query TP1 32x128, in place"),
    "activation": _with_huge_case(activation.WORKLOADS, "silu_and_mul 2048"),
    "fused": _with_huge_case(fused.WORKLOADS, "Qwen3-8B 32/8x128"),
    "quantized": quantized.WORKLOADS,
    "latent": latent.WORKLOADS,
}
