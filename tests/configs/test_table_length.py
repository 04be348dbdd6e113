"""The rows of the table, when the caller does not give `max_positions`."""

import pytest

from tests.configs.support import FULL, ORIGINAL, read, sample, small

MROPE = {"mrope_section": [2, 1, 1]}
YARN = {"rope_type": "yarn", "factor": 4, ORIGINAL: 32}


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (small("llama"), 64),
        (small("qwen2", rope_scaling=YARN), 128),
        (small("qwen2", rope_scaling=YARN | {ORIGINAL: 8}), 64),
        (small("llama", rope_scaling={"type": "linear", "factor": 4}), 256),
        (small("llama", rope_scaling={"type": "linear", "factor": 4, ORIGINAL: 16}), 64),
        (sample("gemma-3-27b"), 131072),
        (small("qwen2_5_vl", rope_scaling=MROPE), 256),
        (small("qwen3_omni_moe_text", rope_scaling=MROPE), 256),
        (small(rope_scaling=MROPE), 256),
        (small("qwen3_vl_text", rope_scaling=MROPE), 64),
        (small("qwen2_5_vl", rope_scaling=MROPE | {"type": "dynamic", "factor": 2}), 64),
        (small("qwen2_5_vl", rope_scaling=MROPE, max_position_embeddings=2**23), 2**24),
    ],
)
def test_rows(config, rows):
    assert read(config, FULL)["max_positions"] == rows


def test_text_alone_needs_no_rows_for_video():
    assert read(small("qwen2_5_vl", rope_scaling=MROPE), mrope_section=None)["max_positions"] == 64
