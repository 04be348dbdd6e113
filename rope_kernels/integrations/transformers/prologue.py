"""An attention layer's QK-norm, RoPE and cache write as one launch.

The layer's own `forward` runs. Its norms pass Q and K through, its rotary function notes them and returns empty
results, and the launch fills those as soon as V is known: at `cache.update`, or at once without a static cache.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rope_kernels.integrations.dependencies import Dependencies
from rope_kernels.integrations.guards import CheckedModule, is_inference, is_intercepted, is_plain
from rope_kernels.integrations.transformers import static_cache
from rope_kernels.integrations.transformers.angles import Angles, Layout
from rope_kernels.integrations.transformers.fused_op import FusedOp
from rope_kernels.integrations.transformers.rewiring import Method, global_of, rewire, subclass

ROTARY_FUNCTION = "apply_rotary_pos_emb"


class Norm(NamedTuple):
    """A norm of Q or K that the launch stands in for."""

    name: str
    checked: CheckedModule
    weight_dtype: torch.dtype | None


@dataclass(frozen=True)
class Prologue:
    """What a layer was checked for, and the ops that serve it. `norms` holds those of Q and K, or none."""

    code: Dependencies
    device: torch.device
    dtype: torch.dtype
    layout: Layout
    head_axis: int
    heads: tuple[int, ...]  # the count and the width of Q's, then of K's
    norms: tuple[Norm, ...]
    op: FusedOp
    caching_op: FusedOp | None
    cache_argument: str | None

    def supports(self, layer: nn.Module, hidden: Any, angles: Any) -> bool:
        """Whether the launch can stand in for the layer's own steps in this call."""
        return (
            isinstance(angles, Angles)
            and is_plain(hidden)
            and is_inference(layer, self.device)
            and not is_intercepted()
            and angles.has_table(self.layout)
            and angles.tokens == tuple(hidden.shape[:-1])
            and hidden.device == angles.table.device == self.device
            and hidden.dtype == self.dtype
        )

    def norm_weights(self, layer: nn.Module) -> list[Any] | None:
        """The weights of the layer's norms, or `None` if the norms themselves must run."""
        weights = []
        for name, checked, dtype in self.norms:
            norm: Any = layer._modules.get(name)
            if not checked.matches(norm):
                return None
            if dtype is not None:
                weights.append(weight := norm.weight)
                if not (self.can_read(weight, dtype) and weight.is_contiguous()):
                    return None
        return weights

    def can_read(self, x: Any, dtype: torch.dtype) -> bool:
        return is_plain(x) and x.dtype == dtype and x.device == self.device


class FusedCall:
    """One call of one layer. It stands in for cos, sin and the cache."""

    def __init__(self, prologue: Prologue, layer: nn.Module, weights: list[Any], angles: Angles, cache: Any) -> None:
        self._prologue, self._layer, self._weights, self._angles, self._cache = prologue, layer, weights, angles, cache
        self._pending: tuple[Tensor, ...] = ()
        self._has_rotated = False
        self._rotated_k: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def rotate(self, stock: Method, q: Tensor, k: Tensor, args: Any, kwargs: Any) -> Any:
        """Return the tensors that the launch will fill, or run the stock steps on a Q or K that it cannot take."""
        _require_checked_path(not self._has_rotated)
        self._has_rotated = True
        prologue, axis = self._prologue, self._prologue.head_axis
        # Only now do they show what an adapter, a hook or a weight's subclass has made of them.
        is_readable = prologue.can_read(q, prologue.dtype) and prologue.can_read(k, prologue.dtype)
        if not (is_readable and (q.shape[axis], q.shape[3], k.shape[axis], k.shape[3]) == prologue.heads):
            if prologue.norms:
                q, k = (getattr(self._layer, norm.name)(x) for norm, x in zip(prologue.norms, (q, k), strict=True))
            return stock(q, k, *self._angles, *args, **kwargs)
        q, k = q.transpose(axis, 2), k.transpose(axis, 2)
        # New tensors, since a hook on a projection may have kept its output.
        q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
        self._pending = (q, k, q_out, k_out)
        if self._cache is None:
            self._launch(self._prologue.op)
        self._rotated_k = k_out.transpose(axis, 2)
        return q_out.transpose(axis, 2), self._rotated_k

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._rotated_k is None:
            return self._cache.update(k, v, layer_idx, *args, **kwargs)
        _require_checked_path(k is self._rotated_k and len(self._pending) > 0)
        layer, op = self._cache.layers[layer_idx], self._prologue.caching_op
        if op is None or not (self._prologue.can_read(v, k.dtype) and static_cache.can_write(layer, k)):
            self._launch(self._prologue.op)
            return self._cache.update(k, v, layer_idx, *args, **kwargs)
        self._launch(
            op,
            v.transpose(1, 2).flatten(0, 1),
            layer.keys.transpose(1, 2),
            layer.values.transpose(1, 2),
            static_cache.take_slots(self._cache, layer, k, self._angles.reservations),
        )
        return layer.keys, layer.values

    def finish(self) -> None:
        norms_lost = not self._has_rotated and len(self._prologue.norms) > 0
        _require_checked_path(not self._pending and not norms_lost)

    def _launch(self, op: FusedOp, v: Any = None, k_cache: Any = None, v_cache: Any = None, slots: Any = None) -> None:
        q, k, q_out, k_out = (x.flatten(0, 1) for x in self._pending)
        q_weight, k_weight = self._weights or (None, None)
        self._pending, angles = (), self._angles
        tensors = {
            "q": q, "k": k, "v": v, "positions": angles.positions, "cos_sin": angles.table, "q_out": q_out,
            "k_out": k_out, "q_weight": q_weight, "k_weight": k_weight, "k_cache": k_cache, "v_cache": v_cache,
            "slots": slots,
        }  # fmt: skip
        op.launch(tensors)


def parameter_names(forward: Method) -> tuple[str, ...]:
    """The parameters after `self` that can be given by position or by name."""
    parameters = inspect.signature(forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)[1:]


def fused_forward(stock: Method, prologue: Prologue) -> Method:
    """A `forward` that runs the launch where it can, and else `stock`. It needs the stand-ins of `fused_class`."""
    names, stock_rotate = parameter_names(stock), global_of(stock, ROTARY_FUNCTION)

    def rotate(q: Tensor, k: Tensor, cos: FusedCall, _sin: FusedCall, *args: Any, **kwargs: Any) -> Any:
        return cos.rotate(stock_rotate, q, k, args, kwargs)

    rewired = rewire(stock, scope={ROTARY_FUNCTION: rotate}, renamed=_skipped_norms(prologue))

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        angles: Any = arguments.get("position_embeddings")
        weights = prologue.norm_weights(self) if prologue.supports(self, arguments.get(names[0]), angles) else None
        if weights is None:
            return stock(self, *args, **kwargs)
        name = prologue.cache_argument
        if name and static_cache.only_delegates(arguments.get(name)):
            call = arguments[name] = FusedCall(prologue, self, weights, angles, arguments[name])
        else:
            call = FusedCall(prologue, self, weights, angles, None)
        arguments["position_embeddings"] = (call, call)
        result = rewired(self, **arguments)
        call.finish()
        return result

    return forward


@cache
def fused_class(stock: type[nn.Module], prologue: Prologue) -> type[nn.Module]:
    """The class of layers with this prologue. Equal layers share it, and so can share a compiled graph."""
    fused = fused_forward(stock.forward, prologue)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_current = type(self) is new_class and prologue.code.are_unchanged()
        return (fused if is_current else stock.forward)(self, *args, **kwargs)

    new_class = subclass(stock, forward=forward, **dict.fromkeys(_skipped_norms(prologue).values(), _skip_norm))
    return new_class


def _require_checked_path(followed: bool) -> None:
    if not followed:
        raise RuntimeError(
            "a patched attention layer left the path that patch() checked: call patch() again if its settings have "
            "changed, or else pass qk_norm=False and cache_write=False"
        )


def _skipped_norms(prologue: Prologue) -> dict[str, str]:
    """A stand-in's name for each norm. They differ, since Dynamo cannot rewrite code whose `co_names` repeat."""
    return {norm.name: f"_skip_{norm.name}" for norm in prologue.norms}


def _skip_norm(_layer: nn.Module, x: Tensor) -> Tensor:
    return x
