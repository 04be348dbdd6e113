"""At which numbers of tokens our code is the faster. Nothing is timed, so every start agrees."""

from typing import Literal

import torch

from rope_kernels.integrations.engines import settings
from rope_kernels.integrations.engines.fallbacks import Unsupported
from rope_kernels.integrations.engines.gemms import Gemm

Epilogue = Literal["plain", "gate", "prologue"]

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
# Up to here our norm gains beside any GEMM, even with no quantizer.
NORM_LIMIT = 64
# Where the user asks for projections on a GPU that we have not timed.
UNTIMED_LIMIT = 16
# Up to this many FP8 weights, converting them for a 16-bit `x` takes no longer than a quantizer's launch.
MAX_WIDENED_WEIGHTS = 20 * 10**6
# From this many products in its QKV projection, a layer takes the GPU a millisecond, which hides the host's work.
GPU_BOUND_PRODUCTS = 5 * 10**10


def timed_gpu(device: torch.device) -> str | None:
    """The GPU's name, or None if we have not timed it and the user asks for projections. Otherwise it raises."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if gpu in (H100, H200):
        return gpu
    if "projections" in settings.names_in(settings.ENABLE):
        return None
    raise Unsupported(f"it has not been timed on {gpu}: {settings.ENABLE}=projections asks for projections and norms")


def token_limit(gemm: Gemm, device: torch.device, epilogue: Epilogue) -> int:
    """The most tokens at which a projection beats the engine's GEMM on this GPU. Raises if none should run."""
    if (gpu := timed_gpu(device)) is None:
        return UNTIMED_LIMIT
    rows, columns = gemm.rows, gemm.columns
    if limit := timed_limit(gpu, rows, columns, epilogue):
        return limit
    raise Unsupported(f"a projection of {columns} to {rows} features gains nothing on {gpu}")


def timed_limit(gpu: str, rows: int, columns: int, epilogue: Epilogue) -> int:
    """The token limit for a shape: a fit to `benchmark.shapes`, at the counts where the tiling changes."""
    limit = {"plain": _plain_limit, "gate": _gate_limit, "prologue": _prologue_limit}[epilogue](rows, columns)
    return min(limit, _h200_limit(rows, columns, epilogue)) if gpu == H200 else limit


def gpu_bound_tokens(qkv_weights: int) -> int:
    """The fewest tokens at which an eager attention layer gains by its fused launch, despite the host time."""
    return GPU_BOUND_PRODUCTS // qkv_weights


def _plain_limit(rows: int, columns: int) -> int:
    if rows < 2048 and columns > max(3072, 6 * rows):  # too few blocks, where cuBLAS splits the columns
        return 0
    if rows >= 4096 and columns < 1536:  # many blocks, each with little to read
        return 8
    is_small, fills_one_wave = rows <= 1152 and columns <= 3072, 2880 <= rows <= 5120 and columns >= 4096
    return 32 if is_small or fills_one_wave else 16


def _gate_limit(rows: int, columns: int) -> int:
    return 8 if rows >= 8192 and columns < 1536 else 32


def _prologue_limit(rows: int, columns: int) -> int:
    if rows > 7680:  # clusters need a second wave, so a plain projection and a launch are the faster
        return 0
    return 32 if (rows <= 4096 and columns <= 1536) or 5120 < rows <= 6144 else 16


def _h200_limit(rows: int, columns: int, epilogue: Epilogue) -> int:
    """The token limit on an H200. Its memory is faster and its SMs are not, so shapes stop gaining sooner."""
    if epilogue == "prologue":
        return 16 if columns <= 4096 or rows > 4096 else 8
    outputs = rows // 2 if epilogue == "gate" else rows
    if min(outputs, columns) >= 7168 or (rows < 2048 and columns > 6144) or (rows > 12288 and columns < 1536):
        return 0
    return 16 if columns <= 8192 and outputs <= (6144 if epilogue == "gate" else 3840) else 8
