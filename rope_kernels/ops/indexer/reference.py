"""The indexer's op in plain PyTorch."""

from typing import Any

import torch
from torch.nn.functional import layer_norm

from rope_kernels.ops.indexer.spec import HEAD_DIM, QUANTIZER, IndexerSpec
from rope_kernels.ops.pages import write_split_pages
from rope_kernels.ops.rope.reference import as_heads, rotated, token_angles
from rope_kernels.quantization.arithmetic import encode
from rope_kernels.quantization.codes import to_ue8m0


def run(spec: IndexerSpec, tensors: Any) -> None:
    angles, dtype = token_angles(spec, tensors), tensors.index_q.dtype
    codes, scales = encode(QUANTIZER, rotated(as_heads(tensors.index_q, HEAD_DIM), spec.rotation, angles), None)
    assert scales is not None
    as_heads(tensors.index_q_out, HEAD_DIM).copy_(codes)
    weights = tensors.index_weights.flatten(1).float() * scales[..., 0] * spec.weight_scale
    tensors.index_weights_out.copy_(weights.view(tensors.index_weights_out.shape))
    if spec.topk:
        tensors.index_topk_out.fill_(-1)
    if spec.cache_scales:
        k = as_heads(tensors.index_k, HEAD_DIM).float()
        k = layer_norm(k, [HEAD_DIM], tensors.index_k_weight, tensors.index_k_bias, spec.eps)
        codes, scales = encode(QUANTIZER, rotated(k, spec.rotation, angles, dtype)[:, 0], None)
        assert scales is not None
        words = to_ue8m0(scales).repeat(1, 4) if spec.cache_scales == "ue8m0" else scales.view(torch.uint8)
        write_split_pages(tensors.index_cache, codes.view(torch.uint8), words, tensors.index_slots)
