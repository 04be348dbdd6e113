"""At which numbers of tokens our code is the faster. Nothing is timed, so every start agrees."""

from collections.abc import Iterable
from typing import Literal

import torch

from rope_kernels.integrations.engines import settings
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import Gemm
from rope_kernels.ops.projection.spec import MAX_TOKENS

Epilogue = Literal["plain", "gate", "prologue"]

TIMED_GPUS = H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
# Up to here our norm gains beside any GEMM, even with no quantizer.
NORM_LIMIT = 64
# Where the user asks for projections on a GPU that we have not timed.
UNTIMED_LIMIT = 16
# From this many products in its QKV projection, a layer takes the GPU a millisecond, which hides the host's work.
GPU_BOUND_PRODUCTS = 5 * 10**10


def timed_gpu(device: torch.device) -> str | None:
    """The GPU's name, or None if we have not timed it and the user asks for projections. Otherwise it raises."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if gpu in TIMED_GPUS:
        return gpu
    if settings.asks_for_projections():
        return None
    raise Unsupported(f"it has not been timed on {gpu}: {settings.ENABLE}=projections asks for projections and norms")


def token_limit(gemm: Gemm, device: torch.device, epilogue: Epilogue) -> int:
    """The most tokens at which a projection beats the engine's GEMM on this GPU. Raises if none should run."""
    if (gpu := timed_gpu(device)) is None:
        return UNTIMED_LIMIT
    rows, columns = gemm.rows, gemm.columns
    if limit := timed_limit(gpu, rows, columns, epilogue, gemm.weight_format is not None):
        return min(limit, MAX_TOKENS) if gemm.weight_format == "fp8_block" else limit
    raise Unsupported(f"a projection of {columns} to {rows} features gains nothing on {gpu}")


def timed_limit(gpu: str, rows: int, columns: int, epilogue: Epilogue, is_fp8: bool) -> int:
    """The token limit for a shape: a fit to `benchmark.shapes`, at the counts where the tiling changes.

    An H200's memory is faster and its SMs are not, so shapes stop gaining sooner there.
    """
    is_h200 = gpu == H200
    if epilogue == "prologue":
        return 64 if rows <= 6144 and columns >= (4096 if is_h200 and not is_fp8 else 2048) else 32
    if epilogue == "gate" and is_fp8:  # a block has a whole group of gate and of up, so a narrow MLP has too few
        return 64 if (13824 <= rows <= 32768 if is_h200 else rows >= 8192) else 32
    if epilogue == "gate":
        return 128 if columns >= 1536 else 64
    return (_plain_fp8_limit if is_fp8 else _plain_limit)(rows, columns, is_h200)


def takes_16_bits(rows: int, columns: int) -> bool:
    """Whether widening an FP8 weight beats a quantizer's launch, during which a larger one would start to load."""
    return rows * columns <= 5e6


def gpu_bound_tokens(qkv_weights: int, weights: Iterable[torch.Tensor] = ()) -> int:
    """The fewest tokens at which an attention layer with no graph gains by its fused launch, despite the host time.

    Args:
        weights: Those of an eager layer. In FP8 the GPU is done sooner, and the host has more to launch.
    """
    return GPU_BOUND_PRODUCTS * (2 if any(weight.element_size() == 1 for weight in weights) else 1) // qkv_weights


def _plain_limit(rows: int, columns: int, is_h200: bool) -> int:
    if rows >= 4096 and 1024 <= columns <= 2048:  # many blocks, each with little to read
        return 0 if is_h200 or columns < 1536 else 8
    if not is_h200:
        return 128 if columns >= 12288 else 64 if columns >= 6912 or rows < 2048 else 32
    if columns >= 10240:
        return 128 if columns >= 12288 and rows <= 4096 else 64
    if rows > 4096 and 4096 < columns < 7168:
        return 16
    return 64 if rows <= 2112 and columns <= 8192 else 32


def _plain_fp8_limit(rows: int, columns: int, is_h200: bool) -> int:
    weights = rows * columns
    if weights >= 45e6:
        return 64 if is_h200 and rows > 4096 else 128
    if is_h200 and 5e6 < weights <= 20e6:
        return 0
    return 64 if weights < 4e6 else 32
