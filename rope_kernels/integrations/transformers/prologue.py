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

import rope_kernels as rk
from rope_kernels.integrations.transformers import static_cache
from rope_kernels.integrations.transformers.angles import Angles, Layout
from rope_kernels.integrations.transformers.rewiring import Method, can_skip, is_inference, rewire, subclass

ROTARY_FUNCTION = "apply_rotary_pos_emb"


class Norm(NamedTuple):
    name: str
    checked_class: type[nn.Module]
    weight_dtype: torch.dtype | None


@dataclass(frozen=True)
class Prologue:
    """What a layer was checked for, and the ops that serve it. `norms` holds those of Q and K, or none."""

    device: torch.device
    dtype: torch.dtype
    layout: Layout
    head_axis: int
    norms: tuple[Norm, ...]
    op: rk.FusedRoPEForward
    caching_op: rk.FusedRoPEForward | None
    cache_argument: str | None

    def supports(self, layer: nn.Module, hidden: Any, angles: Any) -> bool:
        return (
            isinstance(angles, Angles)
            and isinstance(hidden, Tensor)
            and is_inference(layer, self.device)
            and angles.layout == self.layout
            and angles.tokens == tuple(hidden.shape[:-1])
            and hidden.device == angles.table.device == self.device
            and hidden.dtype == self.dtype
            and all(_is_unchanged(getattr(layer, norm.name), norm) for norm in self.norms)
        )


class FusedCall:
    """One call of one layer. It stands in for cos, sin and the cache."""

    def __init__(self, prologue: Prologue, layer: nn.Module, angles: Angles, cache: Any) -> None:
        self._prologue, self._angles, self._cache = prologue, angles, cache
        self._weights = [getattr(layer, norm.name).weight for norm in prologue.norms if norm.weight_dtype]
        self._pending: tuple[Tensor, ...] = ()
        self._rotated_k: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        _require_checked_path(self._rotated_k is None)
        axis = self._prologue.head_axis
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
        if op is None or not static_cache.can_write(layer, k):
            self._launch(self._prologue.op)
            return self._cache.update(k, v, layer_idx, *args, **kwargs)
        self._launch(
            op,
            v=v.transpose(1, 2).flatten(0, 1),
            k_cache=layer.keys.transpose(1, 2),
            v_cache=layer.values.transpose(1, 2),
            slots=static_cache.take_slots(self._cache, layer, k, self._angles.reservations),
        )
        return layer.keys, layer.values

    def finish(self) -> None:
        norms_lost = self._rotated_k is None and len(self._prologue.norms) > 0
        _require_checked_path(not self._pending and not norms_lost)

    def _launch(self, op: rk.FusedRoPEForward, **cache_arguments: Any) -> None:
        q, k, q_out, k_out = (x.flatten(0, 1) for x in self._pending)
        q_weight, k_weight = self._weights or (None, None)
        self._pending = ()
        op.execute(
            q,
            k,
            q_out=q_out,
            k_out=k_out,
            q_weight=q_weight,
            k_weight=k_weight,
            positions=self._angles.positions,
            cos_sin=self._angles.table,
            **cache_arguments,
        )


def parameter_names(forward: Method) -> tuple[str, ...]:
    """Those after `self` that can be given by position or by name."""
    parameters = inspect.signature(forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)[1:]


def fused_forward(stock: Method, prologue: Prologue) -> Method:
    """It needs the `_skip_norm` of `fused_class`."""
    names = parameter_names(stock)
    skipped = {norm.name: "_skip_norm" for norm in prologue.norms}
    rewired = rewire(stock, scope={ROTARY_FUNCTION: _rotate}, renamed=skipped)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names[: len(args)], args, strict=True), **kwargs)
        angles: Any = arguments.get("position_embeddings")
        if not prologue.supports(self, arguments.get(names[0]), angles):
            return stock(self, *args, **kwargs)
        name = prologue.cache_argument
        if name and static_cache.is_plain(arguments.get(name)):
            call = arguments[name] = FusedCall(prologue, self, angles, arguments[name])
        else:
            call = FusedCall(prologue, self, angles, None)
        arguments["position_embeddings"] = (call, call)
        result = rewired(self, **arguments)
        call.finish()
        return result

    return forward


@cache
def fused_class(stock: type[nn.Module], prologue: Prologue) -> type[nn.Module]:
    return subclass(stock, forward=fused_forward(stock.forward, prologue), _skip_norm=_skip_norm)


def _require_checked_path(followed: bool) -> None:
    if not followed:
        raise RuntimeError(
            "a patched attention layer left the path that patch() checked: call patch() again if its settings have "
            "changed, or else pass qk_norm=False and cache_write=False"
        )


def _is_unchanged(module: Any, norm: Norm) -> bool:
    return can_skip(module, norm.checked_class) and (not norm.weight_dtype or module.weight.dtype == norm.weight_dtype)


def _rotate(q: Tensor, k: Tensor, cos: FusedCall, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return cos.rotate(q, k)


def _skip_norm(_layer: nn.Module, x: Tensor) -> Tensor:
    return x
