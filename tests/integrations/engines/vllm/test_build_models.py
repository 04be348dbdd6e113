"""`build` has every kernel that the most-served models' real layers run."""

import json
import pkgutil
from unittest import mock

import pytest
import torch

from tests.integrations.engines import model_table, served_configs
from tests.integrations.engines.libraries import stub
from tests.integrations.engines.prebuilding import assert_built, recording_ops
from tests.integrations.engines.served_configs import BASE, DELTA_ATTENTION, DELTA_NET, KIMI_TOWER, MAMBA, SITU
from tests.integrations.engines.vllm import gqa_layers, layers, mla_layers

# isort: split
from vllm.model_executor.layers.rotary_embedding import common, packed_qk_rope

pytestmark = pytest.mark.usefixtures("projections")
V32, GLM, V4, V41, KIMI, NEXT = mla_layers.MODELS


@pytest.mark.parametrize(("model", "form", "is_fp8"), model_table.GQA)
def test_attention(model, form, is_fp8, configure):
    cache = "fp8" if is_fp8 else "auto"
    config = configure(enforce_eager=True, kv_cache_dtype=cache)
    with recording_ops() as ops:
        layers.run(config, gqa_layers.build(config, model, form))
    assert_built(ops, served_configs.gqa(model, form), "vllm", cache=cache)


def _as_flashinfer(layer):
    layer.kv_cache_dtype, layer._fp8_query = "fp8", True


@pytest.mark.parametrize(
    ("model", "cache", "options"),
    [
        (V32, "auto", {}),
        (V32, "fp8_ds_mla", {}),
        (V32, "fp8_ds_mla", {"alter": _as_flashinfer}),
        (GLM, "auto", {}),
        (GLM, "auto", {"index": 1}),
        (V4, "fp8", {}),
        (V41, "fp8", {}),
        (KIMI, "auto", {}),
        (KIMI, "fp8", {}),
        (NEXT, "auto", {}),
    ],
)
def test_latent_attention(model, cache, options, configure, tmp_path):
    gate = {"mla_use_output_gate": True, "use_output_gate": True} if (model, cache) == (KIMI, "auto") else {}
    folder = mla_layers.save_config(tmp_path, model, fp8=model != KIMI, **gate)
    config = configure(folder, enforce_eager=True, kv_cache_dtype=cache)
    with recording_ops() as ops:
        mla_layers.run(config, mla_layers.build(config, model, **options))
    stated = {"rope_theta": 1e4} | json.loads((tmp_path / "config.json").read_text())
    stated["model_type"] = served_configs.MLA_TYPES.get(model, stated["model_type"])
    assert_built(ops, stated, "vllm", cache=cache.removesuffix("_ds_mla"))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_plain_mla_with_rope_in_its_write(cache, configure):
    configure(enforce_eager=True)
    stated = BASE | {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    q, latent, k_pe, slots = torch.randn(3, 4, 64), torch.randn(3, 512), torch.randn(3, 64), torch.arange(3)
    pages, table = torch.zeros(1, 16, 576, dtype=torch.uint8 if cache == "fp8" else None), torch.randn(3, 64)
    kernels, places = torch.ops._C_cache_ops, (cache, torch.ones((), dtype=torch.float32))
    with recording_ops() as ops:
        kernels.concat_and_cache_mla(latent, k_pe, pages, slots, *places)
        kernels.concat_and_cache_mla_rope_fused(slots, q, k_pe, latent, table, False, slots, pages, *places)
        torch.ops._C.rotary_embedding(slots, q, k_pe, 64, table, False)
    assert len(ops) == 3
    assert_built(ops, stated, "vllm", cache=cache)


_MIXER = {"ssm_state_size": 40, "intermediate_size": 192, "num_heads": 12, "head_dim": 16, "conv_kernel_size": 4}
_KDA = {"linear_attn_config": DELTA_ATTENTION | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}}
_SHARED = {"n_shared_experts": 2, "moe_intermediate_size": 96}
# Each layer under `vllm`, with its config's keys, and the arguments that its model makes of them.
OTHER_LAYERS = {
    "model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention": (DELTA_NET, {}),
    "model_executor.layers.mamba.mamba_mixer2:MambaMixer2": (
        MAMBA | {"use_bias": False},
        _MIXER | {"use_conv_bias": True},
    ),
    "models.kimi_k3.nvidia.kda:KimiK3DeltaAttention": (_KDA, {"hidden_act": "silu"}),
    "models.glm5next.common.kda:Glm5NextLinearAttention": (
        {"linear_num_heads": 5, "linear_head_dim": 128},
        {"hidden_act": "silu", "linear_conv_kernel_dim": 4, "linear_lower_bound": -5.0},
    ),
    "models.kimi_k3.nvidia.model:KimiMLP": (SITU | _SHARED, {"intermediate_size": 192}),
    "models.deepseek_v4.nvidia.model:DeepseekV4MLP": (
        {"hidden_act": "silu", "swiglu_limit": 10.0} | _SHARED,
        {"intermediate_size": 192},
    ),
}


@pytest.mark.parametrize("name", OTHER_LAYERS, ids=lambda name: name.split(":")[1])
def test_a_layer_beside_attention(name, configure):
    """The check at start-up runs each of its linears."""
    stub("vllm.models.glm5next.common.model", "vllm.models.glm5next.common.mtp")  # they need torchvision
    config = configure(enforce_eager=True, additional_config={"kda_prefill_backend": "triton"})
    stated, arguments = OTHER_LAYERS[name]
    with recording_ops() as ops, mock.patch("torch.accelerator.current_device_index", return_value=0):
        kind = pkgutil.resolve_name(f"vllm.{name}")
        layer = layers.build(config, kind, **stated | arguments, vllm_config=config)
        if "MLP" in name:
            layer(layers.hidden_states())
    assert_built(ops, BASE | stated | {"model_type": "llama"}, "vllm")


def test_kimis_vision_tower(configure):
    configure()
    with recording_ops() as ops:
        packed_qk_rope.packed_qk_rope_(torch.randn(5, 3, 2, 72), torch.randn(5, 36, dtype=torch.complex64))
    assert_built(ops, {"text_config": served_configs.gqa("Hy3")} | KIMI_TOWER, "vllm")


@pytest.mark.parametrize("widths", [{"hidden_size": 288}, {"embed_dim": 288, "hidden_size": 256}], ids=["3.5", "2"])
def test_qwens_vision_tower(widths, configure):
    configure()
    with recording_ops() as ops:
        common.ApplyRotaryEmb(enforce_enable=True)(torch.randn(2, 5, 2, 72), *torch.rand(2, 5, 36))
    stated = served_configs.gqa("Qwen3.5") | {"vision_config": {"num_heads": 4, **widths}}
    assert_built(ops, stated, "vllm", tp_size=2)
