"""vLLM's real layers reach our kernels wherever they would call one of vLLM's, and nowhere else."""

import pytest
import torch

from rope_kernels.integrations.engines.hooks import Swap
from rope_kernels.integrations.engines.releases import EngineChanged
from rope_kernels.integrations.vllm import report, wrapping
from tests.integrations.engines import formulas, models
from tests.integrations.engines.vllm import engine
from tests.integrations.engines.vllm.layers import AXES, POSITIONS
from tests.integrations.engines.vllm.stand_ins import ROUNDED
from tests.support import oracle
from tests.support.memory import Snapshot, assert_same_bits, assert_within_ulps

# isort: split
from vllm import _custom_ops as ops
from vllm.model_executor.layers import activation, rotary_embedding
from vllm.model_executor.layers.rotary_embedding import common, deepseek_scaling_rope, packed_qk_rope
from vllm.model_executor.layers.rotary_embedding.ernie45_vl_rope import Ernie4_5_VLRotaryEmbedding

TOKENS = len(POSITIONS)
ACTIVATIONS = [
    ("SiluAndMul", (), "silu_and_mul", {}),
    ("MulAndSilu", (), "mul_and_silu", {}),
    ("GeluAndMul", ("none",), "gelu_and_mul", {}),
    ("GeluAndMul", ("tanh",), "gelu_tanh_and_mul", {}),
    ("FatreluAndMul", (0.25,), "fatrelu_and_mul", {"threshold": 0.25}),
    ("SiluAndMulWithClamp", (2.0,), "silu_and_mul_with_clamp", {"limit": 2.0}),
    ("SiluAndMulWithClamp", (2.0, 1.5, 0.5), "silu_and_mul_with_clamp", {"limit": 2.0, "alpha": 1.5, "beta": 0.5}),
    ("SwigluOAIAndMul", (), "swigluoai_and_mul", {}),
    ("SwigluOAIAndMul", (1.5, 2.0), "swigluoai_and_mul", {"alpha": 1.5, "limit": 2.0}),
    ("SwigluStepAndMul", (2.0,), "swiglustep_and_mul", {"limit": 2.0}),
    ("SituAndMul", (), "situ_and_mul", {}),
    ("SituAndMul", (4.0, 2.0), "situ_and_mul", {"beta": 4.0, "linear_beta": 2.0}),
    ("NewGELU", (), "gelu_new", {}),
    ("FastGELU", (), "gelu_fast", {}),
    ("QuickGELU", (), "gelu_quick", {}),
    ("ReLUSquaredActivation", (), "relu_squared", {}),
]


@pytest.fixture
def eager(configure):
    return configure(enforce_eager=True)


def packed(head_dim=64):
    return torch.randn(TOKENS, 8 * head_dim).split([4 * head_dim, 2 * head_dim, 2 * head_dim], dim=1)


def assert_rotated(results, sources, *arguments, **options):
    for result, source in zip(results, sources, strict=True):
        assert result.shape == source.shape
        assert_within_ulps(result, formulas.rope(source, *arguments, **options), floor=1e-6)


@pytest.mark.parametrize(("kind", "arguments", "name", "parameters"), ACTIVATIONS)
def test_activation(kind, arguments, name, parameters, eager, ours, theirs):
    layer, x = getattr(activation, kind)(*arguments), 4 * torch.randn(TOKENS, 96)
    out = layer(x)
    assert (ours, theirs) == ({"activation": 1}, {})
    assert_within_ulps(out, oracle.activate(name, x, **parameters), ulps=1 + (name in ROUNDED), floor=1e-6)
    models.assert_close(out, layer.forward_native(x.float()))


def test_silu_rounds_twice_as_vllm_does(eager):
    layer, x = activation.SiluAndMul(), torch.randn(TOKENS, 96)
    assert_same_bits(layer(x), layer.forward_native(x))


def test_experts_call_the_kernel_whatever_the_mode(configure, ours):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation

    configure()
    x, out = torch.randn(TOKENS, 96), torch.empty(TOKENS, 48)
    apply_moe_activation(MoEActivation.SILU, out, x)
    assert ours == {"activation": 1}
    assert_same_bits(out, activation.SiluAndMul.forward_native(x))


def test_custom_ops_are_not_forced_on(configure, ours):
    assert configure().compilation_config.custom_ops == ["none"]
    activation.MulAndSilu()(torch.randn(TOKENS, 96))
    rotary_embedding.get_rope(64, 300)(POSITIONS, *packed()[:2])
    assert not ours


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rotary_dim", [64, 16])
@pytest.mark.parametrize("count", [1, 2], ids=["no key", "key"])
def test_rope_in_place(is_neox, rotary_dim, count, eager, ours, theirs):
    layer = rotary_embedding.RotaryEmbedding(64, rotary_dim, 256, 1e3, is_neox, torch.bfloat16)
    heads = packed()[:count]
    snapshot = Snapshot(*heads)
    layer(POSITIONS, *heads)
    assert (ours, theirs) == ({"rope": 1}, {})
    assert_rotated(heads, map(snapshot.before, heads), POSITIONS, layer.cos_sin_cache, 64, is_neox)
    snapshot.assert_unchanged(but=heads)


def test_rope_out_of_place(eager, ours, theirs):
    from vllm.kernels.vllm_c import rotary_embedding_functional

    (q, k, _), table = packed(), torch.rand(256, 32)
    assert_rotated(rotary_embedding_functional(POSITIONS, q, k, 64, table, True), (q, k), POSITIONS, table, 64)
    assert (ours, theirs) == ({"rope": 1}, {})


def test_a_refused_rope_reaches_vllms_kernel(eager, ours, theirs):
    q, table = torch.randn(1, TOKENS, 256), torch.rand(256, 64)
    before = q.clone()
    ops.rotary_embedding(POSITIONS[None], q, None, 64, table, True)
    assert (ours, theirs) == ({}, {"rotary_embedding": 1})
    assert_rotated([q], [before], POSITIONS, table, 64)


def test_a_refused_activation_reaches_vllms_kernel(eager, ours, theirs):
    x = torch.randn(TOKENS, 96, dtype=torch.float64)
    torch.testing.assert_close(activation.SiluAndMul()(x), oracle.activate("silu_and_mul", x))
    assert (ours, theirs) == ({}, {"silu_and_mul": 1})


@pytest.mark.parametrize(
    "known",
    [
        "(Tensor result, Tensor! input) -> ()",
        "(Tensor! result, Tensor input, float limit) -> ()",
        "(Tensor! result) -> ()",
        "(Tensor! result, int input) -> ()",
        "(Tensor! result, Tensor input) -> Tensor",
    ],
)
def test_a_kernel_whose_schema_has_changed_is_not_replaced(known):
    with pytest.raises(EngineChanged, match="the schema has changed"):
        wrapping.wrap(f"_C::silu_and_mul{known}", print)


def test_arguments_are_bound_by_name_and_a_new_one_is_left_to_vllm(monkeypatch):
    library, seen = torch.library.Library("next_release", "DEF"), []
    library.define("scale(float factor, Tensor? x, bool newer=False) -> ()")
    library.impl("scale", lambda *_: seen.append("theirs"), "CPU")
    monkeypatch.setattr(wrapping, "_kernels", [])
    wrapping.wrap("next_release::scale(Tensor x, float factor) -> ()", lambda _, x, factor: seen.append(factor))()
    with wrapping.swapped_kernels():
        for newer in (False, True):
            torch.ops.next_release.scale(2.0, torch.ones(1), newer)
    assert seen == [2.0, "theirs"]


def test_outside_a_capture_vllm_keeps_its_kernels(configure, ours, theirs):
    configure(enforce_eager=True, in_graph=False)
    layer, x = activation.SiluAndMul(), torch.randn(TOKENS, 96)
    layer(x)
    with engine.capturing():
        layer(x)
    layer(x)
    assert (ours, theirs) == ({"activation": 1}, {"silu_and_mul": 2})
    assert report().calls == {"silu_and_mul": (1, 0)}


@pytest.mark.parametrize("inverse", [False, True])
def test_deepseek_v4_tail(inverse, eager, ours):
    layer = deepseek_scaling_rope.DeepseekV4ScalingRotaryEmbedding(128, 32, 64, 1e3, False, 4.0, torch.bfloat16)
    x = torch.randn(TOKENS, 4, 128)
    expected, _ = layer.forward_native(POSITIONS, x.double(), inverse=inverse)
    assert_within_ulps(layer(POSITIONS, x, inverse=inverse)[0], expected, floor=1e-6)
    assert ours == {"rope": 1}


def test_mla(eager, ours):
    layer = deepseek_scaling_rope.DeepseekScalingRotaryEmbedding(64, 64, 64, 1e3, False, 4.0, torch.bfloat16)
    q, k = torch.randn(TOKENS, 4, 192)[..., 128:], torch.randn(TOKENS, 576)[:, None, 512:]
    expected, snapshot = layer.forward_native(POSITIONS, q.double(), k.double()), Snapshot(q, k)
    for actual, exact in zip(layer(POSITIONS, q, k), expected, strict=True):
        assert_within_ulps(actual, exact, floor=1e-6)
    assert ours == {"rope": 1}
    snapshot.assert_unchanged(but=[q, k])


@pytest.mark.parametrize("positions", [AXES, POSITIONS], ids=["three axes", "text"])
@pytest.mark.parametrize("alternating", [False, True])
@pytest.mark.parametrize("is_neox", [True, False])
def test_mrope(positions, alternating, is_neox, eager, ours):
    layer = rotary_embedding.MRotaryEmbedding(64, 32, 256, 1e3, is_neox, torch.bfloat16, [6, 5, 5], alternating)
    q, k, _ = packed()
    expected, snapshot = layer.forward_native(positions, q.double(), k.double()), Snapshot(q)
    results = layer(positions, q, k)
    assert ours == {"rope": 1}
    snapshot.assert_unchanged(but=[q, k] if positions is AXES else [])
    for actual, exact in zip(results, expected, strict=True):
        assert_within_ulps(actual, exact, floor=1e-6)


def test_ernies_axes_are_left_alone(eager, ours):
    layer = Ernie4_5_VLRotaryEmbedding(64, 64, 256, 1e3, False, torch.bfloat16, [11, 11, 10])
    q, k, _ = packed()
    expected, _ = layer.forward_native(AXES, q, k)
    assert_same_bits(layer(AXES, q, k)[0], expected)
    assert not ours


@pytest.mark.parametrize("suspended", [False, True], ids=["ours", "theirs"])
def test_norm_and_rope_on_packed_qkv(suspended, eager, monkeypatch, ours, theirs):
    monkeypatch.setattr(Swap, "suspended", suspended)
    qkv, weights, table = torch.randn(TOKENS, 8, 64), torch.rand(2, 64), torch.rand(256, 64)
    (q, k, _), snapshot = qkv.split([4, 2, 2], dim=1), Snapshot(qkv)
    ops.fused_qk_norm_rope(qkv.flatten(1), 4, 2, 2, 64, 0.01, *weights, table, True, POSITIONS)
    assert (ours, theirs) == (({}, {"fused_qk_norm_rope": 1}) if suspended else ({"fused": 1}, {}))
    normed = [oracle.rms_norm(snapshot.before(x), 0.01, weight) for x, weight in zip((q, k), weights, strict=True)]
    assert_rotated((q, k), normed, POSITIONS, table, 64)
    snapshot.assert_unchanged(but=[q, k])


def test_moonvit(configure, ours):
    configure()
    qkv, freqs_cis = torch.randn(TOKENS, 3, 2, 72), torch.randn(TOKENS, 36, dtype=torch.complex64)
    expected = torch.view_as_complex(qkv[:, :2].double().unflatten(-1, (36, 2))) * freqs_cis[:, None, None]
    snapshot = Snapshot(qkv)
    packed_qk_rope.packed_qk_rope_(qkv, freqs_cis)
    assert ours == {"vision": 1}
    assert_within_ulps(qkv[:, :2], torch.view_as_real(expected).flatten(-2), floor=1e-6)
    snapshot.assert_unchanged(but=[qkv[:, :2]])


@pytest.mark.parametrize("leading", [(2,), (1,), ()], ids=["Q and K", "a batch of one", "no batch"])
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("angle_dtype", [torch.bfloat16, torch.float32])
def test_qwen_vl_tower(leading, is_neox, angle_dtype, configure, ours):
    configure()
    layer = common.ApplyRotaryEmb(enforce_enable=True, is_neox_style=is_neox)
    x, (cos, sin) = torch.randn(*leading, TOKENS, 4, 72), torch.rand(2, TOKENS, 36, dtype=angle_dtype)
    snapshot, out = Snapshot(x), layer(x, cos, sin)
    assert ours == {"vision": 1}
    assert out.shape == x.shape
    assert_within_ulps(out, layer.forward_native(x.double(), cos, sin), floor=1e-6)
    snapshot.assert_unchanged()
