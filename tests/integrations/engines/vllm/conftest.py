import logging
from contextlib import ExitStack

import pytest

from tests.integrations.engines.models import save_tiny_qwen3


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return save_tiny_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def configure(tiny_qwen3, monkeypatch):
    """Enters a config of vLLM, with the plugin on, for the rest of the test."""
    from tests.integrations.engines.vllm.engine import configured

    monkeypatch.setenv("ROPE_KERNELS_PLUGIN", "1")
    with ExitStack() as stack:
        yield lambda **arguments: stack.enter_context(configured(tiny_qwen3, **arguments))


@pytest.fixture
def theirs():
    """How often each stand-in for a kernel of vLLM has run in this test."""
    from tests.integrations.engines.vllm.stand_ins import launches

    launches.clear()
    return launches


@pytest.fixture
def log(caplog, monkeypatch):
    from vllm import logger

    logger._print_info_once.cache_clear()
    # vLLM removes handlers when it configures its logging.
    monkeypatch.setattr(logging.getLogger("vllm.rope_kernels"), "filters", [caplog.handler.handle])
    return caplog
