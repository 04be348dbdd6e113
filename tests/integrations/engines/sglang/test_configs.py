"""`from_config` against SGLang's code, for the configs that neither transformers nor vLLM has."""

from unittest import mock

import pytest
import torch

import rope_kernels as rk
from tests.configs.engine_types import STABLELM_EPOCH, V41
from tests.integrations.engines import models
from tests.integrations.engines.sglang import layers

# isort: split
from sglang.srt.configs.deepseek_v41 import DeepseekV41Config

pytestmark = pytest.mark.filterwarnings("error::rope_kernels.ConfigWarning")


def test_stablelm_epoch():
    layer = layers.construct("stablelm.StablelmAttention", rope_pct=STABLELM_EPOCH["rope_pct"])
    layer.attn.forward = mock.Mock(side_effect=lambda q, *_: q)
    layer(layers.POSITIONS, layers.hidden_states(), None)
    q, k, _ = layer.qkv_proj(layers.hidden_states())[0].split([256, 128, 128], dim=1)
    op = rk.FusedRoPEForward.from_config(STABLELM_EPOCH).prepare("cpu")
    op.execute(q, k, positions=layers.POSITIONS, q_out=q, k_out=k)
    for ours, theirs in zip((q, k), layer.attn.forward.call_args.args[:2], strict=True):
        models.assert_close(ours, theirs)


def test_its_config_class_for_deepseek_v41():
    """The class derives from DeepSeek V3's, whose defaults must not leak into the op."""
    config, keywords = DeepseekV41Config(**V41), {"layer_type": "compress", "cache_dtype": torch.bfloat16}
    with pytest.warns(rk.ConfigWarning, match="normalizes K but not Q"):
        ours, from_file = (rk.FusedRoPEForward.from_config(source, **keywords).options for source in (config, V41))
    assert ours == from_file
    assert ours["qk_norm"] is config.q_head_norm
