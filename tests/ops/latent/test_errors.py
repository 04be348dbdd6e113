"""Bad geometry and bad arguments get a clear error, and nothing is written."""

import re

import pytest
import torch

import rope_kernels as rk
from tests.ops.test_errors import assert_refused, warm_call
from tests.support.calls import OWN_TABLE
from tests.support.geometries import indexer, latent
from tests.support.parameters import over

STATIC = rk.StaticFP8()
PLAIN, V32, V4 = latent(2), latent(2, cache_format="v3.2"), latent(0, latent_dim=448, norm="row", cache_format="v4")
NOPE = latent(2, rotate=False)
INDEXER = indexer(2, cache_scales="fp32")
SPARSE = latent(2, indexer=INDEXER.construct())
NORMED = latent(2, nope_dim=64, q_norm=True, padded_heads=4)
CONCAT = latent(2, nope_dim=64, q_format=STATIC, cache_format=STATIC)

BAD_OPTIONS = [
    (PLAIN.but(num_heads=-1), ValueError, "num_heads must be at least 0, got -1"),
    (PLAIN.but(latent_dim=0), ValueError, "latent_dim must be at least 1, got 0"),
    (PLAIN.but(rotary_dim=63), ValueError, "rotary_dim must be even, got 63"),
    (PLAIN.but(rotary_dim=0), ValueError, "num_heads must be 0 with neither nope_dim nor rotary_dim, got 2"),
    (PLAIN.but(padded_heads=1), ValueError, "padded_heads must be at least 2, got 1"),
    (PLAIN.but(q_norm=True, nope_dim=968), ValueError, "at most 1024 with q_norm, got 1032"),
    (PLAIN.but(reciprocal_q_scale=True), ValueError, "reciprocal_q_scale needs a q_format"),
    (V32.but(reciprocal_cache_scale=True), ValueError, "needs a cache_format of StaticFP8(), got 'v3.2'"),
    (PLAIN.but(compress_ratio=2), ValueError, "compress_ratio must be 1 with heads"),
    (V4.but(compress_ratio=3), ValueError, "compress_ratio must be one of 1, 2, 4"),
    (V4.but(rotary_dim=0), ValueError, "got (448, 0, torch.bfloat16)"),
    (V4.but(cache_format="v4.1", interleaved=False), ValueError, "interleaved must be True for cache_format='v4.1'"),
    (V4.but(q_norm=True, padded_heads=4), ValueError, "no Q for q_norm and padded_heads"),
    (PLAIN.but(indexer=64), TypeError, "indexer must be an IndexerRoPEForward or None, got 64"),
    (NOPE.but(indexer=INDEXER.construct()), ValueError, "an indexer takes this op's table"),
    (PLAIN.but(indexer=INDEXER.but(**OWN_TABLE).construct()), ValueError, "and has no frequencies"),
    (SPARSE.but(rotary_dim=32), ValueError, "must be (32, torch.bfloat16), got (64, torch.bfloat16)"),
    (PLAIN.but(nope_dim=128.0), TypeError, "nope_dim must be an integer, got 128.0"),
    (PLAIN.but(norm="rms"), ValueError, "norm must be one of None, 'latent', 'row', got 'rms'"),
    (PLAIN.but(norm=True), TypeError, "norm must be one of"),
    (PLAIN.but(norm="latent", latent_dim=968), ValueError, "at most 1024 with a norm, got 968 + 64"),
    (PLAIN.but(eps=-1e-6), ValueError, "eps must not be negative"),
    (PLAIN.but(q_format=rk.FP8()), TypeError, "q_format must be one of None, StaticFP8(), got FP8("),
    (PLAIN.but(cache_format=torch.float8_e4m3fn), TypeError, "'v4.1', 'v4.1-fp4', got torch.float8"),
    (PLAIN.but(cache_format="v5"), ValueError, "cache_format must be one of"),
    (PLAIN.but(cache_format="v4"), ValueError, "must be (448, 64, torch.bfloat16) for cache_format='v4', got (512, "),
    (V32.but(rotary_dim=32), ValueError, "got (512, 32, torch.bfloat16)"),
    (V32.but(dtype=torch.float16), ValueError, "got (512, 64, torch.float16)"),
    (V4.but(nope_dim=448), ValueError, "num_heads is 0"),
    (V4.but(q_format=STATIC), ValueError, "num_heads is 0"),
    (PLAIN.but(table_dtype=torch.complex64, **OWN_TABLE), ValueError, "frequencies must be None"),
    (PLAIN.but(padding_slot=-1), ValueError, "padding_slot must be at least 0, got -1"),
    (PLAIN.but(padding_slot=False), TypeError, "padding_slot must be an integer, got False"),
    (PLAIN.but(rotate=0), TypeError, "rotate must be True or False, got 0"),
    (PLAIN.but(head_dim=192), TypeError, "head_dim"),
]


def like(tensor, *shape):
    return tensor.new_zeros(shape)


BAD_ARGUMENTS = {
    "no q": (PLAIN, lambda a: {"q_pe": None}, TypeError, "q_pe must be a torch.Tensor, got None"),
    "q with no heads": (V4, lambda a: {"q_pe": a["k_pe"]}, ValueError, "q_pe must be None when num_heads is 0"),
    "k_pe with no channels": (
        latent(0, rotary_dim=0),
        lambda a: {"k_pe": a["latent"][:, :0]},
        ValueError,
        "k_pe must be None when rotary_dim is 0",
    ),
    "q_nope with a norm": (NORMED, lambda a: {"q_nope": a["q_pe"][..., :64]}, ValueError, "q_norm takes whole heads"),
    "no room for padding": (NORMED, lambda a: {"q_out": a["q_out"][:, :2]}, ValueError, "[8, 4, 128]"),
    "q inside its padding": (NORMED, lambda a: {"q_pe": a["q_out"][:, :2]}, ValueError, "q_out overlaps q_pe"),
    "a spare index": (PLAIN, lambda a: {"index_k": a["k_pe"]}, ValueError, "index_k must be None when indexer is None"),
    "no index": (SPARSE, lambda a: {"index_cache": None}, TypeError, "index_cache must be a torch.Tensor, got None"),
    "no positions": (PLAIN, lambda a: {"positions": None}, TypeError, "positions must be a torch.Tensor, got None"),
    "spare positions": (NOPE, lambda a: {"positions": a["slots"]}, ValueError, "positions must be None when rotate is"),
    "spare table": (NOPE, lambda a: {"cos_sin": a["k_pe"].float()}, ValueError, "cos_sin must be None when rotate is"),
    "no q_nope": (CONCAT, lambda a: {"q_nope": None}, TypeError, "q_nope must be a torch.Tensor, got None"),
    "spare q_nope": (PLAIN, lambda a: {"q_nope": a["q_pe"]}, ValueError, "q_nope must be None when nope_dim is 0"),
    "q_out without room": (CONCAT, lambda a: {"q_out": a["q_out"][..., :64]}, ValueError, "[8, 2, 128]"),
    "no q_scale": (CONCAT, lambda a: {"q_scale": None}, TypeError, "q_scale must be a torch.Tensor"),
    "no cache_scale": (CONCAT, lambda a: {"cache_scale": None}, TypeError, "cache_scale must be a torch.Tensor"),
    "a scale for v3.2": (V32, lambda a: {"cache_scale": a["cos_sin"][0, :1]}, ValueError, "is not StaticFP8"),
    "no weight": (V4, lambda a: {"weight": None}, TypeError, "weight must be a torch.Tensor"),
    "spare weight": (PLAIN, lambda a: {"weight": a["latent"][0]}, ValueError, "weight must be None when norm is None"),
    "the latent's weight": (V4, lambda a: {"weight": a["weight"][:448]}, ValueError, "[512], got [448]"),
    "swapped inputs": (PLAIN, lambda a: {"latent": a["k_pe"], "k_pe": a["latent"]}, ValueError, "latent must have"),
    "fewer tokens": (PLAIN, lambda a: {"k_pe": a["k_pe"][:7]}, ValueError, "k_pe must have shape [8, 1, 64] or"),
    "fewer slots": (PLAIN, lambda a: {"slots": a["slots"][:7]}, ValueError, "set short_slots=True"),
    "a flat cache": (PLAIN, lambda a: {"cache": a["cache"].flatten(0, 1)}, ValueError, "[pages, page_size, 576]"),
    "a cache of bytes": (PLAIN, lambda a: {"cache": a["cache"].view(torch.uint8)}, TypeError, "cache_format sets it"),
    "another format's rows": (V32, lambda a: {"cache": like(a["cache"], 3, 6, 584)}, ValueError, "page_size, 656]"),
    "gaps in a v4 page": (
        V4,
        lambda a: {"cache": like(a["cache"], 3, 6, 592)[..., :584]},
        ValueError,
        "strides (any, 584, 1)",
    ),
    "a v4 page off its alignment": (V4, lambda a: {"cache": like(a["cache"], 3, 5, 584)}, ValueError, "alignment=8"),
    "a repeated page": (V32, lambda a: {"cache": a["cache"][:1].expand(3, -1, -1)}, ValueError, "overlap itself"),
    "the latent in the cache": (
        PLAIN,
        lambda a: {"latent": a["cache"].flatten(0, 1)[:8, :512]},
        ValueError,
        "cache overlaps latent",
    ),
    "q_pe inside q_out": (
        CONCAT.but(q_format=None),
        lambda a: {"q_pe": a["q_out"][..., 64:]},
        ValueError,
        "q_out overlaps q_pe",
    ),
    "k_pe_out on the latent": (PLAIN, lambda a: {"k_pe_out": a["latent"][:, :64]}, ValueError, "overlaps latent"),
}


@pytest.mark.parametrize(("geometry", "error", "message"), BAD_OPTIONS, ids=[case[2] for case in BAD_OPTIONS])
def test_bad_option(geometry, error, message):
    with pytest.raises(error, match=re.escape(message)):
        geometry.construct()


@over("case", BAD_ARGUMENTS)
def test_bad_argument(case, device):
    geometry, spoil, error, message = case
    call = warm_call(geometry, device)
    assert_refused(call, spoil(call.arguments), error, message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pages": 0}, ValueError, "pages must be at least 1"),
        ({"page_size": 1.5}, TypeError, "page_size must be an integer"),
        ({"cache_format": "fp8"}, ValueError, "cache_format must be one of"),
        ({"dtype": torch.float8_e4m3fn}, ValueError, "dtype must be one of"),
    ],
)
def test_a_bad_cache_is_not_allocated(changes, error, message):
    with pytest.raises(error, match=message):
        rk.latent_cache(**{"pages": 2, "page_size": 16, "device": "cpu"} | changes)
