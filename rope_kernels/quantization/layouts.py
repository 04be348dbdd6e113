"""Where each group's scale lies. Shapes have an optional expert axis first, and their sizes may be symbols."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rope_kernels.spec import TILE_ROWS, Index, Quantizer


def codes_dtype(quantizer: Quantizer) -> torch.dtype:
    return torch.uint8 if quantizer.is_fp4 else torch.float8_e4m3fn


def codes_shape(quantizer: Quantizer, values: Sequence[Index]) -> tuple[Index, ...]:
    return (*values[:-1], quantizer.code_bytes(values[-1]))


def scales_dtype(quantizer: Quantizer) -> torch.dtype:
    return torch.int32 if quantizer.layout == "packed" else torch.uint8 if quantizer.has_byte_scales else torch.float32


def are_bytes(scales: object) -> bool:
    """Whether `scales` is a uint8 tensor or view. It may be anything, since it is not checked yet."""
    return getattr(scales, "dtype", None) == torch.uint8


def for_scales(quantizer: Quantizer, scales: object) -> Quantizer:
    return quantizer._replace(as_bytes=True) if quantizer.has_byte_option and are_bytes(scales) else quantizer


def scales_shape(quantizer: Quantizer, values: Sequence[Index]) -> tuple[Index, ...]:
    *experts, rows, width = values
    groups = quantizer.groups(width)
    if quantizer.layout == "tiled":
        return (*experts, _rounded_up(rows, TILE_ROWS), _rounded_up(groups, 4))
    return (*experts, rows, (groups + 3) // 4 if quantizer.layout == "packed" else groups)


def new_scales(quantizer: Quantizer, values: Sequence[int], device: Any, *, zeroed: bool) -> Tensor | None:
    """Allocate the scales of values of that shape. A column starts on 16 bytes, as DeepGEMM wants."""
    if not quantizer.has_scales:
        return None
    shape, dtype = scales_shape(quantizer, values), scales_dtype(quantizer)
    new = torch.zeros if zeroed else torch.empty
    if not quantizer.is_column_major:
        return new(shape, dtype=dtype, device=device)
    *experts, rows, columns = shape
    stride = _rounded_up(rows, 16 // dtype.itemsize)
    # Not a slice of a padded tensor, for which torch.export would guard on whether any row is cut off.
    memory = new(prod(experts) * columns * stride, dtype=dtype, device=device)
    return memory.as_strided([*shape], [columns * stride] * len(experts) + [1, stride])


def write(quantizer: Quantizer, scales: Tensor, stored: Tensor, *, padding: bool) -> None:
    """Write `[..., rows, G]` scales to the first rows of `scales`. With `padding`, zero a tiled layout's other rows."""
    rows = stored.shape[-2]
    if quantizer.layout in ("packed", "tiled"):
        stored = pad(stored, (0, -stored.shape[-1] % 4)).contiguous().unflatten(-1, (-1, 4))
    if quantizer.layout == "tiled":
        if padding:
            scales.zero_()
        tiles, index = _tiles(scales, rows)
        tiles[index] = stored
    else:
        scales[..., :rows, :] = stored.view(torch.int32)[..., 0] if quantizer.layout == "packed" else stored


def read(quantizer: Quantizer, scales: Tensor, values: Sequence[int]) -> Tensor:
    """The `[..., rows, G]` scales of values of that shape."""
    groups = quantizer.groups(values[-1])
    if quantizer.layout == "tiled":
        tiles, index = _tiles(scales.contiguous(), values[-2])
        return tiles[index].flatten(-2)[..., :groups]
    return scales[..., None].view(torch.uint8).flatten(-2)[..., :groups] if quantizer.layout == "packed" else scales


def _tiles(scales: Tensor, rows: int) -> tuple[Tensor, tuple[Any, ...]]:
    """A view of tiled scales, and the index that picks `[..., rows, G / 4, 4]` from it."""
    *experts, padded, columns = scales.shape
    tiles = scales.view(*experts, padded // TILE_ROWS, columns // 4, 32, 4, 4).transpose(-4, -2)
    row, whole = torch.arange(rows, device=scales.device), slice(None)
    return tiles, (..., row // TILE_ROWS, row // 32 % 4, row % 32, whole, whole)


def _rounded_up(size: Index, multiple: int) -> Index:
    return (size + multiple - 1) // multiple * multiple
