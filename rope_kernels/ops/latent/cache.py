"""The latent cache as a tensor: its formats, its checks and its allocation."""

from typing import Literal, get_args

import torch

from rope_kernels.checks.options import integer, one_of
from rope_kernels.checks.tensors import RowPages, TensorSpec
from rope_kernels.dtypes import FLOAT_DTYPES, TORCH_TYPES
from rope_kernels.ops.latent.spec import PACKED_ROWS, PACKED_VECTOR, LatentSpec
from rope_kernels.ops.pages import FP8_STORAGE, WholePages
from rope_kernels.quantization.formats import StaticFP8
from rope_kernels.spec import DType
from rope_kernels.tiling import ceil_div

PackedFormat = Literal["v3.2", "v4", "v4.1", "v4.1-fp4"]
CacheFormat = StaticFP8 | PackedFormat | None


def latent_cache(
    pages: int,
    page_size: int,
    *,
    cache_format: CacheFormat = None,
    width: int = 576,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | int = "cuda",
) -> torch.Tensor:
    """A zeroed cache for `LatentRoPEForward`.

    Args:
        pages: Pages.
        page_size: Tokens in a page.
        cache_format: The op's. A `"v4"` page starts on a multiple of 576 bytes, as FlashMLA needs.
        width: `latent_dim + rotary_dim`. A packed format has its own, but with 512 a `"v3.2"` row has no `k_pe`.
        dtype: The op's, which an unquantized cache has.
        device: Where it is.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: A size is not positive, or the format is unknown.

    Examples:
        >>> cache = rk.latent_cache(10, 64, cache_format="v4", device="cpu")
        >>> cache.shape, cache.stride(), cache.dtype
        (torch.Size([10, 64, 584]), (37440, 584, 1), torch.uint8)
    """
    shape = integer("pages", pages), integer("page_size", page_size)
    width, dtype = integer("width", width), one_of("dtype", dtype, FLOAT_DTYPES)
    cache_format = checked_cache_format(cache_format)
    if not isinstance(cache_format, str):
        return torch.zeros(*shape, width, dtype=torch.float8_e4m3fn if cache_format else dtype, device=device)
    row = PACKED_ROWS[cache_format]
    if cache_format == "v3.2" and width == row.latent_dim:
        row = row.without_k_pe()
    page_stride = ceil_div(shape[1] * row.width, row.pitch) * row.pitch
    padded = torch.zeros(shape[0], page_stride, dtype=torch.uint8, device=device)
    return padded.as_strided((*shape, row.width), (page_stride, row.width, 1))


def checked_cache_format(cache_format: CacheFormat) -> CacheFormat:
    choices: list[CacheFormat] = [None, StaticFP8(), *get_args(PackedFormat)]
    return one_of("cache_format", cache_format, choices)


def cache_spec(spec: LatentSpec) -> TensorSpec:
    if row := spec.packed:
        kind, hint = (WholePages, "latent_cache() makes one.") if row.scales_last else (RowPages, "")
        return kind(FP8_STORAGE[::-1], row.width, vector=PACKED_VECTOR, option="cache_format", hint=hint).output()
    width, is_fp8 = spec.latent_dim + spec.rotation.rotary_dim, spec.cache is DType.FP8
    dtype, narrowing = (FP8_STORAGE, spec.dtype.itemsize) if is_fp8 else (TORCH_TYPES[spec.dtype], 1)
    return RowPages(dtype, width, vector=spec.row_vector, narrowing=narrowing, option="cache_format").output()
