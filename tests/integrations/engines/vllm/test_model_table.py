"""vLLM's table in docs/models.md."""

from functools import partial
from unittest import mock

import pytest

from benchmark.suites.models import label
from rope_kernels.integrations.engines import projections
from rope_kernels.integrations.engines.hooks import Swap
from rope_kernels.integrations.vllm import plugin, report
from rope_kernels.integrations.vllm.releases import RELEASES
from tests.integrations.engines import model_table
from tests.integrations.engines.model_table import Row
from tests.integrations.engines.vllm import engine, gqa_layers, layers, mla_layers

# Each with its precision in words, its cache, and its workload.
MLA = [
    ("DeepSeek V4", "FP8, packed FP8", "fp8", "vLLM V4, 8 heads padded to 64"),
    ("DeepSeek V4.1", "FP8, packed FP8", "fp8", "vLLM V4.1, 8 heads padded to 64"),
    ("DeepSeek V3.2", "FP8, BF16", "auto", "vLLM V3.2, 16 heads"),
    ("DeepSeek V3.2", "FP8, packed FP8", "fp8_ds_mla", "vLLM V3.2, v3.2 rows, 16 heads"),
    ("GLM-5", "FP8, BF16", "auto", "vLLM GLM-5, 8 heads"),
    ("GLM-5 Next", "FP8, BF16", "auto", "vLLM GLM-5 Next"),
    ("Kimi K3", "BF16, BF16", "auto", "vLLM Kimi K3, 12 heads"),
    ("Kimi K3", "BF16, FP8", "fp8", "vLLM Kimi K3, FP8 Q and rows, 12 heads"),
]


def counted_row(model, precision, workload, folder, build, run, **arguments):
    counts = []
    for parts in ([], plugin.installed):
        plugin._modules.clear()
        with engine.configured(folder, enforce_eager=True, **arguments) as config, engine.capturing():
            with mock.patch.object(plugin, "installed", parts):
                layer = build(config, model)
            with mock.patch.object(Swap, "suspended", not parts):
                counts.append(model_table.count(partial(run, config, layer)))
    return Row(model, precision, model_table.outcome(report()), *counts, workload)


@pytest.mark.usefixtures("projections")
def test_the_manual_has_each_models_real_layer(configure, tiny_qwen3, tmp_path_factory, monkeypatch):
    configure(in_graph=False)  # which loads the plugin
    monkeypatch.setattr(projections, "_may_quantize_less", lambda: False)  # as at the models' real sizes
    rows = []
    for model, precision, cache, workload in MLA:
        folder = mla_layers.save_config(tmp_path_factory.mktemp("mla"), model, precision.startswith("FP8"))
        rows.append(
            counted_row(model, precision, workload, folder, mla_layers.build, mla_layers.run, kv_cache_dtype=cache)
        )
    plugin._modules.clear()
    layer = gqa_layers.build_minimax(configure())
    rows.append(Row("MiniMax M3", "Any", model_table.outcome(report()), None, None, None))
    for model, form, is_fp8 in model_table.GQA:
        build = partial(gqa_layers.build, form=form)
        words, cache = model_table.precision(form, is_fp8), "fp8" if is_fp8 else "auto"
        rows.append(
            counted_row(model, words, label(model, "vLLM", is_fp8), tiny_qwen3, build, layers.run, kv_cache_dtype=cache)
        )
    model_table.check("vLLM", RELEASES, rows)
    assert layer.forward.__func__ is type(layer).forward
