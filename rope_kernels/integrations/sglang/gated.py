"""The layers whose Q lies side by side with its gate. One method of each does all the steps, and we stand in for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from rope_kernels.integrations.engines.deferred import split_gated
from rope_kernels.integrations.engines.proxy import LayerProxy
from rope_kernels.integrations.sglang.releases import MODELS


class GateMethod(NamedTuple):
    """The method that returns Q, K, V and the gate.

    Attributes:
        defer: Our stand-in. It gets the layer and its QKV projection before the method's own arguments.
        run: Calls the method on the layer, the projection's result and the positions.
        keeps_table: The method reads the table of angles itself, and so never has it cast.
    """

    name: str
    defer: Callable[..., Any]
    run: Callable[[Any, Tensor, Tensor], Any]
    keeps_table: bool


def _defer_qwen3_5(layer: Any, qkv_proj: Any, positions: Tensor, hidden_states: Any) -> Any:
    return _defer_qwen3_next(layer, qkv_proj, positions, qkv_proj(hidden_states)[0])


def _run_qwen3_5(layer: Any, product: Tensor, positions: Tensor) -> Any:
    proxy = LayerProxy(layer, {"qkv_proj": lambda product: (product, None)})
    return type(layer).forward_prepare_cuda_fused(proxy, positions, product)


def _defer_qwen3_next(layer: Any, qkv_proj: Any, positions: Tensor, qkv: Any) -> Any:
    return split_gated(layer, qkv, positions, qkv.dtype)


def _run_qwen3_next(layer: Any, product: Tensor, positions: Tensor) -> Any:
    return layer.forward_prepare_native(positions, product)


GATED = {
    f"{MODELS}.qwen3_5.Qwen3_5AttentionDecoderLayer": GateMethod(
        "forward_prepare_cuda_fused", _defer_qwen3_5, _run_qwen3_5, keeps_table=True
    ),
    f"{MODELS}.qwen3_next.Qwen3HybridAttentionDecoderLayer": GateMethod(
        "forward_prepare_native", _defer_qwen3_next, _run_qwen3_next, keeps_table=False
    ),
}
