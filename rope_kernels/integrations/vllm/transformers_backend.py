"""The attention layers of models that vLLM runs with transformers' code, such as Llama, Qwen2 and Phi-3.

Their model makes cos and sin once a step, and each layer hands them to its module's `apply_rotary_pos_emb`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from vllm.model_executor.layers.layernorm import RMSNorm

import rope_kernels as rk
from rope_kernels.integrations.engines.deferred import rotated
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.hooks import inherits
from rope_kernels.integrations.engines.proxy import FusedLayer, forward_function, is_host_bound
from rope_kernels.integrations.transformers.angles import (
    Angles,
    Layout,
    Repeat,
    find_layouts,
    random_angles,
    with_table_if_usable,
)
from rope_kernels.integrations.transformers.probing import CPU, LeftAlone, noise, same_formula
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION
from rope_kernels.integrations.transformers.rewiring import stock_class, subclass

ANGLES = "position_embeddings"
# The attribute of a model's rotary embedding that holds how it repeats its angles, and the layouts of its tables.
_PROBED = "rope_kernels_angles"


class FusedAttention(FusedLayer):
    """A transformers attention layer's fusion. It runs only where the angles have a table of the checked layout."""

    layout: Layout

    def run(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        angles = kwargs.get(ANGLES)
        if layer is self.layer or not isinstance(angles, Angles) or angles.layout != self.layout:
            return self.current_function()(self.layer, *args, **kwargs)
        return self.function(layer, *args, **{**kwargs, ANGLES: (angles, angles)})


@dataclass(frozen=True)
class Rotation:
    """How a layer rotates, and the embedding of its `model` that gives it its angles."""

    model: nn.Module
    embedding: nn.Module
    layout: Layout
    is_neox: bool

    def dry_run_options(self, layer: nn.Module) -> dict[str, Any]:
        _, _, *others = inspect.signature(forward_function(layer)).parameters
        angles = random_angles(self.layout, CPU)
        return {"arguments": dict.fromkeys(others) | {ANGLES: (angles, angles)}, "scope": {ROTARY_FUNCTION: _defer}}

    def sample_arguments(self, hidden: Tensor) -> dict[str, Angles]:
        return {ANGLES: random_angles(self.layout, hidden.device, *hidden.shape[:2])}

    def install(self, fusion: Any) -> None:
        """Give the layer and its embedding our code. Neither change alters what an unfused layer computes."""
        fusion.layout, scope = self.layout, fusion.function.__globals__
        for variant in fusion.variants:  # a hook there could edit cos and sin after their table is made
            variant.parts.add(self.model, "rotary_emb", self.embedding)
        repeat, _ = getattr(self.embedding, _PROBED)
        stock: type = stock_class(self.embedding)
        self.embedding.__class__ = _embedding_class(stock, repeat, fusion.host_bound)
        if not hasattr(scope[ROTARY_FUNCTION], "rope_kernels_defers"):
            scope[ROTARY_FUNCTION] = _deferring(scope[ROTARY_FUNCTION])


def find_rotation(config: Any, model: nn.Module, layer: Any) -> Rotation | None:
    """How a transformers layer rotates, or `None` for a layer of vLLM's own."""
    forward = forward_function(layer)
    if ANGLES not in inspect.signature(forward).parameters:
        return None
    owners = [owner for owner in model.modules() if isinstance(getattr(owner, "rotary_emb", None), nn.Module)]
    owners = [owner for owner in owners if any(part is layer for part in owner.modules())]
    if not owners or ROTARY_FUNCTION not in forward.__code__.co_names:
        raise Unsupported(f"it does not rotate by its model's rotary_emb and {ROTARY_FUNCTION}")
    embedding: Any = owners[-1].rotary_emb
    try:
        if not hasattr(embedding, _PROBED):
            setattr(embedding, _PROBED, find_layouts(embedding, config.model_config.dtype))
    except LeftAlone as reason:
        raise Unsupported(f"{stock_class(embedding).__name__}: {reason}") from reason
    _, layouts = getattr(embedding, _PROBED)
    if (layout := layouts.get(getattr(layer, "layer_type", None), layouts.get(None))) is None:
        raise Unsupported("it does not say which of its model's angles it takes")
    return Rotation(
        owners[-1], embedding, layout, _is_neox(forward.__globals__[ROTARY_FUNCTION], layout, layer.attn.head_size)
    )


def is_rms_norm(norm: Any) -> bool:
    """vLLM's norm for these models. It gathers a narrower input from all ranks, which a whole head never is."""
    return type(norm).__name__ == "TPAwareRMSNorm" and inherits(norm, RMSNorm, "forward_native", "forward_cuda")


@cache
def _embedding_class(stock: type[nn.Module], repeat: Repeat, host_bound: range) -> type[nn.Module]:
    """An embedding's class that adds a table, except in the steps whose layers would not read it."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        hidden, (cos, sin) = (*args, *kwargs.values())[0], stock.forward(self, *args, **kwargs)
        if not is_dynamo_compiling() and is_host_bound(hidden, host_bound):
            return cos, sin
        return with_table_if_usable(self, hidden, cos, sin, repeat)

    return subclass(stock, forward=forward)


def _is_neox(function: Callable[..., Any], layout: Layout, head_dim: int) -> bool:
    """Which channels the model's function pairs."""
    angles = random_angles(layout._replace(dtype=torch.float32), CPU, batch=1)
    x = noise(1, 1, len(angles.positions), head_dim)
    theirs, _ = function(x.clone(), x.clone(), *angles)
    for is_neox in (True, False):
        q = x[0, 0].clone()
        rk.rotary_embedding(angles.positions, q, None, head_dim, angles.table, is_neox)
        if same_formula(q[None, None], theirs):
            return is_neox
    raise Unsupported(f"its {ROTARY_FUNCTION} rotates in its own way")


def _deferring(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(q: Any, k: Any, cos: Any, *args: Any, **kwargs: Any) -> Any:
        return (_defer if isinstance(cos, Angles) else theirs)(q, k, cos, *args, **kwargs)

    rotate.rope_kernels_defers = True  # type: ignore[attr-defined]
    return rotate


def _defer(q: Any, k: Any, cos: Angles, sin: Angles) -> tuple[Any, Any]:
    """The rotary function's stand-in. Q and K have their heads before their tokens."""
    return (
        rotated(q.transpose(1, 2), cos.positions, table=cos.table).transpose(1, 2),
        rotated(k.transpose(1, 2), cos.positions, table=cos.table).transpose(1, 2),
    )
