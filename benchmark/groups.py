"""The sets of cases that the report sums up."""

from collections.abc import Callable, Sequence

from benchmark.results import Case
from benchmark.suites.activation import COMMON_GATES
from benchmark.workload import COPY, OURS

NOISE = 0.98
LARGE_BYTES = 32e6
LLAMA, QWEN = "Llama-3.1-8B 32/8x128", "Qwen3-8B 32/8x128"


def labelled(start: str) -> Callable[[Case], bool]:
    return lambda case: case.label.startswith(start)


GROUPS: dict[str, Callable[[Case], bool]] = {
    "RoPE": lambda case: case.suite == "rope",
    "RoPE, where SGLang ran": lambda case: case.suite == "rope" and "SGLang" in case.warm,
    "Vision RoPE": lambda case: case.suite == "vision",
    "Tail RoPE": lambda case: case.suite == "tail",
    "SiLU and GELU gates": lambda case: case.label.split()[0] in COMMON_GATES,
    "Other activations": lambda case: case.suite == "activation" and case.label.split()[0] not in COMMON_GATES,
    "Norm + RoPE + cache": lambda case: case.suite == "fused",
    "Residual norm": lambda case: case.suite == "norm",
    "SiLU to FP8 in groups of 128": labelled("SiLU to FP8/128, columns"),
    "SiLU to FP8 with packed scales": labelled("SiLU to FP8/128, packed"),
    "Masked SiLU to FP8": labelled("masked"),
    "SiTU to FP8": labelled("situ to FP8"),
    "SiLU to FP8 per token": labelled("SiLU to FP8 per token"),
    "SiLU to static FP8": labelled("SiLU to static"),
    "SiLU to MXFP8": labelled("SiLU to MXFP8"),
    "Inverse tail to FP8": labelled("inverse tail"),
    "FP8 round trip": labelled("FP8 round trip"),
    "FP4 round trip": labelled("FP4 round trip"),
    "MLA, Q concatenated": labelled("Q concatenated"),
    "MLA, Q in place": labelled("Q in place, BF16"),
    "MLA, Q in place, with the norm and a V3.2 cache": labelled("Q in place, norm"),
    "MLA, V4 rows": labelled("v4 row"),
}

# What is timed on the host, by its suite and provider.
HOST_CALLS = {
    ("rope", OURS): "`RoPEForward.execute`",
    ("rope", "rk.rotary_embedding"): "`rk.rotary_embedding`",
    ("fused", OURS): "`FusedRoPEForward.execute`",
    ("activation", OURS): "`ActivationForward.execute`",
    ("activation", "rk.silu_and_mul"): "`rk.silu_and_mul` with `out`",
    ("activation", "rk.silu_and_mul, allocating"): "`rk.silu_and_mul`, allocating",
}


def named(cases: Sequence[Case], label: str, low: int = 1, high: float = float("inf")) -> list[Case]:
    return [case for case in cases if case.label == label and low <= case.tokens <= high]


def below_copy(cases: Sequence[Case], share: float = 0.97) -> list[Case]:
    return [case for case in cases if case.bytes >= LARGE_BYTES and case.speedup(over=COPY) < share]


def gemm_excess(case: Case) -> float:
    """How many microseconds more than the best peer ours adds between GEMMs."""
    times = case.times("gemms")
    return times[OURS] - times[case.fastest_peer("gemms")]
