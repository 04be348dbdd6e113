"""The benchmark's bookkeeping. No test here asserts a speed."""

import json
import re
import shutil
from itertools import islice

import pytest
import torch

from benchmark import __main__ as command
from benchmark import groups, host, measure, plots, report, results, timing
from benchmark.suites import SUITES, mla, models, norm
from benchmark.workload import COPY, EAGER, EMPTY, OURS
from tests.support.processes import run_python

WORKLOADS = [workload for suite in SUITES.values() for workload in suite.workloads]
H100 = ["vllm-h100*", "sglang-h100*"]


@pytest.mark.parametrize(
    "workload", [*WORKLOADS, *norm.WORKLOADS, *models.WORKLOADS, *mla.WORKLOADS], ids=lambda workload: workload.label
)
def test_ours_does_the_formulas_job(workload):
    valid, left_out = measure.valid_providers(workload, {OURS: workload.ours, EAGER: workload.eager}, 4, "cpu")
    assert (list(valid), left_out) == ([OURS, EAGER], {})


@pytest.mark.parametrize("workload", [suite.workloads[0] for suite in SUITES.values()], ids=SUITES)
def test_wrong_and_missing_providers_are_left_out(workload):
    def idle(buffers):
        outputs = workload.ours(workload.buffers(4, "cpu"))()
        return lambda: outputs

    providers = {"idle": idle, "absent": lambda buffers: __import__("no_such_peer")}
    assert measure.valid_providers(workload, providers, 4, "cpu") == ({}, {"idle": "wrong result", "absent": "missing"})
    with pytest.raises(measure.WrongResultError):
        measure.valid_providers(workload, {OURS: idle}, 4, "cpu")


def test_a_ratio_is_against_the_fastest_peer():
    warm = {OURS: [2.0, 0], "slow": [9.0, 0], "fast": [3.0, 0], COPY: [1.0, 0], EMPTY: [0.5, 0]}
    cold = warm | {"slow": [1.0, 0]}
    decode, prefill = (results.Case("rope", "case", tokens, 1, {}, warm, cold, {}) for tokens in (128, 129))
    assert (decode.fastest_peer(), decode.speedup()) == ("fast", 1.5)
    assert (prefill.fastest_peer(), prefill.speedup()) == ("slow", 0.5)
    assert "**0.50×**" in report.losses([prefill])
    assert timing.summarize([5, 1, 2, 3, 4]) == [3, 2]


def test_selection():
    def selected(*arguments):
        return command.select(command.parser().parse_args(arguments))

    assert sum(len(each.tokens) for each in selected("--suite", "tail") if "in place" not in each.label) == 64
    assert [each.tokens for each in selected("--filter", "MINIMAX", "--tokens", "1", "7", "32")] == [(1, 32)]
    assert {each.suite for each in selected("--quick")} == set(SUITES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--filter", "no such model"], "no case matches"), (["--output", "no/such/file"], "--output")],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_retiming_one_op_leaves_the_others(tmp_path):
    shutil.copytree(results.CURRENT, tmp_path, dirs_exist_ok=True)
    runs, cases = results.load(tmp_path)
    results.save(tmp_path, {"commit": "newer"}, [vars(case) for case in cases if case.suite == "tail"])
    assert results.load(tmp_path) == (runs | {"tail": {"commit": "newer"}}, cases)


def test_the_host_states_are_what_they_say():
    buffers = SUITES["rope"].workloads[0].buffers(host.ROWS, "cpu")
    calls = (1 + host.BLOCKS) * host.CALLS
    seen = []
    for state in host.STATES:
        windows = list(islice(host.calls_of(lambda window: window.x, buffers, state), calls))
        seen.append((len({x.data_ptr() for x in windows}), len({len(x) for x in windows})))
    assert seen == [(1, 1), (calls, 1), (calls, calls)]


def test_the_results_cover_the_suites():
    runs, cases = results.load(results.CURRENT)
    assert set(runs) == set(SUITES)
    expected = [(each.label, tokens) for each in WORKLOADS for tokens in each.tokens]
    assert [(case.label, case.tokens) for case in cases] == expected


def test_each_group_of_the_summary_has_cases():
    _, cases = results.load(results.CURRENT)
    assert [name for name, belongs in groups.GROUPS.items() if not any(map(belongs, cases))] == []


def test_the_docs_are_written_from_the_results(tmp_path):
    for path, text in report.documents().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m benchmark.report"
    plots.draw(results.load(results.CURRENT)[1][:8], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "runs", "models", "kind"),
    [
        ("decode **{} faster in vLLM**", ["vllm-h100"], "Qwen3-8B", "step"),
        ("| Qwen3-8B |…| {} in vLLM", ["vllm-h100"], "Qwen3-8B", "graph"),
        ("and **{} with FP8 weights**", H100, "Qwen3-8B,fp8", "step"),
        ("| Qwen3-8B |…and {} in SGLang", ["sglang-h100"], "Qwen3-8B", "graph"),
        ("| Qwen3-0.6B |…| {},", H100, "Qwen3-0.6B", "graph"),
        ("| Llama-3.1-8B |…| {} in vLLM", ["vllm-h100-others"], "Llama-3.1-8B", "graph"),
        ("| Llama-3.1-8B |…and {} in SGLang", ["sglang-h100-llama"], "Llama-3.1-8B", "graph"),
        ("| Qwen2.5-7B,…| {},", H100, "(Qwen2.5-7B|Llama-3.2-3B),.*", "graph"),
        ("| Qwen3-30B-A3B |…| {},", H100, "Qwen3-30B-A3B,.*", "graph"),
        ("| Phi-4 |…| {},", H100, "Phi-4,.*", "graph"),
        ("with FP8 weights |…| {} in vLLM", H100, ".*-8B,fp8", "graph"),
        ("with FP8 weights |…and {} with block", H100, "Qwen3-8B,block8", "graph"),
        ("| H200 …gained {} of", ["vllm-h200", "sglang-h200"], ".*-8B,layers=8", "graph"),
    ],
)
def test_the_readmes_gains_are_the_results(line, runs, models, kind):
    cases = [case for pattern in runs for run in results.engine_runs(pattern) for case in run["cases"]]
    cases = [case for case in cases if case["mode"] == "compiled" and re.fullmatch(models, case["model"])]
    batches = {"step": (1, 8, 32, 64), "graph": (1, 8)}[kind]
    ratios = [round(case["times"][f"{kind} {batch}"]["speedup"][0], 2) for case in cases for batch in batches]
    gain = " to ".join(dict.fromkeys(f"{bound(ratios) - 1:.0%}" for bound in (min, max)))
    pattern = re.escape(line.format(gain)).replace("…", ".*")
    assert re.search(pattern, (report.ROOT / "README.md").read_text(encoding="utf-8"))


@pytest.mark.gpu
def test_one_case_end_to_end(tmp_path):
    output = tmp_path / "results.json"
    run_python("-m", "benchmark", "--filter", "swigluoai_and_mul 2880", "--tokens", "1", "--output", str(output))
    stored = json.loads(output.read_text())
    assert stored["run"]["device"] == torch.cuda.get_device_name()
    (case,) = stored["cases"]
    assert all(OURS in case[kind] for kind in ("warm", "cold", "replay", "gemms"))
