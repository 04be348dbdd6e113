"""The forms that a config comes in: a dict, an object, a file or a folder."""

import copy
import json
import subprocess
import sys

import pytest

from rope_kernels.configs import fused_options
from tests.configs.support import PLAIN, SAMPLES, read, sample


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder(tmp_path, encoding):
    config = sample("llama-3.1-8b", _name_or_path="modèle")
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert [read(source) for source in (path, str(path), tmp_path, str(tmp_path))] == [read(config)] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a valid config.json"),
        (b'{"rope_theta": 1,\n', "is not a valid config.json.*line 2"),
        (b"\x80\x02\xff\xfe", "is not a valid config.json"),
        (b"[]", "must hold a JSON object, got list"),
        (b'{"rope_theta": 1, "rope_theta": 2}', "rope_theta appears twice, as 1 and as 2"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"broken\.json.*{message}"):
        read(tmp_path / "broken.json")


def test_what_is_not_a_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        read(tmp_path)
    with pytest.raises(TypeError, match=r"config must be .* got NoneType"):
        read(None)


def test_reading_changes_neither_argument():
    config, overrides = sample("gemma-4-31b"), {"num_heads": 4}
    before = copy.deepcopy((config, overrides))
    fused_options(config, "full_attention", overrides)
    assert (config, overrides) == before


def test_reading_does_not_import_transformers():
    code = (
        "import sys; from rope_kernels.configs import rope_options;"
        f"rope_options({PLAIN}, None, {{}}); print('transformers' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=SAMPLES.parents[2]).strip() == "False"
