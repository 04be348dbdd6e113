"""The rotation in a vision tower, where the config's `vision_config` gives its heads."""

from collections.abc import Iterator
from itertools import product

import torch

import rope_kernels as rk
from rope_kernels.configs.model import read_model
from rope_kernels.integrations.engines.forecast.case import Case, Prepare

KIMI_HEADS = "vt_num_attention_heads"


def ops(case: Case) -> Iterator[Prepare]:
    model = read_model(case.config)
    for tower in (level.child_if_mapping("vision_config") for level in (*model.wrappers, model.config)):
        if not (all_heads := tower.size(KIMI_HEADS, "num_heads", "num_attention_heads")):
            continue
        head_dim = tower.size("qkv_hidden_size", "vt_hidden_size", "embed_dim", "hidden_size") // all_heads
        # An engine may give each rank the whole tower.
        for heads in sorted({all_heads, all_heads // case.layer.tp_size}):
            yield from _rotations(case, tower.has(KIMI_HEADS), heads, tower.size("head_dim") or head_dim)


def _rotations(case: Case, is_kimi: bool, heads: int, head_dim: int) -> Iterator[Prepare]:
    sizes = {"num_heads": heads, "head_dim": head_dim}
    if case.is_vllm:
        layout = "moonvit" if is_kimi else "qwen_vl"
        # A tower that rotates Q and K apart has each taken as two halves.
        for each, dtype in product((heads, heads // 2), case.table_dtypes):
            yield case.prepare(rk.VisionRoPEForward, **sizes | {"num_heads": each}, layout=layout, cos_sin_dtype=dtype)
    if is_kimi:
        yield case.prepare(rk.VisionRoPEForward, **sizes, fma_order="cos" if case.is_vllm else "sin")
    if is_kimi and not case.is_vllm:
        yield case.prepare(rk.RoPEForward, **sizes, num_kv_heads=heads, interleaved=True, table_dtype=torch.float32)
