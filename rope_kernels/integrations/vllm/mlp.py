"""Decides whether an MLP's activation can be the epilogue of its gate and up projection, and swaps it."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.deferred import Deferred
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import HAS_EPILOGUE
from rope_kernels.integrations.engines.proxy import FusedLayer, Variant
from rope_kernels.integrations.engines.token_limits import token_limit
from rope_kernels.integrations.vllm import linears
from rope_kernels.integrations.vllm.dry_run import dry_run
from rope_kernels.integrations.vllm.projections import gated_linear
from rope_kernels.runtime.tracing import is_compiling

FORWARDS = ("forward", "forward_cuda")
GELUS = {"none": "gelu_and_mul", "tanh": "gelu_tanh_and_mul"}


def is_gated_mlp(module: nn.Module) -> bool:
    return linears.is_linear(getattr(module, "gate_up_proj", None))


def fuse(config: Any, layer: Any) -> FusedLayer:
    gate_up = layer.gate_up_proj
    weight = linears.weight_for_epilogue(config, gate_up)
    name, activation, gate = _find_activation(layer)
    max_tokens = token_limit(weight, "gate")
    if getattr(getattr(layer, "down_proj", None), "_input_quant_key", None):
        raise Unsupported("vLLM fuses its activation with a quantizer")
    stand_ins = {"gate_up_proj": linears.deferring(gate_up), name: partial(_activate, gate_up, max_tokens, gate)}
    dry_run(layer, stand_ins, name, partial(_check_product, len(weight)))
    for tokens in (start_check.FEW_TOKENS, start_check.MANY_TOKENS):
        x = start_check.noise(tokens, weight.shape[1], like=weight)
        product = gate_up.forward(x)
        theirs = activation.forward_native((product[0] if gate_up.return_bias else product).float()).to(x.dtype)
        start_check.require_same("activation", gated_linear(x, weight, gate_up.bias, max_tokens, gate), theirs)

    variant = Variant(layer, stand_ins, f"gate, up and {gate} in one launch up to {max_tokens} tokens")
    setattr(gate_up, HAS_EPILOGUE, True)
    return FusedLayer(layer, [variant], range(max_tokens + 1, sys.maxsize)).install()


def _find_activation(layer: nn.Module) -> tuple[str, Any, str]:
    """The activation's attribute, the layer that computes it, and our name for it."""
    for name, child in layer.named_children():
        # Around the activation of a transformers model, vLLM has a layer that may add a quantizer.
        activation: Any = child.act if type(child).__name__ == "ActAndMulQuant" else child
        if inherits(activation, SiluAndMul, *FORWARDS):
            return name, activation, "silu_and_mul"
        if inherits(activation, GeluAndMul, *FORWARDS):
            return name, activation, GELUS[activation.approximate]
    raise Unsupported("its activation is neither SiluAndMul nor GeluAndMul")


def _check_product(out_features: int, product: Any, down_proj: Any = None) -> None:
    if not isinstance(product, Deferred) or product.columns != (0, out_features) or product.shape[-1] != out_features:
        raise Unsupported("its activation does not get the whole result of gate_up_proj")


def _activate(gate_up: Any, max_tokens: int, gate: str, product: Deferred, down_proj: Any = None) -> Tensor:
    x, run = product.source, torch.ops.vllm.rope_kernels_gated_linear if is_compiling() else gated_linear
    if x.dim() == 2 and product.dim() == 2:
        out: Tensor = run(x, gate_up.weight, gate_up.bias, max_tokens, gate)
        return out
    out = run(x.reshape(-1, x.shape[-1]), gate_up.weight, gate_up.bias, max_tokens, gate)
    return out.view(*product.shape[:-1], out.shape[-1])
