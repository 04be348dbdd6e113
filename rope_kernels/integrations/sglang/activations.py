"""The activation layers that launch a kernel. They keep their types, by which SGLang finds what it can fuse."""

from typing import Any

from torch import Tensor

from rope_kernels.integrations.engines.calls import activate
from rope_kernels.integrations.engines.seams import Seam, instead

GELUS = {"none": "gelu_and_mul", "tanh": "gelu_tanh_and_mul"}


def silu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _gate("silu_and_mul", x)


def gelu_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _gate(GELUS.get(layer.approximate, layer.approximate), x)


def situ_and_mul(layer: Any, x: Tensor) -> Tensor:
    return _gate("situ_and_mul", x, beta=layer.beta, linear_beta=layer.linear_beta)


def relu_squared(layer: Any, x: Tensor) -> Tensor:
    return activate("relu_squared", x, x.new_empty(x.shape))


def _gate(name: str, x: Tensor, **parameters: float | None) -> Tensor:
    return activate(name, x, x.new_empty(*x.shape[:-1], x.shape[-1] // 2), **parameters)


_LAYERS = "sglang.srt.layers.activation"
SEAM = Seam(
    {
        f"{_LAYERS}.SiluAndMul.forward_cuda": instead(silu_and_mul),
        f"{_LAYERS}.GeluAndMul.forward_cuda": instead(gelu_and_mul),
        f"{_LAYERS}.SituAndMul.forward_cuda": instead(situ_and_mul),
        f"{_LAYERS}.ReLU2.forward_cuda": instead(relu_squared),
    },
    sources={
        f"{_LAYERS}.SiluAndMul.forward_cuda": "c93a5ea2",
        f"{_LAYERS}.GeluAndMul.forward_cuda": "6f4e0020",
        f"{_LAYERS}.GeluAndMul._forward_impl": "5bf43aab",
        f"{_LAYERS}.SituAndMul.forward_cuda": "6d24c225",
        f"{_LAYERS}.ReLU2.forward_cuda": "fe64ceb6",
    },
)
