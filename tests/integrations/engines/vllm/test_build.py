"""`build` has every kernel that a real model runs. The compiled models' tests check theirs. And `doctor`."""

from importlib import metadata

import pytest

from rope_kernels.commands import doctor
from rope_kernels.integrations.vllm import PARTS
from tests.integrations.engines import fp8_checkpoints, models
from tests.integrations.engines.prebuilding import not_built, recording_ops
from tests.integrations.engines.vllm import engine

pytestmark = pytest.mark.usefixtures("projections")


def ops_run(configure, folder, **arguments):
    with recording_ops() as ops:
        engine.generate(configure(folder, enforce_eager=True, **arguments), list(range(1, 36)) * 2, 2)
    assert {"ProjectionForward", "FusedRoPEForward"} <= {type(op).__name__ for op in ops}
    return ops


@pytest.mark.parametrize(
    ("model_type", "settings", "cache"),
    [
        ("qwen3", {}, "fp8"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "auto"),
        ("qwen2", {}, "auto"),
        ("phi3", {"partial_rotary_factor": 0.5}, "fp8"),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}, "auto"),
    ],
)
def test_a_16_bit_model(model_type, settings, cache, configure, tmp_path):
    models.save_tiny(tmp_path, model_type, **settings)
    assert not_built(ops_run(configure, tmp_path, kv_cache_dtype=cache), tmp_path, "vllm", cache=cache) == []


@pytest.mark.parametrize("form", fp8_checkpoints.CONFIGS)
def test_an_fp8_checkpoint(form, configure, tmp_path):
    fp8_checkpoints.save_tiny(tmp_path, form)
    ops = ops_run(configure, tmp_path)
    assert not_built(ops, tmp_path, "vllm") == []
    assert not_built(ops, tmp_path, "vllm", weights=["plain"])


def test_the_doctor_lists_the_parts_that_would_be_served(monkeypatch):
    monkeypatch.setattr(doctor, "_register", _register_on_a_cpu)
    version, served = doctor._engine("vllm")
    assert version == f"Version {metadata.version('vllm')}."
    assert served == f"With ROPE_KERNELS_PLUGIN=1 it would serve: {', '.join(PARTS)}."


def _register_on_a_cpu(engine):
    """The doctor's process imports this module, and with it the stand-ins for a GPU."""
    return doctor._register(engine)
