"""The layer benchmark's columns do the same job. No test here asserts a speed."""

from dataclasses import replace

import pytest

from benchmark import results
from benchmark.chains import __main__ as chains_command
from benchmark.layer import __main__ as layer_command
from benchmark.layer import columns, measure
from benchmark.layer.models import MODELS

SMALL = [replace(model, hidden=64, q_heads=2, k_heads=1, intermediate=96) for model in MODELS[:2]]


class WrongSlots(columns.Ours):
    def arguments(self, weights, batch):
        return super().arguments(weights, batch) | {"slots": batch.slots.roll(1)}


@pytest.mark.parametrize("model", SMALL, ids=lambda model: model.label)
@pytest.mark.parametrize(
    ("column", "is_right"),
    [(columns.Ours, True), (columns.Projections, True), (columns.Free, False), (WrongSlots, False)],
)
def test_only_a_right_layer_agrees_with_the_formulas(model, column, is_right):
    assert measure.agrees(column(model, "cpu"), model.weights("cpu"), 4) == is_right


def test_the_results_have_every_column_of_every_case():
    stored = {
        (case["label"], case["tokens"]): set(case["layer"]) for case in results.read(results.CURRENT, "layer")["cases"]
    }
    assert stored == {
        (model.label, tokens): set(columns.COLUMNS) - ({columns.PROJECTIONS} if tokens > 32 else set())
        for model in MODELS
        for tokens in model.tokens
    }


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--filter", "gpt-2"], "no model matches"), (["--output", "no/such/file"], "--output")]
)
@pytest.mark.parametrize("command", [layer_command, chains_command], ids=["layer", "chains"])
def test_bad_options(command, arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
