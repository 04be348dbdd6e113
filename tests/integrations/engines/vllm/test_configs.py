"""`from_config` against vLLM's own config classes and layers, for the configs that transformers cannot run."""

import ast
import copy
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import rope_kernels as rk
from tests.configs import engine_types as types
from tests.configs.engine_types import KIMI_K2, LLAMA, NO_MLA, QWEN3, V41, YARN, eagle, isaac, speculator
from tests.configs.support import without
from tests.integrations.engines import formulas, models
from tests.integrations.engines.vllm.layers import AXES, POSITIONS, find, hidden_states

# isort: split
import vllm
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models import bailing_moe_v3, qwen3, registry
from vllm.model_executor.models import isaac as isaac_model
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v41 import attention as v41
from vllm.models.kimi_k3.nvidia import mla as kimi_mla
from vllm.transformers_utils.config import get_config

pytestmark = pytest.mark.filterwarnings("error::rope_kernels.ConfigWarning")
TOKENS, PREFIX = len(POSITIONS), "layers.0"
DRAFT_LAYERS = {
    "llama_eagle": "LlamaDecoderLayer",
    "llama_eagle3": "LlamaDecoderLayer",
    "qwen3_eagle3": "Qwen3Eagle3DecoderLayer",
    "qwen3_dflash": "DFlashQwen3DecoderLayer",
}


@pytest.fixture
def engine(configure):
    return configure(dtype="float32")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Returns the object that vLLM makes of a config.json."""
    monkeypatch.setattr(transformers.DeepseekV3Config, "model_type", "deepseek_v3")  # vLLM renames it for Kimi K2.

    def load(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return get_config(tmp_path, trust_remote_code=False)

    return load


def build(op_class, config, **overrides):
    return op_class.from_config(config, dtype=torch.float32, **overrides).prepare("cpu")


def assert_close(actual, expected):
    """vLLM's angles are FP32 products, of positions up to 255."""
    models.assert_close(actual, expected, within=1e-4)


def observe(layer, positions, *names, **arguments):
    """Run an attention layer. Return the outputs of the named modules, then the Q and K that reach attention."""
    seen = {}
    for name in names:
        getattr(layer, name).register_forward_hook(
            lambda _, __, out, name=name: seen.update({name: (out[0] if isinstance(out, tuple) else out).clone()})
        )
    layer.attn.forward = mock.Mock(side_effect=StopIteration)
    width = next(weight for weight in layer.parameters() if weight.dim() == 2).shape[1]
    with pytest.raises(StopIteration):
        layer(positions=positions, hidden_states=hidden_states().repeat(1, 2)[:, :width], **arguments)
    return *(seen[name] for name in names), *layer.attn.forward.call_args.args[:2]


def assert_fused_op_is_the_layer(layer, *configs, positions=POSITIONS):
    qkv, *expected = observe(models.randomize(layer), positions, "qkv_proj")
    q, k, _ = qkv.split([layer.q_size, layer.kv_size, layer.kv_size], dim=1)
    for config in configs:
        op, q_out, k_out = build(rk.FusedRoPEForward, config), torch.empty(q.shape), torch.empty(k.shape)
        weights = {f"{x}_weight": getattr(layer, f"{x}_norm").weight for x in "qk" if op.options["qk_norm"]}
        op.execute(q, k, positions=positions, q_out=q_out, k_out=k_out, **weights)
        assert_close(q_out, expected[0])
        assert_close(k_out, expected[1])


def run_latent_op(op, q_pe, row, weight):
    """Return the rotated Q, and the cached latent and k_pe."""
    q_out, cache = torch.empty(q_pe.shape), torch.empty(1, TOKENS, row.shape[1])
    places = {"positions": POSITIONS, "cache": cache, "slots": torch.arange(TOKENS)}
    op.execute(q_pe, *row.tensor_split([-q_pe.shape[2]], dim=1), weight=weight, q_out=q_out, **places)
    return q_out, *cache[0].tensor_split([-q_pe.shape[2]], dim=1)


def deepseek_attention(engine, config):
    """DeepSeek's decoder layer chooses between MLA and plain attention."""
    return find("deepseek_v2.DeepseekV2DecoderLayer")(engine, PREFIX, config).self_attn


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        YARN | {"type": "yarn", "mscale": 1, "mscale_all_dim": 0.5},
        YARN | {"type": "deepseek_yarn", "mscale": 1, "mscale_all_dim": 1},
        YARN | {"type": "deepseek_yarn", "mscale": 0.5, "beta_fast": 4},
        YARN | {"type": "deepseek_yarn", "mscale_all_dim": 0.5},
        YARN | {"type": "yarn", "attention_factor": 1.0, "mscale": 1, "mscale_all_dim": 1},
    ],
)
def test_kimi_k2_and_deepseeks_names_for_yarn(scaling, engine, load):
    config = KIMI_K2 | {"rope_scaling": scaling}
    loaded = load(config)
    layer = models.randomize(deepseek_attention(engine, loaded))
    modules = "q_proj", "kv_a_proj_with_mqa", "kv_a_layernorm"
    raw_q, row, latent, q, k = observe(layer, POSITIONS, *modules, llama_4_scaling=None)
    raw_q, q, k = (x.reshape(TOKENS, 4, -1)[..., -16:] for x in (raw_q, q, k))
    for source in (config, loaded):  # The layer has renamed the scaling in the second.
        actual = run_latent_op(build(rk.LatentRoPEForward, source), raw_q, row, layer.kv_a_layernorm.weight)
        for ours, theirs in zip(actual, (q, latent, k[:, 0]), strict=True):
            assert_close(ours, theirs)


def test_kimi_k3(engine, load, monkeypatch):
    backend = mock.MagicMock()
    backend.get_impl_cls()().dcp_world_size = 1
    monkeypatch.setattr(kimi_mla, "get_attn_backend", lambda *_, **__: backend)
    monkeypatch.setattr(kimi_mla, "get_mla_prefill_backend", mock.Mock())
    loaded = load(types.KIMI_K3)
    widths = {key: value for key, value in types.MLA.items() if key.endswith(("_head_dim", "_lora_rank"))}
    layer = kimi_mla.MultiHeadLatentAttention(loaded.text_config, 256, 4, **widths, prefix=PREFIX)
    assert layer.rotary_emb is None
    norm = models.randomize(layer.kv_a_layernorm)
    q, row = torch.randn(TOKENS, 4, 16), torch.randn(TOKENS, 80)
    for source in (types.KIMI_K3, loaded):
        actual = run_latent_op(build(rk.LatentRoPEForward, source), q, row, norm.weight)
        for ours, theirs in zip(actual, (q, norm(row[:, :64]), row[:, 64:]), strict=True):
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    "config",
    [
        NO_MLA,
        NO_MLA | {"model_type": "deepseek_v3", "use_mla": None},
        {"model_type": "deepseek_vl_v2", "language_config": NO_MLA},
        {"model_type": "unlimited-ocr", "language_config": NO_MLA},
    ],
    ids=lambda config: config["model_type"],
)
def test_deepseek_without_mla(config, engine, load):
    loaded = load(config)
    assert_fused_op_is_the_layer(deepseek_attention(engine, loaded.get_text_config()), config, loaded)


def asks_for_q_norm(model):
    """Whether this model's attention tells its rotation kernel to normalize Q."""
    kernel = "fused_deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert"
    cache = SimpleNamespace(prefix="swa", kv_cache=torch.empty(1, 1, 8, dtype=torch.bfloat16))
    layer = mock.Mock(swa_cache_layer=cache, head_dim=8, use_pcp=False, accepts_unnormed_unroped_query=False)
    flag = getattr(torch.ops._C, kernel).default._schema.arguments[8]
    assert "q_norm" in flag.name
    with mock.patch.object(torch.ops._C, kernel) as launch:
        model.DeepseekV4Attention._fused_qnorm_rope_kv_insert(
            layer, None, None, POSITIONS, {"swa": mock.Mock(block_size=1)}
        )
    return (*launch.call_args.args, flag.default_value)[8]


@pytest.mark.parametrize(("layer_type", "compress_ratio"), [("main", 0), ("compress", 1), ("compress", 2)])
def test_deepseek_v41(layer_type, compress_ratio, engine, load):
    loaded = load(V41)
    geometry = {"head_dim": 256, "rope_head_dim": 64, "max_position_embeddings": 256}
    table = v41.build_deepseek_v4_rope(loaded, **geometry, compress_ratio=compress_ratio).cos_sin_cache
    q, k = torch.randn(TOKENS, 5, 256).split([4, 1], dim=1)
    assert (asks_for_q_norm(v4), asks_for_q_norm(v41)) == (True, False)
    for source in (V41, loaded):
        with pytest.warns(rk.ConfigWarning, match="normalizes K but not Q"):
            op = build(rk.FusedRoPEForward, source, layer_type=layer_type)
        q_out, k_out = torch.empty(q.shape), torch.empty(k.shape)
        op.execute(q, k, positions=POSITIONS, q_out=q_out, k_out=k_out)
        for ours, x in ((q_out, q), (k_out, k)):
            assert_close(ours, formulas.rope(x, POSITIONS, table, 256, is_neox=False, offset=192))


def test_minimax_m3(engine):
    """Its module and its one kernel need a GPU, so the class runs alone, and its submodules do the kernel's work."""

    def kernel(qkv, q_weight, k_weight, table, positions, heads, kv_heads, rotary_dim, eps, **_):
        q, k, _ = qkv.view(TOKENS, -1, layer.head_dim).split([heads, kv_heads, kv_heads], dim=1)
        for x, norm in ((q, layer.q_norm), (k, layer.k_norm)):
            x.copy_(layer.rotary_emb.forward_native(positions, norm.forward_native(x))[0])

    source = ast.parse((Path(vllm.__file__).parent / "models/minimax_m3/nvidia/model.py").read_text())
    source.body = [node for node in source.body if getattr(node, "name", None) == "MiniMaxM3Attention"]
    ops = SimpleNamespace(fused_minimax_m3_qknorm_rope_kv_insert=kernel)
    names = vars(qwen3) | {"MiniMAXGemmaRMSNorm": GemmaRMSNorm, "ops": ops}
    exec(compile(source, "minimax_m3", "exec"), names)
    config = transformers.MiniMaxM3VLTextConfig(**without(types.MINIMAX_M3, "model_type"))
    layer = names["MiniMaxM3Attention"](config, 0, prefix=PREFIX)
    assert_fused_op_is_the_layer(layer, types.MINIMAX_M3)


@pytest.mark.parametrize("config", [isaac(), isaac(mrope_interleaved=True)])
def test_isaac(config, engine, load, monkeypatch):
    loaded = load(config)
    untouched = copy.deepcopy(loaded)
    # The model's constructor writes its MRoPE into the config, and is stopped as it builds Qwen3 from that.
    monkeypatch.setattr(isaac_model, "_resolve_vision_token_id", lambda *_: 0)
    monkeypatch.setattr(isaac_model, "init_vllm_registered_model", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        isaac_model.IsaacForConditionalGeneration(vllm_config=mock.MagicMock(**{"model_config.hf_config": loaded}))
    layer = qwen3.Qwen3DecoderLayer(loaded.text_config, prefix=PREFIX).self_attn
    assert_fused_op_is_the_layer(layer, config, untouched, loaded, positions=AXES)


def test_bailings_mrope_is_neither_of_ours_but_its_text_is(engine, load):
    loaded = load(types.BAILING_VL)
    rope = bailing_moe_v3._build_mla_rotary_embedding(loaded.text_config, 64)
    q, k = torch.randn(TOKENS, 5 * 64).split([256, 64], dim=1)

    def compare(positions, **overrides):
        q_out, k_out = torch.empty(q.shape), torch.empty(k.shape)
        build(rk.RoPEForward, loaded, **overrides).execute(q, k, positions=positions, q_out=q_out, k_out=k_out)
        assert_close(q_out, rope.forward_native(positions, q, k)[0])

    with pytest.raises(ValueError, match="neither chunked nor interleaved"):
        compare(AXES)
    compare(POSITIONS, mrope_section=None)
    for is_interleaved in (False, True):
        with pytest.raises(AssertionError, match="off by"):
            compare(AXES, mrope_section=(12, 10, 10), mrope_interleaved=is_interleaved)


def draft_attention(engine, config):
    """The attention of the decoder layer that vLLM's registry has for this draft."""
    engine = copy.copy(engine)
    engine.speculative_config = SimpleNamespace(draft_model_config=None)
    module, name = registry._SPECULATIVE_DECODING_MODELS[config.architectures[0]]
    bases = [kind.__module__.rpartition(".")[2] for kind in find(f"{module}.{name}").__mro__]
    module = next(filter(DRAFT_LAYERS.get, bases))
    options = {"disable_input_layernorm": False} if module == "llama_eagle" else {"layer_idx": 0}
    return find(f"{module}.{DRAFT_LAYERS[module]}")(engine, config=config, prefix=PREFIX, **options).self_attn


ACTIVATION = {"hidden_act": "silu"}  # vLLM's class for the speculators format has no defaults.
DRAFTS = {
    "eagle3 of llama": speculator("eagle3", LLAMA | ACTIVATION),
    "eagle3 of qwen3": speculator("eagle3", QWEN3 | ACTIVATION),
    "eagle": eagle(LLAMA, num_key_value_heads=1),
    **{name: speculator(name, LLAMA | ACTIVATION) for name in ("dflash", "dflash2", "dspark", "dspine")},
    **{name: QWEN3 | {"architectures": [name]} for name in ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")},
    **{
        name: LLAMA | {"architectures": [name]}
        for name in ("DFlashDraftModel", "Qwen3OmniDSparkModel", "DFlashQwen3XPressModel")
    },
}


@pytest.mark.parametrize("name", DRAFTS)
def test_a_draft_model(name, engine, load):
    loaded = load(DRAFTS[name])
    assert_fused_op_is_the_layer(draft_attention(engine, loaded), DRAFTS[name], loaded)
