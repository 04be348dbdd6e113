"""One suite for each op, and one for their quantized forms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmark.suites import activation, fused, latent, mla, models, norm, quantized, rope, tail, vision
from benchmark.workload import HUGE, Workload


class Suite(NamedTuple):
    """An op's workloads, with its title in the report and the label of the one that is plotted."""

    title: str
    workloads: Sequence[Workload]
    plotted: str


def _with_huge_case(workloads: Sequence[Workload], label: str) -> list[Workload]:
    return [replace(each, tokens=(*each.tokens, HUGE)) if each.label == label else each for each in workloads]


_LLAMA, _QWEN, _MOONVIT = "Llama-3.1-8B 32/8x128", "Qwen3-8B 32/8x128", "MoonViT 12x128, in place, positions"
_INDEX_QUERY = "index query TP1 32x128"
SUITES = {
    "rope": Suite("RoPE", _with_huge_case(rope.WORKLOADS, _LLAMA), _LLAMA),
    "vision": Suite("Vision RoPE", _with_huge_case(vision.WORKLOADS, _MOONVIT), _MOONVIT),
    "tail": Suite("Tail RoPE", _with_huge_case(tail.WORKLOADS, f"{_INDEX_QUERY}, in place"), f"{_INDEX_QUERY}, base"),
    "activation": Suite(
        "Activations", _with_huge_case(activation.WORKLOADS, "silu_and_mul 2048"), "silu_and_mul 14336"
    ),
    "fused": Suite("Fused", _with_huge_case(fused.WORKLOADS, _QWEN), _QWEN),
    "quantized": Suite("Quantized", quantized.WORKLOADS, "SiLU to FP8/128, columns, 2048"),
    "latent": Suite("MLA prologue", latent.WORKLOADS, "Q in place, norm, v3.2, 16 heads"),
    "norm": Suite("Residual norm", norm.WORKLOADS, "Add and norm, 4096"),
}
# Each runs only when it is named, and its results are in the table of docs/models.md.
BY_MODEL = {"models": Suite("By model", models.WORKLOADS, ""), "mla": Suite("MLA hooks", mla.WORKLOADS, "")}
