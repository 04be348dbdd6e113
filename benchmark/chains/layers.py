"""A layer in each format of its weights."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import rope_kernels as rk
from benchmark.layer.models import MODELS, Model, Weights

FP8 = torch.float8_e4m3fn
GROUPS = rk.FP8(128, layout="columns")
# Each format of the weights, with the one that the engines give `x`.
X_FORMATS: dict[Any, rk.Format | None] = {
    None: None,
    "fp8_block": GROUPS,
    "fp8_channel": rk.FP8(None),
    "fp8_tensor": rk.StaticFP8(),
}
LINEARS = ("qkv", "output", "gate_up", "down")


class Operand(NamedTuple):
    """Values, or codes and their scales."""

    values: Tensor
    scale: Tensor | None = None


@dataclass(frozen=True)
class Layer:
    suite: ClassVar[str] = "chains"
    model: Model
    weight_format: Any
    tokens: tuple[int, ...]

    @property
    def label(self) -> str:
        return f"{self.model.label}, {self.weight_format or 'bf16'}"

    @property
    def weight_bytes(self) -> int:
        model = self.model
        values = model.hidden * (sum(model.widths) + model.widths[0] + 3 * model.intermediate)
        return values * (1 if self.weight_format else 2)

    def weights(self, device: str) -> Any:
        """`Weights`, in which each linear is an `Operand`."""
        weights = self.model.weights(device)
        stored: Any = {name: _stored(self.weight_format, getattr(weights, name)) for name in LINEARS}
        return weights._replace(**stored)


def dequantized(weight_format: str | None, weight: Operand) -> Tensor:
    if weight.scale is None:
        return weight.values.float()
    by_block = weight_format == "fp8_block"
    scale = weight.scale.repeat_interleave(128, 0).repeat_interleave(128, 1) if by_block else weight.scale
    return weight.values.float() * scale


@lru_cache(maxsize=1)
def stack(layer: Layer) -> list[Weights]:
    return [layer.weights("cuda") for _ in range(layer.model.layers)]


def _stored(weight_format: str | None, weight: Tensor) -> Operand:
    if weight_format is None:
        return Operand(weight)
    rows, columns = weight.shape
    height, width = {"fp8_block": (128, 128), "fp8_channel": (1, columns), "fp8_tensor": (rows, columns)}[weight_format]
    blocks = weight.float().view(rows // height, height, columns // width, width)
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    return Operand((blocks / scale).to(FP8).view(rows, columns), scale[:, 0, :, 0].contiguous())


LAYERS = [
    Layer(model, weight_format, (1, 8, 32, 64) if weight_format else (1, 8, 32, 64, 128))
    for model in MODELS
    for weight_format in X_FORMATS
]
