from contextlib import ExitStack

import pytest

from tests.integrations.engines.models import save_tiny


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    save_tiny(folder)
    return folder


@pytest.fixture
def configure(tiny_qwen3):
    """Enters a config of vLLM for the rest of the test, which by default is as if a CUDA graph were captured."""
    from tests.integrations.engines.vllm.engine import capturing, configured

    def enter(model=tiny_qwen3, in_graph=True, **arguments):
        config = stack.enter_context(configured(model, **arguments))
        if in_graph:
            stack.enter_context(capturing())
        return config

    with ExitStack() as stack:
        yield enter


@pytest.fixture
def theirs():
    """How often each stand-in for a kernel of vLLM has run in this test."""
    from tests.integrations.engines.vllm.stand_ins import launches

    launches.clear()
    return launches
