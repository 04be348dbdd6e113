"""The torch names of the storage types."""

import torch

from rope_kernels.spec import DType

STORAGE_TYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}
TORCH_TYPES = {storage: dtype for dtype, storage in STORAGE_TYPES.items()}
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INDEX_DTYPES = (torch.int32, torch.int64)
