"""Each row of docs/migration.md: our call against the float64 formula anywhere, and against the peer's on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import rope_kernels as rk
from tests.support import oracle

TOKENS, HEADS, KV_HEADS, DIM, TAIL, PAGES, PAGE_SIZE, EPS = 32, 8, 2, 128, 64, 4, 16, 1e-2
GEOMETRY = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": DIM}
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
VLLM, SGLANG = "vllm._C_stable_libtorch", "sglang.kernels.ops"


class Tensors:
    """The same values every time."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.qkv = torch.randn(TOKENS, (HEADS + 2 * KV_HEADS) * DIM).to(device, BF16)
        self.q, self.k, self.v = self.qkv.unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.x = (4 * torch.randn(TOKENS, 1024)).to(device, BF16)
        self.patches = torch.randn(TOKENS, 3, 12, DIM).to(device, BF16)
        self.heads = torch.randn(TOKENS, HEADS, 512).to(device, BF16)
        self.weights = (0.5 + torch.rand(2, DIM)).to(device, BF16)
        self.scale = torch.full((1,), 0.5, device=device)
        self.positions = torch.randperm(256)[:TOKENS].to(device)
        self.slots = (1 + torch.randperm(PAGES * PAGE_SIZE - 1)[:TOKENS]).to(device)
        self.table, self.tail_table = (table(width).to(device) for width in (DIM, TAIL))
        self.freqs_cis = torch.complex(*self.table[self.positions].chunk(2, dim=1))
        self.cos, self.sin = (part.contiguous() for part in self.tail_table[self.positions].chunk(2, dim=1))

    def zeros(self, *shape, dtype=BF16):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def turned(self, x, table=None, **options):
        cos, sin = (self.table if table is None else table)[self.positions].chunk(2, dim=1)
        return oracle.rotate(x.double(), cos, sin, self.positions < 0, **options)

    def normed_and_turned(self, weight_offset=0.0):
        pairs = zip((self.q, self.k), self.weights, strict=True)
        return [self.turned(oracle.rms_norm(x, EPS, weight, weight_offset)) for x, weight in pairs]

    def cached(self, *rows):
        caches = self.zeros(len(rows), PAGES * PAGE_SIZE, KV_HEADS, DIM, dtype=torch.float64)
        caches[:, self.slots] = torch.stack([x.double() for x in rows])
        return list(caches)


def table(width):
    angles = torch.arange(256.0)[:, None] / 1e4 ** (torch.arange(0, width, 2) / width)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Row(NamedTuple):
    """Each function takes new `Tensors` and returns the results. `theirs` first takes the module that `peer` names."""

    exact: Callable
    ours: Callable
    peer: str | None = None
    theirs: Callable | None = None
    # Some peers round twice, each time by up to 2**-9. A wrong argument is off by about 1.
    within: float = 2**-6


def turned_q_and_k(t, **options):
    return [t.turned(x, **options) for x in (t.q, t.k)]


def rope_in_place(t, is_neox=True):
    rk.rotary_embedding(t.positions, t.q, t.k, DIM, t.table, is_neox)
    return t.q, t.k


def rope_out_of_place(t):
    q_out, k_out = t.zeros(*t.q.shape), t.zeros(*t.k.shape)
    rope = rk.RoPEForward(**GEOMETRY).prepare(t.device)
    rope.execute(t.q, t.k, positions=t.positions, cos_sin=t.table, q_out=q_out, k_out=k_out)
    return q_out, k_out


def norm_and_rope(t, v=None, caches=None, **options):
    fused = rk.FusedRoPEForward(**GEOMETRY, eps=EPS, **options).prepare(t.device)
    weights = {"q_weight": t.weights[0], "k_weight": t.weights[1]}
    fused.execute(t.q, t.k, v, positions=t.positions, cos_sin=t.table, q_out=t.q, k_out=t.k, **weights, **caches or {})
    return t.q, t.k


def vllm_rope(_, t):
    torch.ops._C.rotary_embedding(t.positions, t.q, t.k, DIM, t.table, True)
    return t.q, t.k


def vllm_rope_out(_, t):
    q_out, k_out = t.zeros(*t.q.shape), t.zeros(*t.k.shape)
    torch.ops._C.rotary_embedding_out(t.positions, t.q, t.k, q_out, k_out, DIM, t.table, True)
    return q_out, k_out


def inverse_at_an_offset(function, t):
    function(t.positions, t.heads, None, 512, t.tail_table, False, 512 - TAIL, True)
    return [t.heads]


def vllm_norm_and_rope(_, t):
    geometry = (HEADS, KV_HEADS, KV_HEADS, DIM, EPS)
    torch.ops._C.fused_qk_norm_rope(t.qkv, *geometry, *t.weights, t.table, True, t.positions)
    return t.q, t.k


def vllm_cache(t, dtype):
    """The views of K and V, after the last three tokens have become padding."""
    t.slots[-3:] = -1
    return t.zeros(PAGES, KV_HEADS, PAGE_SIZE, 2 * DIM, dtype=dtype).transpose(1, 2).split(DIM, dim=-1)


def readable(cache):
    return (cache.view(FP8) if cache.dtype == torch.uint8 else cache).float().flatten(0, 1)


def exact_with_vllms_cache(t, dtype):
    (q, k), scale = t.normed_and_turned(), t.scale if dtype == torch.uint8 else 1
    t.slots = t.slots[:-3]
    return q, *t.cached(k[:-3] / scale, t.v[:-3].double() / scale)


def ours_with_vllms_cache(t, dtype):
    k_cache, v_cache = vllm_cache(t, dtype)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": t.slots, "k_scale": t.scale, "v_scale": t.scale}
    options = {"short_slots": True, "per_head_scales": True, "spare_scales": True}
    q, _ = norm_and_rope(t, t.v, caches, cache_dtype=FP8 if dtype == torch.uint8 else dtype, **options)
    return q, readable(k_cache), readable(v_cache)


def vllm_chain(module, t, dtype):
    (q, k), caches = vllm_norm_and_rope(module, t), vllm_cache(t, dtype)
    kind = "fp8" if dtype == torch.uint8 else "auto"
    torch.ops._C_cache_ops.reshape_and_cache_flash(k, t.v, *caches, t.slots, kind, t.scale, t.scale)
    return q, *map(readable, caches)


def exact_with_a_bias(t):
    q, k = t.normed_and_turned(weight_offset=1.0)
    return q, k, *t.cached(k, t.v)


def ours_with_a_bias(t):
    k_cache, v_cache = t.zeros(2, PAGES, PAGE_SIZE, KV_HEADS, DIM)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": t.slots}
    return *norm_and_rope(t, t.v, caches, cache_dtype=BF16, weight_offset=1.0), readable(k_cache), readable(v_cache)


def vllm_with_a_bias(_, t):
    outputs = [t.zeros(TOKENS, heads * DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    caches = t.zeros(2, PAGES, PAGE_SIZE, KV_HEADS, DIM)
    tensors = (t.qkv, *t.weights, *t.table.chunk(2, dim=1), t.positions, t.slots, *caches)
    torch.ops._C.fused_qknorm_rope_cache(*outputs, *tensors, DIM, HEADS, KV_HEADS, DIM // 2, EPS, 1.0)
    return *outputs[:2], *map(readable, caches)


def turned_patches(t):
    return [t.turned(t.patches[:, part], interleaved=True) for part in (0, 1)]


def patches_in_place(t):
    q, k, _ = t.patches.unbind(1)
    rope = rk.VisionRoPEForward(num_heads=12, head_dim=DIM).prepare(t.device)
    rope.execute(q, k, q_out=q, k_out=k, freqs_cis=t.freqs_cis)
    return q, k


def vllm_patches(module, t):
    module.packed_qk_rope_(t.patches, t.freqs_cis)
    return t.patches.unbind(1)[:2]


def sglang_rope(module, t):
    module.apply_rope_inplace(t.q, t.k, t.table, t.positions, is_neox=False)
    return t.q, t.k


def exact_with_sglangs_pool(t):
    q, k = turned_q_and_k(t)
    return q, k, *t.cached(k, t.v)


def ours_with_sglangs_pool(t):
    buffers = t.zeros(2, PAGES * PAGE_SIZE, KV_HEADS * DIM)
    k_cache, v_cache = (buffer.view(-1, 1, KV_HEADS, DIM) for buffer in buffers)
    fused = rk.FusedRoPEForward(**GEOMETRY, qk_norm=False, cache_dtype=BF16).prepare(t.device)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": t.slots}
    fused.execute(t.q, t.k, t.v, positions=t.positions, cos_sin=t.table, q_out=t.q, k_out=t.k, **caches)
    return t.q, t.k, *buffers


def sglang_with_its_pool(module, t):
    buffers = t.zeros(2, PAGES * PAGE_SIZE, KV_HEADS * DIM)
    module.apply_rope_inplace_with_kvcache(t.q, t.k, t.v, *buffers, t.table, t.positions, t.slots, is_neox=True)
    return t.q, t.k, *buffers


def sglang_norm_and_rope(module, t):
    return module.qk_norm_rope(t.q.flatten(1), t.k.flatten(1), *t.weights, t.table, t.positions, DIM, EPS), t.k


def turned_tails(t, inverse):
    return [t.turned(t.heads, t.tail_table, offset=512 - TAIL, interleaved=True, inverse=inverse)]


def tails_by_position(t):
    own_table = {"frequencies": rk.Frequencies(1e4), "max_positions": 256}
    rope = rk.TailRoPEForward(num_heads=HEADS, head_dim=512, inverse=True, **own_table).prepare(t.device)
    rope.execute(t.heads, out=t.heads, positions=t.positions)
    return [t.heads]


def sglang_tails(module, t):
    module.set_batched_rope(True)
    module.apply_rotary_emb_triton(
        t.heads[..., -TAIL:], torch.complex(*t.tail_table.chunk(2, dim=1)), t.positions, True
    )
    return [t.heads]


def flashinfer_rope(module, t):
    module.apply_rope_with_cos_sin_cache_inplace(t.positions, t.q.flatten(1), t.k.flatten(1), DIM, t.table, True)
    return t.q, t.k


def flashinfer_rope_out(module, t):
    return module.apply_rope_with_cos_sin_cache(t.positions, t.q.flatten(1), t.k.flatten(1), DIM, t.table, True)


def tails_by_token(t):
    out, rope = t.zeros(*t.heads.shape), rk.TailRoPEForward(num_heads=HEADS, head_dim=512).prepare(t.device)
    rope.execute(t.heads, cos=t.cos, sin=t.sin, out=out)
    return [out]


def cudnn_tails(module, t, sign=1):
    """Its bare kernel, since the frontend's op admits SM100 alone."""
    import cutlass
    from cutlass import cute

    x, angles = (
        cute.runtime.make_fake_tensor(dtype, (cute.sym_int(64),), (1,), assumed_align=16)
        for dtype in (cutlass.BFloat16, cutlass.Float32)
    )
    arguments = (x, angles, angles, x, cute.runtime.make_fake_stream(), cutlass.Int64(0), HEADS, 512, False, 8)
    kernel, out = cute.compile(module.launch, *arguments, options="--enable-tvm-ffi"), t.zeros(*t.heads.shape)
    tensors = [tensor.view(-1) for tensor in (t.heads, t.cos, sign * t.sin, out)]
    kernel(*tensors, torch.cuda.current_stream().cuda_stream, out.numel())
    return [out]


def activation(peer, name, rounds=False, **parameters):
    def ours(t):
        return [getattr(rk, name)(t.x, out=output(t), **parameters, **{"round_activation": True} if rounds else {})]

    def theirs(module, t):
        out = output(t)
        if peer == VLLM:
            getattr(torch.ops._C, name)(out, t.x, *parameters.values())
        else:
            getattr(module, name)(t.x, out)
        return [out]

    def output(t):
        return t.zeros(TOKENS, 1024 if name in oracle.PLAIN else 512)

    formula = {key: value for key, value in parameters.items() if value != -1}
    return Row(lambda t: [oracle.activate(name, t.x, **formula)], ours, peer, theirs)


def with_vllms_cache(dtype, within):
    exact, ours, theirs = (partial(f, dtype=dtype) for f in (exact_with_vllms_cache, ours_with_vllms_cache, vllm_chain))
    return Row(exact, ours, VLLM, theirs, within)


COMMON_GATES = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
ROWS = {
    "vllm rotary_embedding": Row(turned_q_and_k, rope_in_place, VLLM, vllm_rope),
    "vllm rotary_embedding, offset and inverse": Row(
        partial(turned_tails, inverse=True),
        partial(inverse_at_an_offset, rk.rotary_embedding),
        VLLM,
        lambda _, t: inverse_at_an_offset(torch.ops._C.rotary_embedding, t),
    ),
    "vllm rotary_embedding_out": Row(turned_q_and_k, rope_out_of_place, VLLM, vllm_rope_out),
    **{f"vllm {name}": activation(VLLM, name, rounds=True) for name in (*COMMON_GATES, "mul_and_silu")},
    "vllm fatrelu_and_mul": activation(VLLM, "fatrelu_and_mul", threshold=2.0),
    "vllm silu_and_mul_with_clamp": activation(VLLM, "silu_and_mul_with_clamp", True, limit=3.0, alpha=1.5, beta=0.5),
    "vllm swigluoai_and_mul": activation(VLLM, "swigluoai_and_mul", alpha=1.5, limit=3.0),
    "vllm situ_and_mul": activation(VLLM, "situ_and_mul", beta=4.0, linear_beta=2.0),
    "vllm situ_and_mul, no cap": activation(VLLM, "situ_and_mul", beta=4.0, linear_beta=-1.0),
    **{f"vllm {name}": activation(VLLM, name) for name in oracle.PLAIN if name != "gelu"},  # it has none
    "vllm fused_qk_norm_rope": Row(Tensors.normed_and_turned, norm_and_rope, VLLM, vllm_norm_and_rope),
    "vllm reshape_and_cache_flash": with_vllms_cache(BF16, 2**-6),
    "vllm reshape_and_cache_flash, FP8": with_vllms_cache(torch.uint8, 2**-4),
    "vllm fused_qknorm_rope_cache": Row(exact_with_a_bias, ours_with_a_bias, VLLM, vllm_with_a_bias),
    "vllm packed_qk_rope_": Row(
        turned_patches, patches_in_place, "vllm.model_executor.layers.rotary_embedding.packed_qk_rope", vllm_patches
    ),
    "sglang apply_rope_inplace": Row(
        partial(turned_q_and_k, interleaved=True),
        partial(rope_in_place, is_neox=False),
        f"{SGLANG}.attention.rope",
        sglang_rope,
    ),
    "sglang apply_rope_inplace_with_kvcache": Row(
        exact_with_sglangs_pool, ours_with_sglangs_pool, f"{SGLANG}.attention.rope", sglang_with_its_pool
    ),
    "sglang qk_norm_rope": Row(
        Tensors.normed_and_turned, norm_and_rope, f"{SGLANG}.attention.qk_norm_rope", sglang_norm_and_rope
    ),
    "sglang apply_fused_qk_complex_rope": Row(
        turned_patches,
        lambda t: rk.vision_rope(t.patches[:, 0], t.patches[:, 1], t.freqs_cis),
        f"{SGLANG}.attention.vision_rope",
        lambda module, t: module.apply_fused_qk_complex_rope(t.patches[:, 0], t.patches[:, 1], t.freqs_cis),
    ),
    "sglang apply_rotary_emb_triton": Row(
        partial(turned_tails, inverse=True), tails_by_position, f"{SGLANG}.attention.dsv4.rope", sglang_tails
    ),
    **{f"sglang {name}": activation(f"{SGLANG}.activation.activation", name) for name in COMMON_GATES},
    "sglang silu_and_mul_with_activation_rounding": activation(None, "silu_and_mul", rounds=True),
    "flashinfer rope in place": Row(turned_q_and_k, rope_in_place, "flashinfer.rope", flashinfer_rope),
    "flashinfer rope": Row(turned_q_and_k, rope_out_of_place, "flashinfer.rope", flashinfer_rope_out),
    **{f"flashinfer {name}": activation("flashinfer.activation", name) for name in COMMON_GATES},
    "cudnn tail_rope": Row(
        partial(turned_tails, inverse=False),
        lambda t: [rk.tail_rope(t.heads, t.cos, t.sin)],
        "cudnn.rope.frost.tail",
        cudnn_tails,
    ),
    "cudnn TailRoPEForward": Row(
        partial(turned_tails, inverse=False), tails_by_token, "cudnn.rope.frost.tail", cudnn_tails
    ),
    "cudnn negated sines, in place": Row(
        partial(turned_tails, inverse=True),
        lambda t: [rk.tail_rope(t.heads, t.cos, t.sin, out=t.heads, inverse=True)],
        "cudnn.rope.frost.tail",
        partial(cudnn_tails, sign=-1),
    ),
}


def assert_rows_agree(results, expected, within):
    """By the length of each row's error, so a row that must stay zero is held to zero."""
    for actual, wanted in zip(results, expected, strict=True):
        actual, wanted = actual.double().flatten(1), wanted.double().flatten(1)
        assert wanted.any()
        assert ((actual - wanted).norm(dim=1) <= within * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("name", ROWS)
def test_our_call_computes_the_formula(name, device):
    row = ROWS[name]
    assert_rows_agree(row.ours(Tensors(device)), row.exact(Tensors(device)), row.within)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.peer])
def test_our_call_gives_what_the_peers_does(name):
    row = ROWS[name]
    module = pytest.importorskip(row.peer)
    assert_rows_agree(row.ours(Tensors("cuda")), row.theirs(module, Tensors("cuda")), row.within)
