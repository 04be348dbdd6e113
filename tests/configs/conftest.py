"""Makes a warning that a test does not expect an error, and keeps transformers off the network."""

import warnings

import pytest

from rope_kernels.configs import ConfigWarning


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    """A test must expect each `ConfigWarning`, except that its small dict has no model type."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConfigWarning)
        warnings.filterwarnings("ignore", "config has no model_type", ConfigWarning)
        yield


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some default configs fetch a part of themselves from the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
