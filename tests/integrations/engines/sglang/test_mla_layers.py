"""Each MLA model's real layer hands attention what it would with SGLang's kernels, from one launch."""

from unittest import mock

import pytest
import torch

from rope_kernels.integrations.sglang import report
from tests.integrations.engines import models
from tests.integrations.engines.sglang import engine, layers, mla_layers
from tests.support.latent_calls import read_rows

# isort: split
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import enable_breakable_cuda_graph

V32, GLM, NEXT, KIMI = mla_layers.MODELS
V4, V41 = mla_layers.V4_MODELS
FP8 = torch.float8_e4m3fn
POOLS = {"BF16": {}, "FP8": {"dtype": FP8}, "packed": {"dtype": FP8, "packed": True}}


def assert_as_sglang(model, actual, pool, alter=None, **options):
    twin = mla_layers.construct(model, alter)
    q, rows, output = mla_layers.run(twin, mla_layers.make_pool(twin, **POOLS[pool]), **options)
    models.assert_close(actual[0], q)
    models.assert_close(actual[2], output)
    assert torch.equal(actual[1].flatten(1).any(dim=1), rows.flatten(1).any(dim=1))
    models.assert_close(decoded(actual[1], pool), decoded(rows, pool))


def decoded(rows, pool):
    if pool != "packed":
        return rows.view(POOLS[pool].get("dtype", rows.dtype)).float()
    return read_rows("v3.2", torch.nn.functional.pad(rows, (0, 656 - rows.shape[2])), torch.arange(len(rows)))


def step(model, pool="BF16", alter=None, **options):
    layer = layers.load(mla_layers.construct(model, alter))
    return layer, mla_layers.run(layer, mla_layers.make_pool(layer, **POOLS[pool]), **options)


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize(
    ("model", "pool"),
    [(V32, "BF16"), (V32, "packed"), (GLM, "packed"), (NEXT, "BF16"), (NEXT, "packed"), (KIMI, "BF16"), (KIMI, "FP8")],
)
def test_a_step(model, pool, ours, theirs):
    _layer, actual = step(model, pool)
    assert (ours, theirs) == ({"latent": 1}, {})
    assert report().fused["layer"].endswith("KV write in one launch")
    assert_as_sglang(model, actual, pool)
    assert theirs["set_mla_kv_buffer"] == 1


@pytest.mark.usefixtures("capturing")
def test_a_row_that_the_layer_writes_early_gets_its_norm_there(ours, theirs):
    def on_two_streams(layer):
        layer.alt_stream, layer.dsa_decode_absorb_under_indexer = mock.Mock(), True

    with mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.stream"):
        _layer, actual = step(NEXT, alter=on_two_streams)
    assert (ours, theirs) == ({"latent": 1}, {})
    assert_as_sglang(NEXT, actual, "BF16")


@pytest.mark.parametrize("mode", [engine.ForwardMode.DECODE, engine.ForwardMode.EXTEND], ids=["eager", "prefill"])
def test_other_steps_are_sglangs(mode, request, ours):
    if mode.is_extend():
        request.getfixturevalue("capturing")
    _layer, actual = step(GLM, mode=mode)
    assert (ours, report().calls["mla_prologue"]) == ({}, (0, 1))
    assert_as_sglang(GLM, actual, "BF16", mode=mode)


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda layer: setattr(layer, "current_attention_backend", "fa4"), "the fa4 backend writes its cache in its"),
        (lambda layer: layer.kv_a_layernorm.register_forward_hook(lambda *x: 2 * x[2]), "kv_a_layernorm has a hook"),
        (lambda layer: vars(layer.attn_mqa).update(k_scale=2, k_scale_float=2.0), "its cache has a scale"),
    ],
    ids=["backend", "hook", "scale"],
)
def test_other_forms_keep_sglangs_kernels(alter, reason, ours):
    _layer, actual = step(KIMI, alter=alter)
    assert not ours
    assert reason in report().left["layer"]
    assert_as_sglang(KIMI, actual, "BF16", alter)


@pytest.mark.usefixtures("capturing")
def test_a_pool_of_another_type_gets_sglangs_norm_and_rope(ours):
    with mock.patch.dict(POOLS, E5M2={"dtype": torch.float8_e5m2}):
        _layer, actual = step(GLM, "E5M2")
        assert (ours, report().left["layer"]) == ({}, "no cache format has rows of torch.float8_e5m2")
        assert_as_sglang(GLM, actual, "E5M2")


@pytest.mark.usefixtures("capturing")
def test_a_pool_with_its_own_write_is_written_again(ours):
    def own_write(pool, attn, loc, latent, k_pe):
        pool.kv_buffer[0][loc.loc[:5]] = torch.cat([latent, k_pe], dim=2)[:5]

    with mock.patch.object(mla_layers.memory_pool.MLATokenToKVPool, "set_mla_kv_buffer", own_write):
        _layer, actual = step(GLM)
    assert (ours, report().left["layer"]) == ({}, "its pool has a write of its own")
    assert_as_sglang(GLM, actual, "BF16")


@pytest.mark.usefixtures("capturing", "projections")
@pytest.mark.parametrize("model", [V32, KIMI])
def test_the_dense_linears_are_projections(model, ours):
    step(model)
    assert ours == {"latent": 1, "projection": 3}


def assert_as_sglangs_v4(model, actual):
    expected = mla_layers.run_v4(mla_layers.construct(model))
    heads = slice(None if model == V41 else mla_layers.HEADS)  # V4 leaves its padding as it was allocated
    models.assert_close(actual[0][:, heads], expected[0][:, heads])
    slots = mla_layers.V4_SLOTS[mla_layers.V4_SLOTS >= 0].long()
    models.assert_close(read_rows("v4", actual[1], slots), read_rows("v4", expected[1], slots))


@pytest.mark.usefixtures("capturing")
@pytest.mark.parametrize("model", mla_layers.V4_MODELS)
def test_v4s_q_and_row_share_a_launch(model, ours, theirs):
    layer = layers.load(mla_layers.construct(model))
    actual = mla_layers.run_v4(layer)
    assert (ours, theirs) == ({"latent": 1}, {})
    assert "with Q" in report().fused["layer"]
    assert_as_sglangs_v4(model, actual)
    assert theirs == {"fused_q_norm_rope": 1}


@pytest.mark.usefixtures("capturing")
def test_v4s_q_is_written_when_its_row_is_refused(ours, theirs):
    layer = layers.load(mla_layers.construct(V4))
    actual = mla_layers.run_v4(layer, layout="v41")
    assert (ours, theirs) == ({}, {"fused_q_norm_rope": 1, "fused_k_norm_rope_flashmla": 1})
    assert "of another kind" in report().left["layer"]
    assert_as_sglangs_v4(V4, actual)


@pytest.mark.usefixtures("capturing")
def test_a_refused_row_is_reported_where_no_q_waits(ours):
    layer = layers.load(mla_layers.construct(V41, lambda layer: setattr(layer, "attn_tp_size", 1)))
    mla_layers.run_v4(layer, layout="v41")
    assert (ours, report().left["layer"]) == ({}, "its pool or its table is of another kind")


@pytest.mark.usefixtures("capturing")
def test_v4s_q_does_not_wait_in_a_breakable_graph(ours, theirs):
    with enable_breakable_cuda_graph():
        actual = mla_layers.run_v4(layers.load(mla_layers.construct(V4)))
    assert (ours, theirs) == ({"latent": 1}, {"fused_q_norm_rope": 1})
    assert_as_sglangs_v4(V4, actual)


@pytest.mark.usefixtures("capturing", "projections")
def test_v4s_dense_linears_are_projections(ours):
    mla_layers.run_v4(layers.load(mla_layers.construct(V4)))
    assert ours == {"latent": 1, "projection": 3}
