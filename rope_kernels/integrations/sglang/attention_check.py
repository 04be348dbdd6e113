"""Runs a real attention layer's steps as SGLang does and as we would, and compares Q, its gate and a small pool."""

from typing import Any

import torch
from torch import Tensor

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.calls import mrope_options
from rope_kernels.integrations.engines.deferred import Deferred, computed, multiplied, normed, split_gated
from rope_kernels.integrations.sglang.prologue import Prologue, Steps


@start_check.once_per_kind
def require_same_results(
    layer: Any, prologue: Prologue, like: Tensor, rope: Any, norms: dict[str, Any]
) -> start_check.Results:
    attn, tokens, width = prologue.attn, start_check.FEW_TOKENS, sum(prologue.qkv_proj.output_partition_sizes)
    if prologue.gemm:
        x = prologue.gemm.test_input(prologue.qkv_proj, tokens)
        qkv = prologue.qkv_proj.forward(x)[0]
    else:
        x = qkv = start_check.noise(tokens, width, like=like)
    rows, axes = 1 if rope is None else len(rope.cos_sin_cache), 3 if mrope_options(rope) else 1
    positions = start_check.positions(tokens, rows, axes, like.device).contiguous()

    def steps_of(product: Deferred) -> Steps:
        if prologue.split_gate:
            return Steps.of(*split_gated(layer, product, positions, like.dtype)[:3])
        k_width, v_width = attn.tp_k_head_num * attn.head_dim, attn.tp_k_head_num * attn.v_head_dim
        heads = product.split([width - k_width - v_width, k_width, v_width], -1)
        for place, norm in enumerate(norms.values()):
            heads[place] = normed(heads[place], norm)
        q, k, v = heads
        return Steps.of(q, k, v, None if rope is None else positions, rope)

    their_steps = steps_of(computed(qkv.clone(), width))
    theirs = *prologue.run_layers(their_steps), their_steps.q.gate
    slots = torch.arange(1, tokens + 1, device=like.device)  # after the padding slot
    for as_projection in {False, prologue.gemm is not None}:
        k_cache, v_cache = (
            like.new_zeros(tokens + 1, 1, attn.tp_k_head_num, each) for each in (attn.head_dim, attn.v_head_dim)
        )
        target = {"k_cache": k_cache, "v_cache": v_cache, "slots": slots}
        steps = steps_of(multiplied(x, width) if as_projection else computed(qkv.clone(), width))
        query = prologue.project(steps, target) if as_projection else prologue.launch(steps, target)[0]
        ours = query, k_cache[1:], v_cache[1:], steps.q.gate
        for name, result, wanted in zip(("Q", "K", "V", "gate"), ours, theirs, strict=True):
            if result is not None and wanted is not None:
                yield name, result.flatten(1), wanted.flatten(1)
