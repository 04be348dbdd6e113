"""For every known type, a saved file gives the op of the object that transformers makes of it, or says why not."""

import copy
import json
import warnings

import pytest
import transformers

from rope_kernels.configs import ConfigWarning, rope_options
from rope_kernels.configs.families import find_family
from tests.configs.release import config_of
from tests.configs.support import ORIGINAL, without

KNOWN = [
    name
    for name in sorted(transformers.CONFIG_MAPPING.keys())
    if find_family(name) and f"{name}_text" not in transformers.CONFIG_MAPPING
]
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
# transformers drops their top-level rope_theta, in some layers or all. The file's value is followed.
DROPS_THETA = {"gpt_neox", "gpt_neox_japanese", "olmo3"}


def silent_options(config, layer_type):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConfigWarning)
        try:
            return rope_options(config, layer_type, {})
        except (ConfigWarning, ValueError):
            return None


def edited_files(saved):
    """Yield the file with a key left out or in the older form, and the option that this bears on."""

    def doubled(key):  # So that a value derived from it is not the default by chance.
        return {key: 2 * saved[key]} if isinstance(saved.get(key), int) else {}

    yield without(saved, "head_dim") | doubled("hidden_size"), "head_dim"
    yield without(saved, "num_key_value_heads", "num_query_groups") | doubled("num_attention_heads"), "num_kv_heads"
    yield without(saved, "rotary_dim"), "rotary_dim"
    yield without(saved, "per_layer_config"), "num_heads"
    if "rope_parameters" in saved and saved["model_type"] not in DROPS_THETA:
        flat = without(saved, "rope_parameters") | {"rope_theta": 777.0}
        for option in ("frequencies", "rotary_dim", "mrope_section"):
            yield flat, option
            yield flat | {"rope_scaling": YARN}, option


@pytest.mark.filterwarnings("ignore::FutureWarning:transformers")
@pytest.mark.parametrize("model_type", KNOWN)
def test_a_file_gives_the_options_of_its_object(model_type):
    config = config_of(model_type)
    saved = json.loads(config.to_json_string(use_diff=False))
    layer_types = dict.fromkeys([None, *(saved.get("layer_types") or ())])
    for layer_type in layer_types:
        assert silent_options(saved, layer_type) == silent_options(config, layer_type)

    for file, option in edited_files(saved):
        try:
            loaded = type(config).from_dict(copy.deepcopy(file))
        except Exception:  # transformers refuses it, each type in its own way, so there is nothing to agree with.
            continue
        for layer_type in layer_types:
            ours, theirs = silent_options(file, layer_type), silent_options(loaded, layer_type)
            assert ours is None or theirs is None or ours[option] == theirs[option], (option, layer_type)
