"""An engine's linear layers as our launches see them: their tensors, their formats and the engine's own GEMM."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import rope_kernels as rk
from rope_kernels.integrations.engines import start_check
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.ops.projection.spec import SCALE_BLOCK, WeightFormat
from rope_kernels.tiling import ceil_div

FP8 = torch.float8_e4m3fn
GROUPS = rk.FP8(SCALE_BLOCK, layout="columns")
# vLLM keeps the scale of a token, or of a dense MLP's group, at 1 / (448 · 512) or more.
VLLM_FLOOR = 1 / 512


class Operand(NamedTuple):
    """A GEMM's input of `[tokens, width]`: 16-bit values, or codes with their scales and their format."""

    values: Tensor
    scale: Tensor | None = None
    format: rk.Format | None = None


class Weights(NamedTuple):
    """A layer's tensors, as the engine holds them now, and the name of its `Gemm`. A torch op can take them all."""

    gemm: str
    weight: Tensor
    bias: Tensor | None
    weight_scale: Tensor | None
    input_scale: Tensor | None

    def operand(self, x: Tensor, x_scale: Tensor | None) -> Operand:
        """An input that has a scale is in the format of the engine's GEMM."""
        return Operand(x) if x_scale is None else Operand(x, x_scale, GEMMS[self.gemm].x_format)

    def new_product(self, x: Operand) -> Tensor:
        gemm = GEMMS[self.gemm]
        return x.values.new_empty(x.values.shape[0], gemm.rows, dtype=gemm.dtype)


@dataclass(frozen=True, eq=False)
class Gemm:
    """What the linear layers of one shape and format share.

    Attributes:
        name: The same at every start, since compiled graphs hold it.
        multiply: The engine's GEMM. It takes `x` in `x_format`.
        scale_name: The layer's attribute that has the weight's scales.
        is_transposed: The engine holds the weight as a `[columns, rows]` view.
    """

    name: str
    rows: int
    columns: int
    dtype: torch.dtype
    multiply: Callable[[Operand, Weights], Tensor]
    weight_format: WeightFormat | None = None
    x_format: rk.Format | None = None
    scale_name: str | None = None
    is_transposed: bool = False
    is_static: bool = False

    def weights(self, layer: Any, bias: Tensor | None) -> Weights:
        weight_scale = getattr(layer, self.scale_name) if self.scale_name else None
        return Weights(self.name, layer.weight, bias, weight_scale, layer.input_scale if self.is_static else None)

    def test_input(self, layer: Any, tokens: int) -> Tensor:
        """Values for a check at start-up. For FP8 they are signs, which every quantizer keeps exactly."""
        x = start_check.noise(tokens, self.columns, like=layer.weight.new_empty(0, dtype=self.dtype))
        if self.x_format is None:
            return x
        return (x.sign() * (layer.input_scale.reshape(()) * 64 if self.is_static else 1)).to(self.dtype)


GEMMS: dict[str, Gemm] = {}


def plain_gemm(layer: Any, device: torch.device) -> Gemm:
    """That of an unquantized layer, or why a projection cannot read its weight."""
    weight = layer.weight
    _check(layer, weight, weight.dtype, device, 8)
    rows, columns = weight.shape
    return _registered(Gemm(f"{weight.dtype} {columns} to {rows}", rows, columns, weight.dtype, _linear))


def fp8_gemm(
    layer: Any,
    device: torch.device,
    dtype: torch.dtype,
    kernel_name: str,
    multiply: Callable[[Operand, Weights], Tensor],
    x_format: rk.Format,
) -> Gemm:
    """That of an FP8 layer, from its tensors as loading has left them. Layers with one `kernel_name` multiply alike."""
    by_block = getattr(x_format, "group", None) is not None
    scale_name = "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
    weight, scale = layer.weight if by_block else layer.weight.T, getattr(layer, scale_name)
    if (weight.dtype, scale.dtype) != (FP8, torch.float32):
        raise Unsupported(f"its weight is {weight.dtype}, with scales of {scale.dtype}")
    _check(layer, weight, dtype, device, SCALE_BLOCK if by_block else 16)
    rows, columns = weight.shape
    if (rows, columns) != _shard_shape(layer) or rows % 16:
        raise Unsupported("its weight is padded, or too narrow for the engine's usual GEMM")
    weight_format = _weight_format(scale, rows, columns, by_block)
    name = f"{kernel_name} {weight_format} {scale_name} {x_format} {dtype} {columns} to {rows}"
    formats = weight_format, x_format, scale_name, not by_block, x_format == rk.StaticFP8()
    return _registered(Gemm(name, rows, columns, dtype, multiply, *formats))


def allocate(
    like: Tensor, width: int, dtype: torch.dtype, quantize: rk.Format | None, input_scale: Tensor | None
) -> tuple[Operand, dict[str, Any]]:
    """An operand with the tokens of `like`, and the arguments by which one of our ops writes it."""
    tokens = like.shape[0]
    out = like.new_empty(tokens, width, dtype=FP8 if quantize else dtype)
    if not isinstance(quantize, rk.FP8):
        scale = input_scale if quantize else None
        return Operand(out, scale, quantize), {"out": out, "scale": scale}
    # With no padding between the columns, which CUTLASS would misread.
    shape, strides = ((tokens, width // quantize.group), (1, tokens)) if quantize.group else ((tokens, 1), (1, 1))
    scales = like.new_empty_strided(shape, strides, dtype=torch.float32)
    return Operand(out, scales, quantize), {"out": out, "scales_out": scales}


def _registered(gemm: Gemm) -> Gemm:
    return GEMMS.setdefault(gemm.name, gemm)


def _linear(x: Operand, weights: Weights) -> Tensor:
    return functional.linear(x.values, weights.weight, weights.bias)


def _shard_shape(layer: Any) -> tuple[int, int]:
    rows = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
    return rows, getattr(layer, "input_size_per_partition", layer.input_size)


def _check(layer: Any, weight: Tensor, dtype: torch.dtype, device: torch.device, multiple: int) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"its {'weight' if dtype == weight.dtype else 'result'} is {dtype}")
    if weight.device.type != device.type or getattr(layer.weight, "_vllm_is_uva_offloaded", False):
        raise Unsupported("its weight is not in the GPU's memory")
    if weight.dim() != 2 or not weight.numel() or weight.stride(1) != 1 or weight.shape[1] % multiple:
        raise Unsupported(f"its weight has shape {list(weight.shape)} and strides {weight.stride()}")
    if not hasattr(layer, "bias"):  # as in SGLang's joined inputs of Kimi's and GLM's linear attention
        raise Unsupported(f"{type(layer).__name__} is no plain linear layer")
    if layer.bias is not None and layer.bias.dtype != dtype:
        raise Unsupported(f"its bias is {layer.bias.dtype}")


def _weight_format(scale: Tensor, rows: int, columns: int, by_block: bool) -> WeightFormat:
    if by_block and scale.shape == (ceil_div(rows, SCALE_BLOCK), columns // SCALE_BLOCK):
        return "fp8_block"
    if not by_block and scale.numel() in (1, rows) and scale.is_contiguous():
        return "fp8_tensor" if scale.numel() == 1 else "fp8_channel"
    raise Unsupported(f"its weight of {[rows, columns]} has scales of {list(scale.shape)}")
