"""`python -m rope_kernels`."""

import re

import pytest
import torch

from rope_kernels.demo import run
from rope_kernels.demo.models import MODELS
from tests.support.processes import run_python


def test_every_op_matches():
    output = run_python("-m", "rope_kernels")
    assert ("No CUDA device" in output and "sm_100a: compiled" in output) != torch.cuda.is_available()
    assert all(output.count(model.name) == 2 for model in MODELS)
    assert "MISMATCH" not in output
    assert all(float(rate) > 0 for rate in re.findall(r"(\S+)  (?:bit-exact|within)", output) or [0])


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_a_mismatch_fails_the_run(model, monkeypatch, capsys):
    def spoiled(tokens, device):
        step = model.step(tokens, device)
        return step._replace(execute=lambda op: (step.execute(op), step.outputs[-1][0].mul_(1.02)))

    monkeypatch.setattr(run, "MODELS", [model._replace(step=spoiled)])
    monkeypatch.setattr(run, "MAX_TOKENS", 64)
    monkeypatch.setattr(run, "_compile_all", lambda: None)
    assert run.main() == 1
    assert "MISMATCH" in capsys.readouterr().out
