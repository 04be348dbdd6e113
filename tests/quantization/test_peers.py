"""The quantizers of docs/migration.md: each installed peer gives what our call does, by the benchmark's calls."""

import re

import pytest
import torch

import rope_kernels as rk
from benchmark.suites.quantized import WORKLOADS
from tests.support.processes import ROOT

PEERS = {f"{workload.label}: {name}": (workload, name) for workload in WORKLOADS for name in workload.peers()}


@pytest.mark.gpu
@pytest.mark.parametrize(("workload", "name"), PEERS.values(), ids=PEERS)
def test_our_call_gives_what_the_peers_does(workload, name):
    pytest.importorskip({"vLLM": "vllm", "SGLang": "sglang", "cuDNN": "cudnn"}[name.split()[0]])
    outputs = []
    for provider in (workload.ours, workload.peers()[name]):
        torch.manual_seed(0)
        buffers = workload.buffers(128, "cuda")
        outputs.append(provider(buffers)())
    assert workload.agrees(*outputs, buffers)


@pytest.mark.parametrize(
    ("peer", "up", "byte"),
    [
        ("silu_mul_quant_fp8_packed_triton", 1e-10, 94),  # the scale is floored at 1e-10, and 2^-33 comes next
        ("silu_mul_quant_fp8_packed_triton", 0.0, 94),
        ("silu_mul_mxfp8", 1e-15, 73),  # no floor: 20e-15 / 448 rounds up to 2^-54
    ],
)
def test_the_manuals_format_has_the_peers_floor(peer, up, byte, device):
    page = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8")
    fmt = eval(re.search(rf"^\| `{peer}\(x\)` \| `(.*?)`", page, re.MULTILINE)[1], {"FP8": rk.FP8})
    g, u = (torch.full((1, fmt.group), value, dtype=torch.bfloat16, device=device) for value in (20, up))
    assert rk.silu_and_mul(g, u, quantize=fmt)[1][0, 0] == byte
