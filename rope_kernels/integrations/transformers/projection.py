"""A linear layer by `ProjectionForward`, in calls with few enough tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

import rope_kernels as rk
from rope_kernels.checks.errors import AlignmentError
from rope_kernels.integrations.dependencies import Dependencies, dependencies_of
from rope_kernels.integrations.guards import is_hooked, is_inference, is_intercepted
from rope_kernels.integrations.transformers import fp8
from rope_kernels.integrations.transformers.probing import (
    LeftAlone,
    hidden_states,
    is_dense,
    probing,
    require_same_results,
)
from rope_kernels.integrations.transformers.rewiring import Swap, subclass
from rope_kernels.ops.projection.direct.spec import BLOCK_TOKENS
from rope_kernels.runtime import tracing

# Above this, cuBLAS is the faster for weights that are not known to be constant.
MAX_TOKENS = BLOCK_TOKENS


@dataclass(frozen=True)
class Projection:
    """What a linear layer was checked for."""

    device: torch.device
    dtype: torch.dtype
    out_features: int
    in_features: int
    has_bias: bool
    scales: fp8.Scales | None

    def supports(self, linear: Any, x: Any) -> bool:
        """Whether the GEMM can take this call, as far as torch.compile can see, which leaves out alignment."""
        weight, bias, device, dtype = linear.weight, linear.bias, self.device, self.dtype
        return (
            is_inference(linear, device)
            and not is_intercepted()
            and is_dense(x, device, dtype)
            and tuple(x.shape[-1:]) == (self.in_features,)
            and guard_or_false(x.numel() // self.in_features <= MAX_TOKENS)  # the count may depend on data
            and is_dense(weight, device, dtype if self.scales is None else fp8.E4M3)
            and tuple(weight.shape) == (self.out_features, self.in_features)
            and (is_dense(bias, device, dtype) and bias.shape == weight.shape[:1] if self.has_bias else bias is None)
            and (self.scales is None or self.scales.match(linear, device))
        )

    def tensors(self, linear: Any, x: Tensor) -> dict[str, Any]:
        rows = x.view(-1, self.in_features)
        out = rows.new_empty(rows.shape[0], self.out_features)
        tensors = {"x": rows, "weight": linear.weight, "bias": linear.bias, "out": out}
        return tensors if self.scales is None else {**tensors, **self.scales.tensors(linear)}


def plan_projection(linear: nn.Module, model_dtype: torch.dtype, quantize_activations: bool) -> Swap:
    """The swap of a linear layer."""
    stock: type = type(linear)
    if stock is not nn.Linear and stock not in fp8.SCALE_NAMES:
        name = f"{stock.__module__}.{stock.__name__}"
        raise LeftAlone(f"its class, {name}, is not nn.Linear itself, nor an FP8 layer that the GEMM serves")
    with probing(linear):
        projection = _projection_of(linear, model_dtype, quantize_activations)
        _check_whole_layer(linear, projection)
    code, description = dependencies_of(stock, "forward"), f"a GEMM for up to {MAX_TOKENS} tokens"
    if projection.scales:
        code, description = code.functions(), f"{description}, with {projection.scales}"
    return Swap(_projecting_class(stock, projection, code), description)


def _projection_of(linear: Any, model_dtype: torch.dtype, quantize_activations: bool) -> Projection:
    if is_hooked(linear):
        raise LeftAlone("it has a hook")
    scales = None if type(linear) is nn.Linear else fp8.scales_of(linear, quantize_activations)
    dtype = model_dtype if scales else linear.weight.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        raise LeftAlone(f"the GEMM does not take {dtype}")
    if linear.in_features % 8:
        raise LeftAlone(f"its in_features, {linear.in_features}, is not a multiple of 8")
    has_bias = linear.bias is not None
    return Projection(linear.weight.device, dtype, linear.out_features, linear.in_features, has_bias, scales)


def _check_whole_layer(linear: nn.Module, projection: Projection) -> None:
    hidden = hidden_states(linear, projection.dtype)
    if not projection.supports(linear, hidden):
        raise LeftAlone("its weights are not plain contiguous tensors of the dtypes that the GEMM takes")
    if projection.scales:
        hidden = fp8.lossless_input(linear, hidden)
    tensors = projection.tensors(linear, hidden)
    try:
        _launch(projection.scales, **tensors)
    except AlignmentError as reason:
        raise LeftAlone("its weights are not aligned to 16 bytes: clone them, and patch again") from reason
    try:
        wanted = linear.forward(hidden)
    except ImportError as reason:
        raise LeftAlone(f"its own GEMM, which the check and longer calls need, is missing: {reason}") from reason
    require_same_results([tensors["out"]], [wanted.flatten(0, 1)], projection.dtype)


@cache
def _projecting_class(stock: type[nn.Module], projection: Projection, code: Dependencies) -> type[nn.Module]:
    target = tracing.target(_traced, projection.scales)

    def forward(self: nn.Module, input: Tensor) -> Any:
        is_current = type(self) is new_class and code.are_unchanged() and not is_hooked(self)
        if not (is_current and projection.supports(self, input)):
            return stock.forward(self, input)
        tensors = projection.tensors(self, input)
        if torch.compiler.is_dynamo_compiling():
            tracing.emit(target, tensors, ("out",))
        else:
            _project(projection.scales, tensors)
        return tensors["out"].view(*input.shape[:-1], projection.out_features)

    new_class = subclass(stock, forward=forward)
    return new_class


def _traced(scales: fp8.Scales | None = None) -> Callable[[dict[str, Any]], None]:
    return partial(_project, scales)


def _project(scales: fp8.Scales | None, tensors: dict[str, Any]) -> None:
    """Run the GEMM at any alignment. A compiled graph calls this too, since only real tensors show theirs."""
    try:
        _launch(scales, **tensors)
    except rk.NotServedError:
        if scales is None:
            tensors["out"].copy_(nn.functional.linear(tensors["x"], tensors["weight"], tensors["bias"]))
        else:  # torch has no GEMM for these formats, and a graph has no layer to hand the call back to
            copies = {name: x.clone() for name, x in tensors.items() if x is not None and name != "out"}
            _launch(scales, **tensors | copies)


def _launch(
    scales: fp8.Scales | None, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, **scale_tensors: Any
) -> None:
    op = _prepared(weight.device, x.dtype, weight.shape, bias is not None, scales)
    operands = fp8.operands(scales, x, **scale_tensors) if scales else {"x": x}
    op.execute(weight=weight, bias=bias, out=out, **operands)


@cache
def _prepared(
    device: torch.device, dtype: torch.dtype, shape: torch.Size, bias: bool, scales: fp8.Scales | None
) -> rk.ProjectionForward:
    """The op for this weight. It is kept for good, as a captured graph may outlive its patch."""
    formats: dict[str, Any] = {"weight_format": scales.weight_format, "x_format": scales.x_format} if scales else {}
    op = rk.ProjectionForward(in_features=shape[1], out_features=shape[0], bias=bias, dtype=dtype, **formats)
    return op.prepare(device)
