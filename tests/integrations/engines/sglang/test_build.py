"""`build` has every kernel that a real layer runs."""

import pytest
import torch

from tests.integrations.engines import fp8_checkpoints, models
from tests.integrations.engines.prebuilding import not_built, recording_ops
from tests.integrations.engines.sglang import engine
from tests.integrations.engines.sglang.layers import construct, load, run
from tests.integrations.engines.sglang.test_fp8 import FORMS, MLP, quantized

# isort: split
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.models.llama import LlamaAttention, LlamaMLP
from sglang.srt.models.qwen3 import Qwen3Attention


@pytest.mark.usefixtures("projections", "capturing")
@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize(("model_type", "kind"), [("qwen3", Qwen3Attention), ("llama", LlamaAttention)])
def test_a_decoder_layer(model_type, kind, form):
    config = models.SETTINGS | MLP | {"model_type": model_type, "rope_theta": 1000.0}
    config |= {"quantization_config": fp8_checkpoints.CONFIGS[form]} if form else {}
    attention, mlp = (
        quantized(each, form, **settings)[0] if form else construct(each, **settings)
        for each, settings in ((kind, {}), (LlamaMLP, MLP))
    )
    norm = RMSNorm(models.HIDDEN, config["rms_norm_eps"])
    with recording_ops() as ops:
        load(torch.nn.ModuleList([attention, mlp, norm]))
        norm.fuse_input_quant(mlp.gate_up_proj)
        for mode, tokens in ((engine.ForwardMode.DECODE, 7), (engine.ForwardMode.EXTEND, 40)):
            run(attention, mode=mode)
            mlp(norm(*torch.randn(2, tokens, models.HIDDEN))[0])
    assert not_built(ops, config, "sglang") == []
    assert not_built(ops, config, "sglang", tp_size=2)
