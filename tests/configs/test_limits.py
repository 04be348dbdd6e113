"""Input without a bound is a quick `ValueError`."""

import time

import pytest

from rope_kernels.configs.source import MAX_FILE_BYTES
from tests.configs.support import read, small


def assert_refused_quickly(config, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        read(config)
    assert time.process_time() - start < 5


@pytest.mark.parametrize("key", ["text_config", "rope_scaling", "rope_theta", "unrelated"])
def test_a_dict_that_contains_itself(key):
    config = small("llama")
    config[key] = config
    assert_refused_quickly(config, "contains itself")


def test_a_list_that_contains_itself_many_times():
    items = []
    items += [items] * 1000
    assert_refused_quickly(small("llama", layer_types=items), "contains itself")


def test_a_small_value_that_unfolds_to_a_huge_one():
    items = [0]
    for _ in range(50):
        items = [items, items]
    assert_refused_quickly(small("llama", head_dim=items), "at most .* values")


def test_an_object_that_contains_itself():
    class Config:
        def to_dict(self):
            return {"text_config": self.to_dict()}

    assert_refused_quickly(Config(), "contains itself")


@pytest.mark.parametrize("depth", [100, 200_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"text_config":', "}")])
def test_deep_json(tmp_path, opening, closing, depth):
    (tmp_path / "config.json").write_text(f'{{"rope_theta": {opening * depth}1{closing * depth}}}')
    assert_refused_quickly(tmp_path, "nested at most")


@pytest.mark.parametrize("size", [MAX_FILE_BYTES + 1, 2**30])
def test_a_huge_file(tmp_path, size):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(size)
    assert_refused_quickly(tmp_path / "model.safetensors", r"model\.safetensors .* larger than 64 MiB")


def test_a_count_beyond_any_machine():
    assert_refused_quickly(small("llama", head_dim=10**400, rotary_pct=0.5), "head_dim must be at most")


def test_a_large_real_config_is_read():
    labels = {str(index): {"bits": 4, "group_size": 64} for index in range(100_000)}
    assert read(small("llama", quantization=labels)) == read(small("llama"))
