"""Swaps the rotary function alone, in layers whose prologue cannot be fused, such as those of vision towers."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import rope_kernels as rk
from rope_kernels.integrations.dependencies import Dependencies
from rope_kernels.integrations.guards import is_inference, is_intercepted, is_plain
from rope_kernels.integrations.transformers.probing import (
    BATCH,
    TOKENS,
    LeftAlone,
    device_of,
    noise,
    probing,
    require_same_results,
    same_formula,
)
from rope_kernels.integrations.transformers.prologue import ROTARY_FUNCTION
from rope_kernels.integrations.transformers.rewiring import (
    Method,
    Swap,
    dependencies_of_swap,
    global_of,
    names_in,
    rewire,
    subclass,
)

VISION_FUNCTION = "apply_rotary_pos_emb_vision"
HEADS, HEAD_DIM = 3, 32


@dataclass(frozen=True)
class Rotation:
    """A stand-in for a model's rotary function. It runs the kernel in the calls where the two are known to agree."""

    stock: Method
    interleaved: bool
    takes_narrow_angles: bool = False
    takes_fp32_angles: bool = False

    def text(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) in (4, 5) and all(name == "unsqueeze_dim" for name in kwargs):
            q, k, cos, sin, *rest = args
            head_axis = kwargs.get("unsqueeze_dim", rest[0] if rest else 1)
            if self._supports(q, k, cos, sin, head_axis):
                return rk.apply_rotary_pos_emb(q, k, cos, sin, head_axis, interleaved=self.interleaved)
        return self.stock(*args, **kwargs)

    def vision(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """Heads are `[tokens, heads, head_dim]`, with or without a batch of one, and angles `[tokens, width]`."""
        q_rows, k_rows = (x[None] if x.dim() == 3 else x for x in (q, k))
        if self._supports(q_rows, k_rows, cos[None], sin[None], 2):
            q_out, k_out = rk.apply_rotary_pos_emb(
                q_rows, k_rows, cos[None], sin[None], 2, interleaved=self.interleaved
            )
            return q_out.view(q.shape), k_out.view(k.shape)
        return self.stock(q, k, cos, sin)

    def _supports(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, head_axis: int) -> bool:
        if not (is_plain(q) and is_plain(k) and is_plain(cos) and is_plain(sin)):
            return False
        if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or head_axis not in (1, 2):
            return False
        batch, tokens, head_dim = q.shape[0], q.shape[3 - head_axis], q.shape[3]
        return (
            (k.shape[0], k.shape[3 - head_axis], k.shape[3], k.dtype) == (batch, tokens, head_dim, q.dtype)
            and cos.shape[0] in (1, batch)
            and cos.shape[1] == tokens
            and (cos.shape[2] == head_dim or (cos.shape[2] < head_dim and self.takes_narrow_angles))
            and (cos.dtype == q.dtype or (cos.dtype == torch.float32 and self.takes_fp32_angles))
        )


def rotary_function_name(module: nn.Module) -> str | None:
    return next((name for name in names_in(type(module).forward) if name in (ROTARY_FUNCTION, VISION_FUNCTION)), None)


def plan_rotation(layer: nn.Module, name: str, dtype: torch.dtype) -> Swap:
    """The swap of a layer's rotary function, which is the global `name`."""
    stock: type = type(layer)
    with probing(layer):
        device, function = device_of(layer), global_of(type(layer).forward, name)
        rotation = _equal_rotation(function, name)
        for call in _calls(name, HEAD_DIM):
            call = tuple(x.to(device, dtype) if isinstance(x, Tensor) else x for x in call)
            require_same_results(list(_stand_in(rotation, name)(*call)), list(function(*call)), dtype)
        code = dependencies_of_swap(stock, name)
        return Swap(_rotating_class(stock, code, name, rotation, device), "the rotary function")


@cache
def _rotating_class(
    stock: type[nn.Module], code: Dependencies, name: str, rotation: Rotation, device: torch.device
) -> type[nn.Module]:
    rewired = rewire(stock.forward, scope={name: _stand_in(rotation, name)})

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_current = type(self) is new_class and code.are_unchanged()
        is_swapped = is_current and is_inference(self, device) and not is_intercepted()
        return (rewired if is_swapped else stock.forward)(self, *args, **kwargs)

    new_class = subclass(stock, forward=forward)
    return new_class


def _equal_rotation(function: Method, name: str) -> Rotation:
    for interleaved in (False, True):
        ours = _stand_in(Rotation(function, interleaved, takes_narrow_angles=True), name)
        if _agree(ours, function, _calls(name, HEAD_DIM)):
            q, k, cos, sin = _calls(name, HEAD_DIM)[0]
            keeps_dtype = all(x.dtype == torch.bfloat16 for x in function(q.bfloat16(), k.bfloat16(), cos, sin))
            return Rotation(function, interleaved, _agree(ours, function, _calls(name, HEAD_DIM // 2)), keeps_dtype)
    raise LeftAlone(f"its {name} takes other arguments than the kernels, or gives other results")


def _stand_in(rotation: Rotation, name: str) -> Method:
    return rotation.vision if name == VISION_FUNCTION else rotation.text


def _agree(ours: Method, stock: Method, calls: list[tuple[Any, ...]]) -> bool:
    with suppress(RuntimeError, TypeError, ValueError, IndexError):
        return all(same_formula(*pair) for call in calls for pair in zip(ours(*call), stock(*call), strict=True))
    return False


def _calls(name: str, width: int) -> list[tuple[Any, ...]]:
    """Each form of call that a stand-in serves, with no two angles alike."""
    q, k = (noise(BATCH, TOKENS, HEADS, HEAD_DIM, seed=seed) for seed in (0, 1))
    cos, sin = (noise(BATCH, TOKENS, width, seed=seed) for seed in (2, 3))
    if name == VISION_FUNCTION:
        return [(q[0], k[0], cos[0], sin[0]), (q[:1], k[:1], cos[0], sin[0])]
    return [(q.transpose(1, 2), k.transpose(1, 2), cos, sin), (q, k, cos, sin, 2)]
