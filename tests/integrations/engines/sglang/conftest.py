import os
from unittest import mock

import pytest
import torch


@pytest.fixture(autouse=True)
def _engine():
    """SGLang with the plugin on, and BF16 as the default, which its loader makes it."""
    from tests.integrations.engines.sglang.engine import start

    with mock.patch.dict(os.environ, ROPE_KERNELS_PLUGIN="1"):
        start()
    torch.set_default_dtype(torch.bfloat16)
    with torch.inference_mode():
        yield
    torch.set_default_dtype(torch.float32)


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
