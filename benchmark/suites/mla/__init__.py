"""The plugins' hooks for MLA models, each beside the engine's kernels that it replaces, on the same arguments."""

import rope_kernels as rk
from benchmark.suites.mla.sglang import MaskedSitu, Prologue, V4QueryAndRow
from benchmark.suites.mla.v4 import CompressedRow, IndexerQuery, Output, V4Prologue
from benchmark.suites.mla.vllm import KimiDecode, RowAlone, SparsePrologue

STATIC = rk.StaticFP8()

WORKLOADS = [
    SparsePrologue(label="vLLM V3.2, 16 heads", heads=16),
    SparsePrologue(label="vLLM V3.2, v3.2 rows, 16 heads", heads=16, cache_format="v3.2"),
    SparsePrologue(label="vLLM V3.2, v3.2 rows, 128 heads", heads=128, cache_format="v3.2"),
    SparsePrologue(label="vLLM V3.2, FP8 Q and rows, 16 heads", heads=16, cache_format=STATIC),
    SparsePrologue(label="vLLM GLM-5, 8 heads", heads=8, q_rank=2048, index_heads=32, interleaved=True),
    SparsePrologue(label="vLLM GLM-5, no indexer, 8 heads", heads=8, q_rank=2048, index_heads=0),
    RowAlone(label="vLLM GLM-5 Next"),
    RowAlone(label="vLLM GLM-5 Next, v3.2 rows", cache_format="v3.2"),
    V4Prologue(label="vLLM V4, 8 heads padded to 64", heads=8, cache_format="v4"),
    V4Prologue(label="vLLM V4, 64 heads", heads=64, cache_format="v4"),
    V4Prologue(label="vLLM V4, BF16 rows, 16 heads", heads=16),
    V4Prologue(label="vLLM V4, FP8 Q and rows, 16 heads", heads=16, cache_format=STATIC),
    V4Prologue(label="vLLM V4.1, 8 heads padded to 64", heads=8, q_norm=False, cache_format="v4"),
    V4Prologue(label="vLLM V4.1, v4.1 rows, 64 heads", heads=64, q_norm=False, cache_format="v4.1"),
    *(CompressedRow(label=f"vLLM V4.1, compressed {name} rows", cache_format=name) for name in ("v4", "v4.1")),
    IndexerQuery(label="vLLM V4, the indexer's Q, 64 heads", heads=64),
    *(Output(label=f"vLLM V4, inverse RoPE to FP8, {heads} heads", heads=heads) for heads in (8, 64)),
    KimiDecode(label="vLLM Kimi K3, 12 heads", heads=12),
    KimiDecode(label="vLLM Kimi K3, v3.2 rows, 12 heads", heads=12, cache_format="v3.2"),
    KimiDecode(label="vLLM Kimi K3, FP8 Q and rows, 12 heads", heads=12, cache_format=STATIC),
    Prologue(label="SGLang V3.2, 16 heads", heads=16),
    Prologue(label="SGLang V3.2, v3.2 rows, 16 heads", heads=16, cache_format="v3.2"),
    Prologue(label="SGLang GLM-5, v3.2 rows, 8 heads", heads=8, cache_format="v3.2"),
    V4QueryAndRow(label="SGLang V4, 64 heads", heads=64),
    V4QueryAndRow(label="SGLang V4.1, 8 heads", heads=8, q_eps=None),
    Prologue(label="SGLang Kimi K3"),
    MaskedSitu(label="SGLang Kimi K3, masked SiTU to FP8, 8x512x3072"),
]
