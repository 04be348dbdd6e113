"""An engine's linear layers by `ProjectionForward` for as many tokens as that gains, and above that by its own GEMM."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import rope_kernels as rk
from rope_kernels.integrations.engines import settings, start_check
from rope_kernels.integrations.engines.calls import prepared
from rope_kernels.integrations.engines.fallbacks import REFUSALS, Unsupported, fall_back, passed_on, served
from rope_kernels.integrations.engines.gemms import GEMMS, GROUPS, Gemm, Operand, Weights, allocate
from rope_kernels.integrations.engines.replacement import Replacement
from rope_kernels.integrations.engines.token_limits import takes_16_bits, token_limit
from rope_kernels.ops.projection.epilogues import IDENTITY
from rope_kernels.ops.projection.spec import SCALE_BLOCK

# Set on a linear layer that its parent runs with an epilogue, so that it is seldom called by itself.
HAS_EPILOGUE = "rope_kernels_has_epilogue"
# In the names of the layers that see whole images or sounds, and never a few tokens.
ENCODER_NAMES = "vision|visual|audio|tower|projector"


def linear(x: Operand, weights: Weights, max_tokens: int) -> Tensor:
    """A linear layer's product."""
    if is_within("linear", x, max_tokens):
        out = weights.new_product(x)
        if try_to_project("linear", x, weights, None, out=out):
            return out
    return multiply(x, weights)


def gated(
    x: Operand, weights: Weights, max_tokens: int, gate: str, down: Weights | None = None, down_tokens: int = 0
) -> Operand:
    """Gate and up with their activation. With `down`, the result is quantized for that layer."""
    gemm, quantize = GEMMS[weights.gemm], down and GEMMS[down.gemm].x_format
    width, input_scale, device = gemm.rows // 2, down and down.input_scale, x.values.device
    if is_within("gate_up", x, max_tokens):
        of_epilogue = quantize
        if isinstance(quantize, rk.FP8) and quantize.group is None:  # no block of a projection sees a whole row
            takes_groups = x.values.shape[0] <= down_tokens and width % SCALE_BLOCK == 0 and _may_quantize_less()
            of_epilogue = GROUPS if takes_groups else None
        result, outputs = allocate(x.values, width, gemm.dtype, of_epilogue, input_scale)
        then = activation_op(gate, width, of_epilogue, gemm.dtype, device)
        if try_to_project("gate_up", x, weights, then, **outputs):
            return result
    result, outputs = allocate(x.values, width, gemm.dtype, quantize, input_scale)
    activation_op(gate, width, quantize, gemm.dtype, device).execute(multiply(x, weights), **outputs)
    return result


def multiply(x: Operand, weights: Weights) -> Tensor:
    """The product by the engine's own GEMM."""
    return GEMMS[weights.gemm].multiply(quantized(x, weights), weights)


def quantized(x: Operand, weights: Weights) -> Operand:
    """`x` as the engine's GEMM takes it."""
    gemm = GEMMS[weights.gemm]
    if x.format == gemm.x_format:
        return x
    values = x.format.dequantize(x.values, x.scale).to(gemm.dtype) if x.format else x.values.contiguous()
    result, outputs = allocate(values, gemm.columns, gemm.dtype, gemm.x_format, weights.input_scale)
    activation_op(IDENTITY, gemm.columns, gemm.x_format, gemm.dtype, values.device).execute(values, **outputs)
    return result


def is_within(hook: str, x: Operand, max_tokens: int) -> bool:
    """Whether a projection gains on this call. One that it does not is counted."""
    if x.values.shape[0] <= max_tokens:
        return True
    passed_on[hook] += 1
    return False


def try_to_project(hook: str, x: Operand, weights: Weights, then: Any, **arguments: Any) -> bool:
    """Launch a projection, and count it. Returns false, with nothing written, if it refuses the call."""
    try:
        project(x, weights, then, **arguments)
    except REFUSALS as refusal:
        fall_back(hook, refusal)
        return False
    served[hook] += 1
    return True


def project(x: Operand, weights: Weights, then: Any, **arguments: Any) -> None:
    """Launch a projection with `then` as its epilogue, or raise one of `REFUSALS`."""
    gemm, (_, weight, bias, weight_scale, _) = GEMMS[weights.gemm], weights
    if weight_scale is not None:
        if not (_may_quantize_less() and (x.format or takes_16_bits(gemm.rows, gemm.columns))):
            x = quantized(x, weights)
        if gemm.is_transposed:
            weight, weight_scale = weight.T, weight_scale.view(-1)
    op = projection_op(gemm, x.format, bias is not None, then, weight.device)
    op.execute(x.values, weight, bias=bias, weight_scale=weight_scale, x_scale=x.scale, **arguments)


class ProjectedLinear:
    """The fusion of a linear layer by itself. It lies below the layer's all-reduce, and below LoRA.

    Args:
        apply: Takes the place of its quantization method's `apply`, with the engine's as its first argument.
    """

    def __init__(self, layer: Any, gemm: Gemm, apply: Callable[..., Tensor]) -> None:
        self.layer, self.method, self.gemm = layer, layer.quant_method, gemm
        self.max_tokens = token_limit(gemm, layer.weight.device, "plain")
        if HAS_EPILOGUE not in vars(layer):
            require_same_product(layer, gemm, self.max_tokens)
        # On the instance, since the engines tell methods apart by their exact class.
        self._replacement = Replacement(self.method, "apply", partial(apply, self.method.apply))
        self.set_aside(False)

    def set_aside(self, is_aside: bool) -> None:
        if self._replacement.theirs is None:  # layers may share a method, which then is the first one's to switch
            self._replacement.set_aside(is_aside)

    def describe(self) -> str:
        if self.layer.quant_method is not self.method:
            raise Unsupported("its quant_method has been replaced")
        return f"{'an FP8' if self.gemm.weight_format else 'a'} projection up to {self.max_tokens} tokens"


@start_check.once_per_kind
def require_same_product(layer: Any, gemm: Gemm, max_tokens: int) -> start_check.Results:
    """Compare `linear` with the layer's own GEMM, within the limit and past it."""
    bias = None if layer.skip_bias_add else layer.bias
    for tokens in (start_check.FEW_TOKENS, start_check.MANY_TOKENS):
        x = gemm.test_input(layer, tokens)
        ours = linear(Operand(x), gemm.weights(layer, bias), max_tokens)
        yield "product", ours, engines_product(layer, x, bias)


def engines_product(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """What the layer's quantization method gives without our hook."""
    method = layer.quant_method
    product: Tensor = type(method).apply(method, layer, x, bias)
    return product


@cache
def _may_quantize_less() -> bool:
    return settings.FINER_INPUTS not in settings.names_in(settings.DISABLE)


@cache
def activation_op(name: Any, width: int, quantize: rk.Format | None, dtype: torch.dtype, device: torch.device) -> Any:
    like = torch.empty(0, dtype=dtype, device=device)
    return prepared(rk.ActivationForward, like, name=name, width=width, quantize=quantize)


@cache
def projection_op(
    gemm: Gemm, x_format: rk.Format | None, bias: bool, then: Any, device: torch.device
) -> rk.ProjectionForward:
    """An engine writes weights only between steps, and each step starts with kernels that have no PDL."""
    sizes = {"in_features": gemm.columns, "out_features": gemm.rows, "bias": bias}
    # How the scales were chosen is nothing to a GEMM, and powers of two would have it compile for bytes too.
    x_format = GROUPS if getattr(x_format, "group", None) else x_format
    formats = {"weight_format": gemm.weight_format, "x_format": x_format}
    like = torch.empty(0, dtype=gemm.dtype, device=device)
    return prepared(rk.ProjectionForward, like, **sizes, **formats, then=then, constant_weights=True)
