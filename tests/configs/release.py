"""Lets a later transformers release, with its new types and keys, show as warnings instead of failures."""

import warnings

import pytest
import transformers
from packaging.version import Version

from tests.configs.defaults import default_config

VERIFIED = (5, 27)
INSTALLED = Version(transformers.__version__).release[:2]


def require_up_to_verified(condition, message):
    if INSTALLED <= VERIFIED:
        assert condition, message
    elif not condition:
        warnings.warn(f"new in transformers {transformers.__version__}: {message}", stacklevel=2)


def config_of(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    try:
        return default_config(model_type, **changes)
    except Exception as error:  # Each config class validates in its own way.
        if INSTALLED <= VERIFIED:
            raise
        pytest.skip(f"transformers {transformers.__version__} refuses this {model_type} config: {error}")
