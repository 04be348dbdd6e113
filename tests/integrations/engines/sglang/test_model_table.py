"""SGLang's table in docs/models.md."""

from functools import partial

import pytest
import torch

from benchmark.suites.models import label
from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.sglang import plugin, report
from rope_kernels.integrations.sglang.releases import RELEASES
from tests.integrations.engines import model_table
from tests.integrations.engines.model_table import Row
from tests.integrations.engines.sglang import engine, gqa_layers, layers, mla_layers

FP8 = torch.float8_e4m3fn
POOLS = {"BF16": {}, "FP8": {"dtype": FP8}, "packed FP8": {"dtype": FP8, "packed": True}}
# Each with its pool and its workload.
MLA = [
    ("DeepSeek V4", "packed FP8", "SGLang V4, 64 heads"),
    ("DeepSeek V4.1", "packed FP8", "SGLang V4.1, 8 heads"),
    ("DeepSeek V3.2", "BF16", "SGLang V3.2, 16 heads"),
    ("DeepSeek V3.2", "packed FP8", "SGLang V3.2, v3.2 rows, 16 heads"),
    ("GLM-5", "packed FP8", "SGLang GLM-5, v3.2 rows, 8 heads"),
    ("GLM-5 Next", "packed FP8", None),
    ("Kimi K3", "BF16", "SGLang Kimi K3"),
    ("Kimi K3", "FP8", None),
]


def counted_row(model, precision, workload, construct, run):
    plugin._modules.clear()
    stock, fused = construct(), layers.load(construct())
    counts = [model_table.count(partial(run, layer)) for layer in (stock, fused)]
    return Row(model, precision, model_table.outcome(report()), *counts, workload)


def run_mla(model, pool, layer):
    if model in mla_layers.V4_MODELS:
        return mla_layers.run_v4(layer)
    return mla_layers.run(layer, mla_layers.make_pool(layer, **POOLS[pool]))


@pytest.mark.usefixtures("projections", "capturing")
def test_the_manual_has_each_models_real_layer(monkeypatch):
    monkeypatch.setattr(projections, "_may_quantize_less", lambda: False)  # as at the models' real sizes
    rows = [
        counted_row(
            model, f"BF16, {pool}", workload, partial(mla_layers.construct, model), partial(run_mla, model, pool)
        )
        for model, pool, workload in MLA
    ]
    plugin._modules.clear()
    layer = layers.load(gqa_layers.construct_minimax())
    rows.append(Row("MiniMax M3", "Any", model_table.outcome(report()), None, None, None))
    for model, form, is_fp8 in model_table.GQA:
        run = partial(gqa_layers.run, model, mode=engine.ForwardMode.DECODE, **POOLS["FP8" if is_fp8 else "BF16"])
        words, workload = model_table.precision(form, is_fp8), label(model, "SGLang", is_fp8)
        rows.append(counted_row(model, words, workload, partial(gqa_layers.construct, model, form), run))
    model_table.check("SGLang", RELEASES, rows)
    assert layer.forward.__func__ is type(layer).forward
