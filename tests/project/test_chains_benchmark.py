"""The chains do the same job. No test here asserts a speed."""

from dataclasses import replace

import pytest

from benchmark.chains import columns, measure
from benchmark.chains.layers import LAYERS

SMALL = [
    replace(each, model=replace(each.model, hidden=256, q_heads=2, k_heads=1, intermediate=384)) for each in LAYERS[4:8]
]


class WrongWeights(columns.Projections):
    def project(self, name, x, weight, **arguments):
        super().project(
            name, x, weight._replace(values=weight.values.float().roll(1, 0).to(weight.values.dtype)), **arguments
        )


@pytest.mark.parametrize("layer", SMALL, ids=lambda layer: layer.label)
@pytest.mark.parametrize("column", [columns.Projections, columns.Unquantized, WrongWeights])
def test_only_a_right_chain_agrees_with_fp32_gemms(layer, column, device):
    assert measure.agrees(column(layer, device), layer.weights(device), 4) == (column is not WrongWeights)
