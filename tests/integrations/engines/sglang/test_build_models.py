"""`build` has every kernel that the most-served models' real layers run."""

import pytest
import torch

from tests.integrations.engines import model_table, served_configs
from tests.integrations.engines.prebuilding import assert_built, recording_ops
from tests.integrations.engines.served_configs import BASE, DELTA_ATTENTION, DELTA_NET, KIMI_TOWER, MAMBA, SITU
from tests.integrations.engines.sglang import engine, gqa_layers, layers, mla_layers, test_mla
from tests.integrations.engines.sglang.test_mla_layers import FP8, GLM, KIMI, NEXT, POOLS, V32

# isort: split
from sglang.kernels.ops.attention import vision_rope
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.layers.moe.moe_runner import deep_gemm
from sglang.srt.models import nemotron_h

pytestmark = pytest.mark.usefixtures("projections", "capturing")


@pytest.mark.parametrize(("model", "form", "is_fp8"), model_table.GQA)
def test_attention(model, form, is_fp8):
    with recording_ops() as ops:
        layer = layers.load(gqa_layers.construct(model, form))
        for mode in (engine.ForwardMode.DECODE, engine.ForwardMode.EXTEND):
            gqa_layers.run(model, layer, mode=mode, **POOLS["FP8" if is_fp8 else "BF16"])
    assert_built(ops, served_configs.gqa(model, form), "sglang", cache="fp8" if is_fp8 else "auto")


@pytest.mark.parametrize(
    ("model", "pool"), [(V32, "BF16"), (V32, "packed"), (GLM, "FP8"), (NEXT, "packed"), (KIMI, "BF16"), (KIMI, "FP8")]
)
def test_latent_attention(model, pool):
    with recording_ops() as ops:
        layer = layers.load(mla_layers.construct(model))
        mla_layers.run(layer, mla_layers.make_pool(layer, **POOLS[pool]))
    assert_built(ops, mla_layers.config_of(model), "sglang", cache="auto" if pool == "BF16" else "fp8")


@pytest.mark.parametrize("model", mla_layers.V4_MODELS)
def test_v4(model):
    with recording_ops() as ops:
        mla_layers.run_v4(layers.load(mla_layers.construct(model)))
        test_mla.v4_pool("v4").set_key_buffer_fused(0, test_mla.LOC.int(), test_mla.values(512))
    assert_built(ops, mla_layers.config_of(model), "sglang")


@pytest.mark.parametrize(("dtype", "cache"), [(torch.bfloat16, "auto"), (FP8, "fp8")])
def test_the_backends_that_join_q(dtype, cache):
    with recording_ops() as ops:
        test_mla.decode(*test_mla.decode_arguments(dtype))
    assert_built(ops, mla_layers.config_of(KIMI) | {"num_attention_heads": test_mla.HEADS}, "sglang", cache=cache)


@pytest.mark.parametrize("is_packed", [False, True])
def test_kimi_k3s_masked_experts(is_packed, monkeypatch):
    monkeypatch.setattr(deep_gemm.deep_gemm_wrapper, "DEEPGEMM_SCALE_UE8M0", is_packed)
    with recording_ops() as ops:
        deep_gemm._varlen_deep_gemm_situ_mul_quant(torch.randn(1, 6, 1024), torch.tensor([4]).int(), 128, 2, 4.0, 25.0)
    assert_built(ops, mla_layers.config_of(KIMI) | SITU | {"num_experts": 8, "moe_intermediate_size": 512}, "sglang")


def _mamba_arguments():
    sizes = {"intermediate_size": 192, "n_groups": 2, "num_heads": 12, "head_dim": 16, "state_size": 40}
    shape = Mamba2StateShape.create(tp_world_size=1, conv_kernel=4, **sizes)
    cache = Mamba2CacheParams(shape=shape, layers=[0])
    return {"mamba2_cache_params": cache, "mamba_n_groups": 2, "use_conv_bias": True, "mamba_hidden_act": "silu"}


_NEMOTRON = {"use_bias": False, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2"}
_SHARED = {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 192, "moe_intermediate_size": 96}
_KDA = {"linear_attn_config": DELTA_ATTENTION, "dtype": "bfloat16"}
_FULL_RANK = _KDA | {"linear_attn_config": DELTA_ATTENTION | {"use_full_rank_gate": True}}
_DELTA_NET = {"output_gate_type": None, "torch_dtype": torch.bfloat16, "model_type": "qwen3_5_text"}


@pytest.mark.parametrize(
    ("kind", "stated", "arguments"),
    [
        ("qwen3_next.Qwen3GatedDeltaNet", DELTA_NET, _DELTA_NET),
        ("qwen3_5.Qwen3_5GatedDeltaNet", DELTA_NET, _DELTA_NET),
        ("kimi_k3.KimiK3DeltaAttention", _FULL_RANK, {}),
        ("kimi_k3.KimiK3DeltaAttention", _KDA, {}),
        ("glm5_next.Glm5NextLinearAttention", _KDA, {}),
        ("nemotron_h.NemotronHMambaDecoderLayer", MAMBA | _NEMOTRON, _mamba_arguments()),
        ("nemotron_h.NemotronHMLP", _SHARED | _NEMOTRON, {"intermediate_size": 192}),
    ],
)
def test_a_layer_beside_attention(kind, stated, arguments, monkeypatch):
    """The check at start-up runs each of its linears."""
    monkeypatch.setattr(nemotron_h.NemotronHMambaDecoderLayer, "_init_stage_boundary", lambda *_: None)  # it is alone
    with recording_ops() as ops:
        layers.load(layers.construct(kind, **stated | arguments, layer_idx=0))
    assert_built(ops, BASE | stated | {"model_type": "llama"}, "sglang")


def test_kimis_vision_towers():
    (q, k), freqs_cis = torch.randn(2, 5, 2, 72), torch.randn(5, 36, dtype=torch.complex64)
    with recording_ops() as ops:
        vision_rope.apply_fused_qk_complex_rope(q, k, freqs_cis)
        prepared = vision_rope.prepare_fused_qk_complex_rope_inplace(freqs_cis)
        vision_rope.apply_fused_qk_complex_rope_inplace(q, k, prepared)
    assert len(ops) == 2
    assert_built(ops, {"text_config": mla_layers.config_of(KIMI)} | KIMI_TOWER, "sglang")
