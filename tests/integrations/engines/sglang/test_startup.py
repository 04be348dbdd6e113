"""Processes of their own, in which SGLang finds the plugin by its entry point."""

import pytest

from tests.support.processes import run_python

ONE_LAYER = """
import logging, sys, torch
from tests.integrations.engines.counting import count_launches
from tests.integrations.engines.sglang import engine, layers, stand_ins
from sglang.srt.layers.attention import fused_set_kv_buffer
logging.getLogger("rope_kernels").addHandler(logging.StreamHandler(sys.stdout))
if sys.argv[1] == "moved":
    fused_set_kv_buffer.enable_fused_set_kv_buffer = fused_set_kv_buffer.create_fused_set_kv_buffer_arg
torch.set_default_dtype(torch.bfloat16)
engine.start()
with count_launches() as ours:
    layers.run(layers.load(layers.construct()))
print("ours:", *ours, "theirs:", *stand_ins.launches)
"""


def test_the_plugin_is_off_unless_asked_for(monkeypatch):
    monkeypatch.delenv("ROPE_KERNELS_PLUGIN", raising=False)
    output = run_python("-c", ONE_LAYER, "kept")
    assert output.endswith("ours: theirs: fused_inplace_qknorm apply_rope_inplace store_cache\n")


def test_a_hook_whose_target_has_moved_gets_a_warning_and_sglangs_code(lenient):
    output = run_python("-c", ONE_LAYER, "moved")
    assert output.count("rope_kernels cannot install these hooks: prologue: ") == 1
    assert output.endswith("ours: theirs: fused_inplace_qknorm apply_rope_inplace store_cache\n")


def test_in_strict_mode_that_stops_sglang_which_would_only_log_an_error():
    with pytest.raises(AssertionError, match="ROPE_KERNELS_PLUGIN=strict, but rope_kernels cannot install"):
        run_python("-c", ONE_LAYER, "moved")
