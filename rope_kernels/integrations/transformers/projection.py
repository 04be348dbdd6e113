"""A linear layer by `ProjectionForward`, in calls with few enough tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false

import rope_kernels as rk
from rope_kernels.checks.errors import AlignmentError
from rope_kernels.integrations.dependencies import Dependencies, dependencies_of
from rope_kernels.integrations.guards import is_hooked, is_inference, is_intercepted, is_plain
from rope_kernels.integrations.transformers.probing import LeftAlone, hidden_states, probing, require_same_results
from rope_kernels.integrations.transformers.rewiring import Swap, subclass
from rope_kernels.runtime import tracing

# Above this, cuBLAS is the faster for weights that are not known to be constant.
MAX_TOKENS = 32


@dataclass(frozen=True)
class Projection:
    """What a linear layer was checked for."""

    device: torch.device
    dtype: torch.dtype
    out_features: int
    in_features: int
    has_bias: bool

    def supports(self, linear: Any, x: Any) -> bool:
        """Whether the GEMM can take this call, as far as torch.compile can see, which leaves out alignment."""
        weight, bias = linear.weight, linear.bias
        return (
            is_inference(linear, self.device)
            and not is_intercepted()
            and self._is_dense(x)
            and tuple(x.shape[-1:]) == (self.in_features,)
            and guard_or_false(x.numel() // self.in_features <= MAX_TOKENS)  # the count may depend on data
            and self._is_dense(weight)
            and tuple(weight.shape) == (self.out_features, self.in_features)
            and (self._is_dense(bias) and tuple(bias.shape) == (self.out_features,) if self.has_bias else bias is None)
        )

    def _is_dense(self, x: Any) -> bool:
        is_strided = is_plain(x) and x.layout == torch.strided and not x.is_nested
        return is_strided and x.device == self.device and x.dtype == self.dtype and x.is_contiguous()


def plan_projection(linear: nn.Module) -> Swap:
    """The swap of a linear layer."""
    if type(linear) is not nn.Linear:
        raise LeftAlone(f"its class, {type(linear).__module__}.{type(linear).__name__}, is not nn.Linear itself")
    with probing(linear):
        projection = _projection_of(linear)
        hidden = hidden_states(linear, projection.dtype)
        if not projection.supports(linear, hidden):
            raise LeftAlone("its weights are not plain contiguous tensors of one dtype")
        tensors = _tensors(linear, hidden)
        try:
            _launch(**tensors)
        except AlignmentError as reason:
            raise LeftAlone("its weights are not aligned to 16 bytes: clone them, and patch again") from reason
        require_same_results([tensors["out"]], [linear.forward(hidden).flatten(0, 1)], projection.dtype)
    code = dependencies_of(nn.Linear, "forward")
    return Swap(_projecting_class(projection, code), f"a GEMM for up to {MAX_TOKENS} tokens")


def _projection_of(linear: nn.Linear) -> Projection:
    weight = linear.weight
    if is_hooked(linear):
        raise LeftAlone("it has a hook")
    if weight.dtype not in (torch.bfloat16, torch.float16):
        raise LeftAlone(f"the GEMM does not take {weight.dtype}")
    if linear.in_features % 8:
        raise LeftAlone(f"its in_features, {linear.in_features}, is not a multiple of 8")
    return Projection(weight.device, weight.dtype, linear.out_features, linear.in_features, linear.bias is not None)


@cache
def _projecting_class(projection: Projection, code: Dependencies) -> type[nn.Module]:
    target = tracing.target(_traced)

    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        is_current = type(self) is new_class and code.are_unchanged() and not is_hooked(self)
        if not (is_current and projection.supports(self, input)):
            return nn.Linear.forward(self, input)
        tensors = _tensors(self, input)
        if torch.compiler.is_dynamo_compiling():
            tracing.emit(target, tensors, ("out",))
        else:
            _project(tensors)
        out: Tensor = tensors["out"].view(*input.shape[:-1], projection.out_features)
        return out

    new_class = subclass(nn.Linear, forward=forward)
    return new_class


def _tensors(linear: nn.Linear, x: Tensor) -> dict[str, Any]:
    rows, weight = x.view(-1, x.shape[-1]), linear.weight
    return {"x": rows, "weight": weight, "bias": linear.bias, "out": rows.new_empty(rows.shape[0], weight.shape[0])}


def _traced() -> Callable[[dict[str, Any]], None]:
    return _project


def _project(tensors: dict[str, Any]) -> None:
    """Run the GEMM, or else torch's. A compiled graph calls this too, since only real tensors show their alignment."""
    try:
        _launch(**tensors)
    except rk.NotServedError:
        tensors["out"].copy_(nn.functional.linear(tensors["x"], tensors["weight"], tensors["bias"]))


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    _prepared(weight.device, weight.dtype, weight.shape, bias is not None).execute(x, weight, bias=bias, out=out)


@cache
def _prepared(device: torch.device, dtype: torch.dtype, shape: torch.Size, bias: bool) -> rk.ProjectionForward:
    """The op for this weight. It is kept for good, as a captured graph may outlive its patch."""
    return rk.ProjectionForward(in_features=shape[1], out_features=shape[0], bias=bias, dtype=dtype).prepare(device)
