"""The programs in docs/examples."""

import runpy
from unittest import mock

from rope_kernels.runtime import compiler
from tests.support.processes import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))


def test_patched_models_are_as_close_to_fp32(device):
    errors = example("transformers_models")["main"](device)
    assert errors.keys() == {"llama", "qwen3"}
    assert all(stock != patched and 0 < patched <= 1.05 * stock for stock, patched in errors.values())


def test_decode_loop(device):
    assert example("decode_loop")["main"](device) < 2**-7


def test_moonvit(device):
    moonvit = example("moonvit")
    rope = moonvit["prepare"](device)
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError("compiled after prepare")):
        similarities = moonvit["main"](rope, device)
    assert similarities
    assert all(similarity >= 0.9999 for similarity in similarities)  # false for NaN
