"""Tells the steps that end up in a CUDA graph, where our Python costs the host nothing."""

from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode
from sglang.srt.runtime_context import get_flags


def is_building_graphs() -> bool:
    """Whether SGLang warms up or captures a graph. A `full` prefill graph is not captured in its capture mode."""
    return bool(get_is_capture_mode() or get_flags().dp.capturing_prefill_graph)
