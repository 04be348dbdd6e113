"""The quantizers of docs/migration.md: each installed peer gives what our call does, by the benchmark's calls."""

import pytest
import torch

from benchmark.suites.quantized import WORKLOADS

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
