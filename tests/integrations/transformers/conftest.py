import warnings

import pytest


@pytest.fixture(autouse=True)
def _old_cache_argument():
    """`past_key_values` is the one name for the cache that every supported transformers takes."""
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
