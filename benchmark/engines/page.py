"""The manual's page on the live engines, and the README's table, from the stored results."""

from pathlib import Path
from string import Template
from typing import Any

from benchmark import results
from benchmark.engines import report
from benchmark.markdown import provenance, ratio, table

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
HEADLINE_MODELS = ("Qwen3-8B", "Llama-3.1-8B", "Qwen3-0.6B")
HEADLINE_MEASURES = {
    "graph 1": "Decode graph, batch 1",
    "graph 8": "8",
    "graph 32": "32",
    "graph 128": "128",
    "step 1": "Whole step, batch 1",
    "prefill 128": "Prefill of 128",
}


def headline() -> str:
    rows = []
    for engine, name in ENGINES.items():
        for case in _cases(engine, "h100"):
            if case["model"] in HEADLINE_MODELS and case["mode"] == "compiled":
                rows.append([name, case["model"], *(ratio(case["times"][m]["speedup"][0]) for m in HEADLINE_MEASURES)])
    return table(["Engine", "Model", *HEADLINE_MEASURES.values()], rows)


def page() -> str:
    h200 = [report.measures(_cases(engine, "h200"), f"{name}, by batch", "graph") for engine, name in ENGINES.items()]
    outputs = [f"In {name}:\n\n{report.outputs(_cases(engine, 'h100'))}" for engine, name in ENGINES.items()]
    stored = sorted(path.stem for path in results.ENGINES.glob("*.json"))
    return Template(Path(__file__).with_name("page.template.md").read_text(encoding="utf-8")).substitute(
        {engine: report.speedups(_cases(engine, "h100")) for engine in ENGINES},
        h200="\n\n".join(h200),
        outputs="\n\n".join(outputs),
        runs=provenance({name: results.read(results.ENGINES, name)["run"] for name in stored}),
    )


def _cases(engine: str, gpu: str) -> list[dict[str, Any]]:
    """Compiled before eager, and whole models before those with fewer layers."""
    cases = results.read(results.ENGINES, f"{engine}-{gpu}")["cases"]
    return sorted(cases, key=lambda case: (case["mode"], "noise" in case["model"], "layers=" in case["model"]))
