"""Each installed peer gives what our call does, and the packed pages are vLLM's byte for byte."""

import pytest
import torch

import rope_kernels as rk
from benchmark import peers
from benchmark.suites.latent import WORKLOADS
from tests.support.geometries import latent
from tests.support.memory import awkward_values

pytestmark = pytest.mark.gpu

PEERS = {f"{workload.label}: {name}": (workload, name) for workload in WORKLOADS for name in workload.peers()}
TOKENS, PAGE_SIZE = 3000, 64


@pytest.mark.parametrize(("workload", "name"), PEERS.values(), ids=PEERS)
def test_our_call_gives_what_the_peers_does(workload, name):
    pytest.importorskip(name.split()[0].lower())
    if "chain" in name:
        pytest.importorskip("vllm")
    outputs = []
    for provider in (workload.ours, workload.peers()[name]):
        torch.manual_seed(0)
        buffers = workload.buffers(128, "cuda")
        outputs.append(provider(buffers)())
    assert workload.agrees(*outputs, buffers)


@pytest.mark.parametrize("label", ["Q concatenated, BF16, 16 heads", "v4 row", "v4 row, Q concatenated, 16 heads"])
def test_the_complex_order_gives_vllms_bits(label, monkeypatch):
    pytest.importorskip("vllm")
    (workload,) = (each for each in WORKLOADS if each.label == label)
    op = rk.LatentRoPEForward(**{**workload.construct().options, "fma_order": "complex"}).prepare()
    monkeypatch.setattr(type(workload), "op", lambda *_: op)
    outputs = []
    for provider in (workload.ours, workload.vllm):
        torch.manual_seed(0)
        outputs.append(provider(workload.buffers(4096, "cuda"))())
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(*outputs, strict=True))


@pytest.mark.parametrize(("cache_format", "latent_dim"), [("v3.2", 512), ("v4", 448)])
def test_packed_pages_are_vllms(cache_format, latent_dim):
    """vLLM gets our rounded row, and for "v4", where it must rotate, the angle 0."""
    pytest.importorskip("vllm")
    table = {"frequencies": rk.Frequencies(), "max_positions": 4096}
    op = latent(0, latent_dim=latent_dim, cache_format=cache_format, **table).construct().prepare()
    row = awkward_values(torch.empty(TOKENS, latent_dim + 64, dtype=torch.bfloat16, device="cuda"))
    row[:, :latent_dim] *= torch.randint(-30, 20, (TOKENS, 1), device="cuda").exp2()
    row[::50, :latent_dim], row[:, latent_dim:] = 0, torch.randn(TOKENS, 64)
    slots, positions = torch.randperm(50 * PAGE_SIZE, device="cuda")[:TOKENS], torch.arange(TOKENS, device="cuda")
    slots[::9] = -1
    ours, theirs = (rk.latent_cache(50, PAGE_SIZE, cache_format=cache_format).fill_(0x5B) for _ in range(2))
    y, k_pe = row.split([latent_dim, 64], dim=1)
    op.execute(None, y, k_pe, positions=positions, q_out=None, cache=ours, slots=slots, k_pe_out=k_pe)
    if cache_format == "v3.2":
        one = torch.ones(1, device="cuda")
        peers.vllm_ops("_C_cache_ops").concat_and_cache_mla(y, k_pe, theirs, slots, "fp8_ds_mla", one)
    else:
        peers.vllm_ops().fused_deepseek_v4_kv_rope_insert(row, theirs, slots, positions * 0, op.table, PAGE_SIZE)
    assert torch.equal(ours, theirs)
