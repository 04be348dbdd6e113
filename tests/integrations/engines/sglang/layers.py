"""Attention layers of SGLang, built as a model is, and run over a pool."""

import pkgutil
from inspect import signature
from unittest import mock

import torch

from tests.integrations.engines import models
from tests.integrations.engines.formulas import Sequence
from tests.integrations.engines.sglang import engine

# isort: split
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_executor.model_runner_components import load_model_utils

# Five tokens, and two rows of padding as SGLang's graph runners leave them.
SLOTS = torch.tensor([17, 1, 40, engine.SLOTS, 3, 0, 0])
POSITIONS = torch.tensor([5, 0, 77, 255, 130, 0, 0])
AXES = torch.stack([POSITIONS, POSITIONS.flip(0), POSITIONS // 3], dim=1).T
DEFAULTS = {"layer_id": 0, "rope_theta": 1000.0, "rope_scaling": None, "use_qk_norm": True, "attention_bias": False}


def construct(kind="qwen3.Qwen3Attention", alter=None, **settings):
    """A layer that the plugin has not seen. Its weights are the same every time."""
    if isinstance(kind, str):
        kind = pkgutil.resolve_name(f"sglang.srt.models.{kind.replace('.', ':')}")
    layer = models.construct(kind, **DEFAULTS | settings)
    if alter:
        alter(layer)
    torch.manual_seed(0)
    return models.randomize(layer)


def load(model):
    """Pass a layer or a model through the place where SGLang loads one, under the name `layer`."""
    loader = mock.Mock(load_model=lambda **_: torch.nn.ModuleDict({"layer": model}))
    with mock.patch.object(load_model_utils, "get_model_loader", return_value=loader):
        load_model_utils.load_model_with_memory_saver(
            model_config=mock.MagicMock(hidden_size=models.HIDDEN),
            load_config=LoadConfig(),
            device="cpu",
            gpu_id=0,
            memory_saver_adapter=mock.MagicMock(),
            is_draft_worker=False,
        )
    return model


def hidden_states():
    return torch.randn(len(SLOTS), models.HIDDEN, generator=torch.Generator().manual_seed(1))


def run(
    layer,
    positions=POSITIONS,
    slots=SLOTS,
    mode=engine.ForwardMode.EXTEND,
    make_pool=engine.make_pool,
    backend=engine.TritonAttnBackend,
    **pool_options,
):
    """The layer's output, and the pool's K and V. Of a whole decoder layer, it runs the attention."""
    attn, method = layer.attn, "self_attention" if hasattr(layer, "self_attention") else "forward"
    pool = make_pool(attn.tp_k_head_num, attn.head_dim, v_head_dim=attn.v_head_dim, **pool_options)
    rotation = {"positions": positions} if "positions" in signature(getattr(type(layer), method)).parameters else {}
    with engine.step(pool, Sequence(slots[:5], 5), slots, mode, backend) as batch:
        output = getattr(layer, "self_attention", layer)(**rotation, hidden_states=hidden_states(), forward_batch=batch)
    return output, *pool.get_kv_buffer(attn.layer_id)


def assert_same_result(actual, expected, within=2**-6):
    """Apart from the padding slot, which SGLang's own RoPE kernel writes in some models."""
    models.assert_close(actual[0], expected[0], within)
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        models.assert_close(ours[1:], theirs[1:], within)
