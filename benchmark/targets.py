"""The project's speed targets, each judged from one run's results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmark.results import Case, mean_speedup
from benchmark.suites.activation import COMMON_GATES
from benchmark.workload import COPY, OURS

NOISE = 0.98
LARGE_BYTES = 32e6
LLAMA, QWEN = "Llama-3.1-8B 32/8x128", "Qwen3-8B 32/8x128"


def labelled(start: str) -> Callable[[Case], bool]:
    return lambda case: case.label.startswith(start)


GROUPS: dict[str, tuple[Callable[[Case], bool], float | None]] = {
    "RoPE": (lambda case: case.suite == "rope", 1.07),
    "RoPE, where SGLang ran": (lambda case: case.suite == "rope" and "SGLang" in case.warm, 1.07),
    "Vision RoPE": (lambda case: case.suite == "vision", 1.10),
    "Tail RoPE": (lambda case: case.suite == "tail", 1.25),
    "SiLU and GELU gates": (lambda case: case.label.split()[0] in COMMON_GATES, 1.03),
    "Other activations": (lambda case: case.suite == "activation" and case.label.split()[0] not in COMMON_GATES, 1.25),
    "Norm + RoPE + cache": (lambda case: case.suite == "fused", None),
    "SiLU to FP8 in groups of 128": (labelled("SiLU to FP8/128, columns"), 1.08),
    "SiLU to FP8 with packed scales": (labelled("SiLU to FP8/128, packed"), 1.15),
    "Masked SiLU to FP8": (labelled("masked"), 1.15),
    "SiTU to FP8": (labelled("situ to FP8"), 1.4),
    "SiLU to FP8 per token": (labelled("SiLU to FP8 per token"), 1.25),
    "SiLU to static FP8": (labelled("SiLU to static"), 1.05),
    "SiLU to MXFP8": (labelled("SiLU to MXFP8"), 1.05),
    "Inverse tail to FP8": (labelled("inverse tail"), 1.05),
    "FP8 round trip": (labelled("FP8 round trip"), 1.05),
    "FP4 round trip": (labelled("FP4 round trip"), 2),
}


# What is timed on the host: its title, its suite, its provider, and the one that it replaces.
HOST_CALLS = [
    ("`RoPEForward.execute`", "rope", OURS, "vLLM"),
    ("`rk.rotary_embedding`", "rope", "rk.rotary_embedding", "vLLM"),
    ("`FusedRoPEForward.execute`", "fused", OURS, "vLLM"),
    ("`FusedRoPEForward.execute`", "fused", OURS, "vLLM chain"),
    ("`ActivationForward.execute`", "activation", OURS, "vLLM"),
    ("`rk.silu_and_mul` with `out`", "activation", "rk.silu_and_mul", "vLLM"),
    ("`rk.silu_and_mul`, allocating", "activation", "rk.silu_and_mul, allocating", "vLLM, allocating"),
]


class Verdict(NamedTuple):
    target: str
    measured: str
    met: bool | None


def named(cases: Sequence[Case], label: str, low: int = 1, high: float = float("inf")) -> list[Case]:
    return [case for case in cases if case.label == label and low <= case.tokens <= high]


def large(cases: Sequence[Case], *, quantized: bool) -> list[Case]:
    return [case for case in cases if case.bytes >= LARGE_BYTES and (case.suite == "quantized") == quantized]


def below_copy(cases: Sequence[Case], share: float = 0.97) -> list[Case]:
    return [case for case in large(cases, quantized=False) if case.speedup(over=COPY) < share]


def gemm_excess(case: Case) -> float:
    """How many microseconds more than the best peer ours adds between GEMMs."""
    times = case.times("gemms")
    return times[OURS] - times[case.fastest_peer("gemms")]


def verdicts(cases: Sequence[Case]) -> Iterator[Verdict]:
    yield _at_least("Every timed case against its fastest peer", NOISE, [case.speedup() for case in cases])
    for name, (belongs, target) in GROUPS.items():
        if target:
            group = list(filter(belongs, cases))
            yield _at_least(f"{name}: geometric mean", target, [mean_speedup(group)] if group else [])
    for what, target, chosen in [
        ("RoPE 32/8 × 128 up to 32 tokens", 2.5, named(cases, LLAMA, high=32)),
        ("RoPE 32/8 × 128 from 4096 tokens", 1.75, named(cases, LLAMA, low=4096)),
        ("situ at one token of 28672", 12, named(cases, "situ_and_mul 28672", high=1)),
        ("swigluoai at one token of 28672", 6, named(cases, "swigluoai_and_mul 28672", high=1)),
        ("silu at one token of 28672", 6, named(cases, "silu_and_mul 28672", high=1)),
        ("Fused 32/8 × 128 at one token", 2.4, named(cases, QWEN, high=1)),
    ]:
        yield _at_least(f"{what}, against vLLM", target, [case.speedup(over="vLLM") for case in chosen])
    fused = [case.speedup(over=COPY) for case in named(cases, QWEN, low=4096)]
    yield _at_least("Fused 32/8 × 128 from 4096 tokens, against a copy", 0.95, fused)
    total, slow = len(large(cases, quantized=False)), len(below_copy(cases))
    yield Verdict("32 MB or more to move, unquantized: 97% of a copy", f"{total - slow} of {total} cases", not slow)
    in_fp8 = [case.speedup(over=COPY) for case in large(cases, quantized=True) if "FP8" in case.label]
    yield _at_least("32 MB or more to move, in FP8, against a copy", 0.95, in_fp8)
    pairs = zip(
        *(named(cases, f"query TP1 64x512, {kind}", low=4096) for kind in ("compressed", "in place")), strict=True
    )
    ratios = [copied.times()[OURS] / in_place.times()[OURS] for copied, in_place in pairs]
    yield _at_least("Tail 64 × 512 at prefill, in place against out of place", 5, ratios)
    yield _between_gemms(cases)


def _at_least(what: str, target: float, ratios: Sequence[float]) -> Verdict:
    if not ratios:
        return Verdict(f"{what}: {target:g}×", "Not timed", None)
    return Verdict(
        f"{what}: {target:g}×", f"{min(ratios):.3f}×{' at worst' * (len(ratios) > 1)}", min(ratios) >= target
    )


def _between_gemms(cases: Sequence[Case]) -> Verdict:
    excesses = [(gemm_excess(case), case.gemms[OURS][1]) for case in cases if case.gemms]
    ahead, clear = sum(excess <= 0 for excess, _ in excesses), sum(excess > spread for excess, spread in excesses)
    measured = f"{ahead} of {len(excesses)} cases; {clear} are behind by more than their spread"
    return Verdict("Between GEMMs: no slower than the best peer", measured, ahead == len(excesses))


def host_verdicts(host: dict[str, Any]) -> Iterator[Verdict]:
    for title, suite, ours, peer in HOST_CALLS:
        calls = host["calls"][suite]
        worst = max(calls[ours][state][0] / calls[peer][state][0] for state in calls[ours])
        yield Verdict(f"Host time of {title}: at most 1.2× that of {peer}", f"{worst:.2f}× at worst", worst <= 1.2)
    cold, cached = host["starts"]["cold"], host["starts"]["cached"]
    yield Verdict(
        "`prepare` from the cache: under 50 ms", f"{1e3 * cached['prepare']:.0f} ms", cached["prepare"] < 0.05
    )
    share = cached["first_result"] / cold["first_result"]
    measured = f"{share:.0%}; starting torch and CUDA alone takes {cached['torch'] / cold['first_result']:.0%}"
    yield Verdict("A second process's first result: half a cold one's time", measured, share <= 0.5)
