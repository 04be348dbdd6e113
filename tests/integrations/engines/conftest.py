"""These tests change an engine for the whole process, so each engine has a run of its own: see .ci/engines."""

import os

import pytest

from rope_kernels.integrations import sglang, vllm
from rope_kernels.integrations.engines import fallbacks
from rope_kernels.integrations.engines.hooks import Swap
from tests.integrations.engines.counting import count_launches

ENGINES = ("vllm", "sglang")


class NeedsEngine(pytest.Module):
    def collect(self):
        pytest.skip(f"needs {self.path.parent.name} in an environment of its own: run .ci/engines")


def pytest_pycollect_makemodule(module_path, parent):
    engine = module_path.parent.name
    if engine in ENGINES and engine != os.environ.get("ROPE_KERNELS_TEST_ENGINE"):
        return NeedsEngine.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def _fresh_plugins(monkeypatch):
    """Strict, and with no memory of the models and calls of other tests."""
    monkeypatch.setenv("ROPE_KERNELS_PLUGIN", "strict")
    monkeypatch.setattr(Swap, "suspended", False)
    for record in (
        fallbacks.served,
        fallbacks.passed_on,
        fallbacks._logged,
        vllm.plugin._modules,
        sglang.plugin._modules,
    ):
        record.clear()


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setenv("ROPE_KERNELS_PLUGIN", "1")


@pytest.fixture
def projections(monkeypatch):
    """A CPU is no GPU that we have timed."""
    monkeypatch.setenv("ROPE_KERNELS_ENABLE", "projections")


@pytest.fixture
def ours():
    """How often each of our ops has run in this test."""
    with count_launches() as launches:
        yield launches
