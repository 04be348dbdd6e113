"""Runs a real attention layer as vLLM does and as we would, up to its backend, and compares Q and the cache.

This is what lets the plugin serve a release of vLLM that it has not seen.
"""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.proxy import FusedLayer, LayerProxy
from rope_kernels.integrations.engines.releases import EngineChanged
from rope_kernels.integrations.vllm.linears import input_width, is_linear
from rope_kernels.integrations.vllm.prologue import FP8_CACHES
from rope_kernels.integrations.vllm.releases import SPLIT_GATE

PAGE_SIZE = 16


class _ReachedBackend(Exception):
    """Ends a run, with the Q that the backend was given."""


@start_check.once_per_kind
def require_same_attention(
    layer: Any, device: torch.device, fusion: FusedLayer, projected: Any, rotation: Any
) -> start_check.Results:
    """`projected` is the QKV projection, if it is part of our launch."""
    prologue = layer.attn.rope_kernels_prologue
    like = torch.empty(0, dtype=layer.attn.dtype, device=device)
    # A part that has a hook already is not ours to call.
    for variant in (each for each in fusion.variants if each.parts.change() is None):
        for tokens in (start_check.FEW_TOKENS, start_check.MANY_TOKENS):
            if projected:
                hidden = prologue.gemm.test_input(projected, tokens)
            else:
                hidden = start_check.noise(tokens, input_width(layer), like=like)
            run = partial(_run, layer, projected, hidden, _arguments(fusion, prologue.rope, rotation, hidden))
            try:
                theirs = run(fusion.function, layer)
            except Exception as error:
                raise EngineChanged(f"vLLM's own code for it raised {error!r} in our check") from error
            for name, ours in run(fusion.run, variant.proxy).items():
                yield name, ours, theirs[name]


def _arguments(fusion: FusedLayer, rope: Any, rotation: Any, hidden: Tensor) -> dict[str, Any]:
    parameters = list(inspect.signature(fusion.function).parameters.values())[1:]
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    if rotation:
        return dict.fromkeys(required) | {required[0]: hidden[None], **rotation.sample_arguments(hidden[None])}
    rows, axes = 1 if rope is None else len(rope.cos_sin_cache), 3 if getattr(rope, "mrope_section", None) else 1
    positions = start_check.positions(len(hidden), rows, axes, hidden.device)
    return {name: positions if "position" in name else hidden for name in required}


def _run(
    layer: Any, projected: Any, like: Tensor, arguments: dict[str, Any], forward: Any, as_self: Any
) -> dict[str, Tensor]:
    """Q, any gate, and the K and V of a small cache. The last token is padding."""
    attn, tokens, results = layer.attn, len(like), dict[str, Tensor]()
    if attn.rope_kernels_prologue.split_gate:
        as_self = LayerProxy(as_self, {SPLIT_GATE: partial(_keep_gate, results, getattr(as_self, SPLIT_GATE))})
    shape = tokens, attn.num_kv_heads, PAGE_SIZE, attn.head_size + attn.head_size_v
    cache = like.new_zeros(shape, dtype=attn.kv_cache_torch_dtype)
    slots = torch.tensor([*range(1, 7 * (tokens - 1), 7), -1], device=like.device)
    context = ForwardContext(
        no_compile_layers={attn.layer_name: attn}, attn_metadata=None, slot_mapping={attn.layer_name: slots}
    )
    with ExitStack() as stack:
        stack.enter_context(override_forward_context(context))
        stack.enter_context(mock.patch.object(attn, "kv_cache", cache))
        stack.enter_context(mock.patch.object(attn.impl, "forward", _stop))
        # Any other quantized GEMM is the same both ways, and may need what vLLM has yet to set up.
        for part in filter(is_linear, layer.children()):
            if part is not projected and not isinstance(part.quant_method, UnquantizedLinearMethod):
                stack.enter_context(mock.patch.object(part.quant_method, "apply", partial(_noise, like)))
        try:
            forward(as_self, **arguments)
        except _ReachedBackend as reached:
            rows = cache.view(FP8_CACHES.get(attn.kv_cache_dtype, cache.dtype))
            return results | dict(zip("QKV", (reached.args[0], *rows.split(attn.head_size, -1)), strict=True))
    raise Unsupported("its forward does not reach attention")


def _keep_gate(results: dict[str, Tensor], split_gate: Any, *args: Any, **kwargs: Any) -> Any:
    *_, results["gate"] = parts = split_gate(*args, **kwargs)
    return parts


def _stop(layer: Any, query: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _ReachedBackend(query)


def _noise(like: Tensor, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return start_check.noise(*x.shape[:-1], sum(layer.output_partition_sizes), like=like)
