"""One attention layer of vLLM, built as a model is, and run with and without the swap."""

import pkgutil
from functools import partial
from unittest import mock

import torch

from tests.integrations.engines import models
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.vllm import engine

# isort: split
from vllm.model_executor import model_loader

# Five tokens, and two rows of padding as vLLM's runner leaves them.
SLOTS = torch.tensor([17, 0, 40, 127, 3, -1, -1])
POSITIONS = torch.tensor([5, 0, 77, 255, 130, 0, 0])
AXES = torch.stack([POSITIONS, POSITIONS.flip(0), POSITIONS // 3], dim=1).T
SEQUENCE = Sequence(SLOTS[:5], 5)
DEFAULTS = {"layer_types": ["full_attention"] * 2, "sliding_window": None, "attention_bias": False, "layer_idx": 0}


def find(name):
    return pkgutil.resolve_name(f"vllm.model_executor.models.{name.replace('.', ':')}")


def build(config, kind="qwen3.Qwen3Attention", **settings):
    return load(config, models.randomize(construct(config, kind, **settings))).layer


def construct(config, kind, alter=None, **settings):
    """A model of one `layer`, which the plugin has not seen. `alter` changes the layer."""

    class Model(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()
            given = {**DEFAULTS, "prefix": "layers.0.self_attn", "cache_config": vllm_config.cache_config, **settings}
            self.layer = models.construct(find(kind) if isinstance(kind, str) else kind, **given)
            if alter:
                alter(self.layer)

    return model_loader.utils.initialize_model(config, model_class=Model)


def load(config, model):
    """Pass a model through the place where vLLM loads one."""
    loader = mock.Mock(load_model=lambda *_, **__: model)
    with mock.patch.object(model_loader, "get_model_loader_cls", return_value=lambda _: loader):
        return model_loader.get_model(vllm_config=config)


def hidden_states():
    return torch.randn(len(SLOTS), models.HIDDEN, generator=torch.Generator().manual_seed(1))


def run(config, layer, swapped=True, positions=POSITIONS, slots=SLOTS):
    """The layer's output, and its cache as `[slots, heads, K and V]`."""
    engine.bind_caches(config)
    forward = layer if swapped else partial(type(layer).forward, layer)
    code = type(layer).forward.__code__
    names = code.co_varnames[1 : min(3, code.co_argcount)]
    with engine.step(config, SEQUENCE, slots):
        output = forward(**{name: positions if "position" in name else hidden_states() for name in names})
    return output, layer.attn.kv_cache.transpose(1, 2).flatten(0, 1)


def assert_as_vllm(config, layer, **arguments):
    actual = run(config, layer, **arguments)
    for ours, theirs in zip(actual, run(config, layer, swapped=False, **arguments), strict=True):
        models.assert_close(ours, theirs)
