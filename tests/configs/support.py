"""The sample configs, and short ways to read one."""

import json
from pathlib import Path

from rope_kernels.configs import rope_options

SAMPLES = Path(__file__).parent / "samples"
ORIGINAL = "original_max_position_embeddings"
PLAIN = {"hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500000}
YARN = {"rope_type": "yarn", "factor": 16, ORIGINAL: 512}


def sample(name, *dropped, **changes):
    """A sample's text model, less some keys and with others changed."""
    config = json.loads((SAMPLES / f"{name}.json").read_text())
    text_config = config.get("text_config", config)
    for key in dropped:
        del text_config[key]
    text_config.update(changes)
    return config


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def read(config, layer_type=None, **overrides):
    return rope_options(config, layer_type, overrides)


def pick(options, *keywords):
    return tuple(options.get(keyword) for keyword in keywords)


SMALL = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rope_theta": 10000,
}
SLIDING, FULL = "sliding_attention", "full_attention"
TYPES = [FULL, SLIDING]
NESTED = {FULL: {"rope_theta": 100}, SLIDING: {"rope_theta": 10000}}


def small(model_type=None, **keys):
    return SMALL | {"model_type": model_type} | keys
