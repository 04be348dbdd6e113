"""Decides which linear layers a projection can serve, and swaps their GEMM."""

import re
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.dual_gemm import DualGemm
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod, get_bf16_gemm_backend
from sglang.srt.runtime_context import get_forward, get_lora
from torch import Tensor, nn

from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.fallbacks import Unsupported, passed_on
from rope_kernels.integrations.engines.gemms import Gemm, Operand, plain_gemm
from rope_kernels.integrations.engines.hooks import HookSet, inherits
from rope_kernels.integrations.engines.plugin import FUSION
from rope_kernels.integrations.engines.projections import (
    ENCODER_NAMES,
    HAS_EPILOGUE,
    ProjectedLinear,
    gated,
    is_within,
    linear,
)
from rope_kernels.integrations.engines.replacement import Replacement
from rope_kernels.integrations.engines.token_limits import token_limit
from rope_kernels.integrations.guards import CheckedParts
from rope_kernels.integrations.sglang import fp8, plugin
from rope_kernels.integrations.sglang.capture import is_building_graphs
from rope_kernels.runtime.tracing import is_compiling

GATE = "silu_and_mul"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, LinearBase)


def has_dual_gemm(module: nn.Module) -> bool:
    return isinstance(getattr(module, "dual_gemm", None), DualGemm)


def fuse_linear(device: torch.device, layer: Any) -> ProjectedLinear:
    return ProjectedLinear(layer, _gemm(device, layer), _apply)


def gemm_for_epilogue(device: torch.device, layer: Any) -> Gemm:
    """That of a layer whose result is its GEMM's and nothing more, or why it cannot take an epilogue."""
    if "projections" not in plugin.installed:
        raise Unsupported("projections are off")
    if not inherits(layer, ColumnParallelLinear, "forward") or layer.skip_bias_add or layer.gather_output:
        raise Unsupported(f"{type(layer).__name__} does more than its GEMM")
    if get_lora().enable_lora:
        raise Unsupported("LoRA adds to its result")
    return _gemm(device, layer)


def can_project(x: Any, max_tokens: int) -> bool:
    """Whether a projection can run a layer. Under sequence parallelism it first gathers its input."""
    return isinstance(x, Tensor) and x.dim() == 2 and 0 < x.shape[0] <= max_tokens and not get_forward().sp_active


class ProjectedGate:
    """Takes the place of an MLP's `DualGemm`, which is SGLang's own place for gate, up and SiLU in one launch."""

    def __init__(self, device: torch.device, mlp: Any) -> None:
        gate_up, self.down = mlp.gate_up_proj, mlp.down_proj
        if mlp.dual_gemm.mode is not None:
            raise Unsupported("SGLang has a fused kernel of its own for it")
        self.gemm = gemm_for_epilogue(device, gate_up)
        if not inherits(mlp.act_fn, SiluAndMul, "forward", "forward_cuda"):
            raise Unsupported("its activation is not SiluAndMul")
        parts = ["gate_up_proj", "act_fn"]
        if not isinstance(self.down.quant_method, UnquantizedLinearMethod):
            if not (inherits(self.down, RowParallelLinear, "forward") and self.down.input_is_parallel):
                raise Unsupported("down_proj does more than its GEMM and an all-reduce")
            _gemm(device, self.down)  # for any other, SGLang may fuse the activation with a quantizer
            parts.append("down_proj")
        self.max_tokens = token_limit(self.gemm, device, "gate")
        _require_same_activation(mlp, self.gemm, self.max_tokens)
        self.theirs, self.parts = mlp.dual_gemm, CheckedParts(mlp, *parts)
        setattr(gate_up, HAS_EPILOGUE, True)
        self.set_aside = Replacement(mlp, "dual_gemm", self).set_aside
        self.set_aside(False)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("theirs"), name)

    def can_run(self, x: Any, gate_up_proj: Any) -> bool:
        """Past the limit too, where our activation saves the down projection's quantizer and costs the host nothing."""
        if is_compiling():
            return False
        operand = fp8.as_operand(x, self.gemm)
        max_tokens = self.max_tokens
        if operand and is_building_graphs() and self._fp8_down():
            max_tokens = len(operand.values)
        if operand and can_project(operand.values, max_tokens) and self.parts.change() is None:
            return True
        passed_on["gate_up"] += 1
        return False

    def __call__(self, x: Any, gate_up_proj: Any) -> Any:
        operand, down = fp8.as_operand(x, self.gemm), self._fp8_down()
        assert operand is not None
        of_down: Any = (down.gemm.weights(self.down, None), down.max_tokens) if down else ()
        hidden = gated(operand, self.gemm.weights(gate_up_proj, gate_up_proj.bias), self.max_tokens, GATE, *of_down)
        return hidden if hidden.format else hidden.values

    def describe(self) -> str:
        if change := self.parts.change():
            raise Unsupported(change)
        quantizer = ", and the quantizer of down_proj" if self._fp8_down() else ""
        return f"gate, up and {GATE} in one launch up to {self.max_tokens} tokens{quantizer}"

    def _fp8_down(self) -> ProjectedLinear | None:
        """The down projection's fusion, if it has a quantizer. Only our hook on it takes an `Operand`."""
        fusion = self.down.__dict__.get(FUSION)
        return fusion if fusion and fusion.gemm.x_format else None


@start_check.once_per_kind
def _require_same_activation(mlp: Any, gemm: Gemm, max_tokens: int) -> start_check.Results:
    gate_up = mlp.gate_up_proj
    x = gemm.test_input(gate_up, start_check.FEW_TOKENS)
    ours = gated(Operand(x), gemm.weights(gate_up, gate_up.bias), max_tokens, GATE).values
    yield "activation", ours, mlp.act_fn.forward_native(gate_up.forward(x)[0].float()).to(x.dtype)


def _gemm(device: torch.device, layer: Any) -> Gemm:
    if re.search(ENCODER_NAMES, getattr(layer, "prefix", "")):
        raise Unsupported("an encoder has too many tokens")
    if type(layer.quant_method) is not UnquantizedLinearMethod:
        return fp8.find_gemm(layer, device)
    if (backend := get_bf16_gemm_backend().value) not in ("auto", "torch"):
        raise Unsupported(f"SGLang's GEMM backend is {backend}")
    return plain_gemm(layer, device)


def _apply(theirs: Callable[..., Tensor], layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    fusion = None if is_compiling() else layer.__dict__.get(FUSION)
    # With context parallelism, SGLang may swap a weight for a slice of it at decode.
    operand = (
        fusion and layer.weight.numel() == fusion.gemm.rows * fusion.gemm.columns and fp8.as_operand(x, fusion.gemm)
    )
    if fusion and operand and (x is operand or is_within("linear", operand, fusion.max_tokens)):
        return linear(operand, fusion.gemm.weights(layer, bias), fusion.max_tokens)
    return theirs(layer, x, bias)


# Each layer gets its own hook, when its model has loaded.
HOOKS = HookSet({})
