"""Decides which linear layers a projection can serve, and swaps their GEMM."""

import re
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.dual_gemm import DualGemm
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod, get_bf16_gemm_backend
from sglang.srt.runtime_context import get_forward, get_lora
from torch import Tensor, nn

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.hooks import HookSet, inherits
from rope_kernels.integrations.engines.projections import (
    ENCODER_NAMES,
    HAS_EPILOGUE,
    ProjectedLinear,
    limit_of,
    linear,
    plain_weight,
    project,
)
from rope_kernels.integrations.engines.token_limits import token_limit
from rope_kernels.integrations.guards import CheckedParts
from rope_kernels.integrations.sglang import plugin
from rope_kernels.runtime.tracing import is_compiling

GATE = "silu_and_mul"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, LinearBase)


def has_dual_gemm(module: nn.Module) -> bool:
    return isinstance(getattr(module, "dual_gemm", None), DualGemm)


def fuse_linear(device: torch.device, layer: Any) -> ProjectedLinear:
    return ProjectedLinear(layer, _weight(device, layer), _apply)


def weight_for_epilogue(device: torch.device, layer: Any) -> Tensor:
    """The weight of a layer whose result is its GEMM's and nothing more, or why it cannot take an epilogue."""
    if "projections" not in plugin.installed:
        raise Unsupported("projections are off")
    if not inherits(layer, ColumnParallelLinear, "forward") or layer.skip_bias_add or layer.gather_output:
        raise Unsupported(f"{type(layer).__name__} does more than its GEMM")
    if get_lora().enable_lora:
        raise Unsupported("LoRA adds to its result")
    return _weight(device, layer)


def can_project(x: Any, max_tokens: int) -> bool:
    """Whether a projection can run a layer. Under sequence parallelism it first gathers its input."""
    return isinstance(x, Tensor) and x.dim() == 2 and 0 < x.shape[0] <= max_tokens and not get_forward().sp_active


class ProjectedGate:
    """Takes the place of an MLP's `DualGemm`, which is SGLang's own place for gate, up and SiLU in one launch."""

    def __init__(self, device: torch.device, mlp: Any) -> None:
        gate_up = mlp.gate_up_proj
        if mlp.dual_gemm.mode is not None:
            raise Unsupported("SGLang has a fused kernel of its own for it")
        weight = weight_for_epilogue(device, gate_up)
        if not inherits(mlp.act_fn, SiluAndMul, "forward", "forward_cuda"):
            raise Unsupported("its activation is not SiluAndMul")
        if not isinstance(mlp.down_proj.quant_method, UnquantizedLinearMethod):
            raise Unsupported("SGLang may fuse its activation with a quantizer")
        self.max_tokens = token_limit(weight, "gate")
        x = start_check.noise(start_check.FEW_TOKENS, weight.shape[1], like=weight)
        theirs = mlp.act_fn.forward_native(gate_up.forward(x)[0].float()).to(x.dtype)
        start_check.require_same("activation", project(x, weight, gate_up.bias, GATE), theirs)
        self.theirs, self.act_fn, self.parts = mlp.dual_gemm, mlp.act_fn, CheckedParts(mlp, "gate_up_proj", "act_fn")
        setattr(gate_up, HAS_EPILOGUE, True)
        mlp.dual_gemm = self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("theirs"), name)

    def can_run(self, x: Any, gate_up_proj: Any) -> bool:
        if is_compiling():
            return False
        if can_project(x, self.max_tokens) and self.parts.change() is None:
            return True
        passed_on["gate_up"] += 1
        return False

    def __call__(self, x: Tensor, gate_up_proj: Any) -> Any:
        try:
            out = project(x, gate_up_proj.weight, gate_up_proj.bias, GATE)
        except REFUSALS as refusal:
            fall_back("gate_up", refusal)
            return self.act_fn(gate_up_proj(x)[0])
        served["gate_up"] += 1
        return out

    def describe(self) -> str:
        if change := self.parts.change():
            raise Unsupported(change)
        return f"gate, up and {GATE} in one launch up to {self.max_tokens} tokens"


def _weight(device: torch.device, layer: Any) -> Tensor:
    if type(layer.quant_method) is not UnquantizedLinearMethod:
        raise Unsupported(f"it runs {type(layer.quant_method).__name__}")
    if (backend := get_bf16_gemm_backend().value) not in ("auto", "torch"):
        raise Unsupported(f"SGLang's GEMM backend is {backend}")
    if re.search(ENCODER_NAMES, getattr(layer, "prefix", "")):
        raise Unsupported("an encoder has too many tokens")
    return plain_weight(layer, device)


def _apply(theirs: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_compiling() or not (max_tokens := limit_of(layer, x)):
        return theirs(layer, x, bias)
    return linear(x, layer.weight, bias, max_tokens)


# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet({})
