"""The live engines' tables for the manual and the README, from the stored results."""

from typing import Any

from benchmark import results
from benchmark.engines import report, shapes_page
from benchmark.markdown import provenance, ratio, table

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
HEADLINE_MODELS = ("Qwen3-8B", "Qwen3-8B,fp8", "Qwen3-8B,block8", "Llama-3.1-8B", "Llama-3.1-8B,fp8", "Qwen3-0.6B")
HEADLINE_COLUMNS = {
    "Decode GPU time, off ÷ on, at batch 1 / 8 / 32 / 128": ("graph 1", "graph 8", "graph 32", "graph 128"),
    "Decode wall time, off ÷ on, at batch 1": ("step 1",),
    "Prefill wall time, off ÷ on, for 128 tokens": ("prefill 128",),
}


def headline() -> str:
    rows = []
    for engine, name in ENGINES.items():
        for case in _cases(engine, "h100"):
            if case["model"] in HEADLINE_MODELS and case["mode"] == "compiled":
                ratios = {measure: ratio(times["speedup"][0]) for measure, times in case["times"].items()}
                cells = [" / ".join(ratios[measure] for measure in column) for column in HEADLINE_COLUMNS.values()]
                rows.append([name, report.title(case), *cells])
    return table(["Engine", "Model", *HEADLINE_COLUMNS], rows)


def fields() -> dict[str, str]:
    """What the templates in benchmark/pages/ take from the engines' results."""
    stored = sorted(path.stem for path in results.ENGINES.glob("*.json"))
    found = {"engine_runs": provenance({name: results.read(results.ENGINES, name)["run"] for name in stored})}
    found["shapes"] = shapes_page.tables()
    for engine in ENGINES:
        cases = _cases(engine, "h100")
        found[f"{engine}_graphs"] = report.speedups(cases, ["graph"])
        found[f"{engine}_wall_times"] = report.speedups(cases, ["step", "prefill", "mixed"])
        found[f"{engine}_outputs"] = report.outputs(cases)
    found["h200"] = "\n\n".join(
        report.measures(_cases(engine, "h200"), f"{name}'s decode GPU time, off ÷ on, by batch", "graph")
        for engine, name in ENGINES.items()
    )
    found["engine_starts"] = _starts()
    return found


def _starts() -> str:
    rows = []
    for case in results.read(results.ENGINES, "start-h100")["cases"]:
        off, on = (case[side]["seconds"] for side in ("off", "on"))
        rows.append(
            [case["model"], "Empty" if case["on"]["cold"] else "Full", f"{off:.1f}", f"{on:.1f}", ratio(off / on)]
        )
    return table(["Model", "vLLM's compile cache", "Off, s", "On, s", "Off ÷ on"], rows)


def _cases(engine: str, gpu: str) -> list[dict[str, Any]]:
    """Compiled before eager, and whole models before those with fewer layers."""

    def place(case: dict[str, Any]) -> tuple[Any, ...]:
        model = case["model"]
        return case["mode"], "noise" in model, (*HEADLINE_MODELS, model).index(model), model

    return sorted((case for run in results.engine_runs(f"{engine}-{gpu}*") for case in run["cases"]), key=place)
