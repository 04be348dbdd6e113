"""These tests change an engine for the whole process, so each engine has a run of its own: see .ci/engines."""

import os

import pytest

from tests.integrations.engines.counting import count_launches

ENGINES = ("vllm", "sglang")


class NeedsEngine(pytest.Module):
    def collect(self):
        pytest.skip(f"needs {self.path.parent.name} in an environment of its own: run .ci/engines")


def pytest_pycollect_makemodule(module_path, parent):
    engine = module_path.parent.name
    if engine in ENGINES and engine != os.environ.get("ROPE_KERNELS_TEST_ENGINE"):
        return NeedsEngine.from_parent(parent, path=module_path)


@pytest.fixture
def ours():
    """How often each of our ops has run in this test."""
    with count_launches() as launches:
        yield launches
