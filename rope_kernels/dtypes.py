"""The torch names of the storage types."""

import torch

from rope_kernels.spec import DType

STORAGE_TYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
