import pytest
import torch


@pytest.fixture(autouse=True)
def _engine(_fresh_plugins):
    """SGLang with the plugin on, and BF16 as the default, which its loader makes it."""
    from tests.integrations.engines.sglang.engine import start

    start()
    torch.set_default_dtype(torch.bfloat16)
    with torch.inference_mode():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def capturing():
    """The context in which SGLang warms up and captures its CUDA graphs."""
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode

    with model_capture_mode():
        yield


@pytest.fixture
def theirs():
    """How often each stand-in for a kernel of SGLang has run in this test."""
    from tests.integrations.engines.sglang.stand_ins import launches

    launches.clear()
    return launches


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "rope_kernels")
    return caplog
