"""Decides whether an MLP's activation can be the epilogue of its gate and up projection, and swaps it."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import RowParallelLinear

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.deferred import Deferred
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import Gemm
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.projections import HAS_EPILOGUE, engines_product, require_same_product
from rope_kernels.integrations.engines.proxy import FusedLayer, LayerProxy, Variant
from rope_kernels.integrations.engines.token_limits import token_limit
from rope_kernels.integrations.vllm import linears
from rope_kernels.integrations.vllm.dry_run import dry_run
from rope_kernels.integrations.vllm.projections import fp8_mlp, gated_linear
from rope_kernels.runtime.tracing import is_compiling

FORWARDS = ("forward", "forward_cuda")
GELUS = {"none": "gelu_and_mul", "tanh": "gelu_tanh_and_mul"}


@dataclass(frozen=True)
class Gate:
    """An MLP's gate and up projection, with vLLM's `activation` and our `name` for it."""

    layer: Any
    gemm: Gemm
    max_tokens: int
    activation: Any
    name: str
    reach: int | None

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        return x, None, *self.gemm.weights(self.layer, self.layer.bias), self.max_tokens, self.name

    def as_vllm(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(engines_product(self.layer, x, self.layer.bias))
        return result


class Activated:
    """The activation's result, still to be computed from `x`. Code that does more than pass it on fails."""

    def __init__(self, product: Deferred, down_proj: Any = None) -> None:
        self.x, self.leading_axes = product.source, product.shape[:-1]


def is_gated_mlp(module: nn.Module) -> bool:
    return linears.is_linear(getattr(module, "gate_up_proj", None))


def fuse(config: Any, layer: Any) -> FusedLayer:
    gate_up, down = layer.gate_up_proj, getattr(layer, "down_proj", None)
    gemm = linears.gemm_for_epilogue(config, gate_up)
    attribute, activation, name = _find_activation(layer)
    max_tokens = token_limit(gemm, gate_up.weight.device, "gate")
    gate = Gate(gate_up, gemm, max_tokens, activation, name, linears.reach(config, gate_up, gemm))
    stand_ins = {"gate_up_proj": linears.deferring(gate_up), attribute: partial(_activate, gate)}
    dry_run(layer, stand_ins, attribute, partial(_check_product, gemm.rows))
    description = f"gate, up and {name} in one launch up to {max_tokens} tokens"
    variants = []
    with suppress(Unsupported):
        with_down = {**stand_ins, attribute: Activated, "down_proj": _fp8_down(config, gate, down)}
        dry_run(layer, with_down, "down_proj", _check_activated)
        variants.append(Variant(layer, with_down, f"{description}, and the quantizer of down_proj"))
    if not getattr(down, "_input_quant_key", None):
        variants.append(Variant(layer, stand_ins, description))
    if not variants:
        raise Unsupported("vLLM fuses its activation with a quantizer")
    _require_same_activation(layer, gate)
    setattr(gate_up, HAS_EPILOGUE, True)
    return FusedLayer(layer, variants, range(max_tokens + 1, sys.maxsize)).install()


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


def _fp8_down(config: Any, gate: Gate, down: Any) -> LayerProxy:
    """A stand-in that runs the down projection's own `forward`, with the whole MLP in the place of its GEMM."""
    if not (inherits(down, RowParallelLinear, "forward") and down.input_is_parallel):
        raise Unsupported("down_proj does more than its GEMM and an all-reduce")
    if (gemm := linears.find_gemm(config, down)).x_format is None:
        raise Unsupported("down_proj has no quantizer")
    max_tokens = token_limit(gemm, down.weight.device, "plain")
    require_same_product(down, gemm, max_tokens)
    method = LayerProxy(down.quant_method, {"apply": partial(_run_mlp, gate, down, gemm, max_tokens)})
    return LayerProxy(down, {"forward": partial(_run_down, LayerProxy(down, {"quant_method": method}))})


@start_check.once_per_kind
def _require_same_activation(layer: Any, gate: Gate) -> start_check.Results:
    for tokens in (start_check.FEW_TOKENS, start_check.MANY_TOKENS):
        x = gate.gemm.test_input(gate.layer, tokens)
        product = gate.layer.forward(x)
        theirs = gate.activation.forward_native((product[0] if gate.layer.return_bias else product).float())
        yield "activation", gated_linear(*gate.arguments(x)), theirs.to(x.dtype)


def _check_product(out_features: int, product: Any, down_proj: Any = None) -> None:
    if not isinstance(product, Deferred) or product.columns != (0, out_features) or product.shape[-1] != out_features:
        raise Unsupported("its activation does not get the whole result of gate_up_proj")


def _check_activated(hidden: Any) -> None:
    if not isinstance(hidden, Activated):
        raise Unsupported("down_proj does not get the activation's result")


def _activate(gate: Gate, product: Deferred, down_proj: Any = None) -> Tensor:
    x = product.source
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    out: Tensor = (torch.ops.vllm.rope_kernels_gated_linear if is_compiling() else gated_linear)(*gate.arguments(rows))
    if is_compiling() and gate.reach is not None:
        out = torch.ops.vllm.rope_kernels_either(out, gate.as_vllm(rows), gate.max_tokens, gate.reach)
    return out if product.dim() == 2 else out.view(*product.shape[:-1], out.shape[-1])


def _run_down(down: LayerProxy, hidden: Activated) -> Any:
    x = hidden.x
    result = RowParallelLinear.forward(down, x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
    if len(hidden.leading_axes) == 1:
        return result
    out = (result[0] if down.return_bias else result).view(*hidden.leading_axes, -1)
    return (out, result[1]) if down.return_bias else out


def _run_mlp(
    gate: Gate, down: Any, gemm: Gemm, max_tokens: int, proxy: LayerProxy, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    arguments: Any = *gate.arguments(x), *gemm.weights(down, bias), max_tokens
    out: Tensor = (torch.ops.vllm.rope_kernels_fp8_mlp if is_compiling() else fp8_mlp)(*arguments)
    if is_compiling() and gate.reach is not None:
        theirs = engines_product(down, gate.as_vllm(x), bias)
        out = torch.ops.vllm.rope_kernels_either(out, theirs, gate.max_tokens, gate.reach)
    return out
