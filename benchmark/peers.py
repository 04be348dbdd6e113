"""Finds the peers by their real module names."""

import importlib
from functools import cache
from importlib import metadata
from typing import Any

import torch

DISTRIBUTIONS = {
    "vLLM": "vllm",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer-python",
    "cuDNN": "nvidia-cudnn-frontend",
    "Triton": "triton",
    "CuTe DSL": "nvidia-cutlass-dsl",
    "torch": "torch",
}


@cache
def module(name: str) -> Any:
    return importlib.import_module(name)


def vllm_ops(library: str = "_C") -> Any:
    module("vllm._C_stable_libtorch")
    return getattr(torch.ops, library)


def sglang(name: str) -> Any:
    return module(f"sglang.kernels.ops.{name}")


def versions() -> dict[str, str]:
    found = {}
    for name, distribution in DISTRIBUTIONS.items():
        try:
            found[name] = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            found[name] = "missing"
    return found
