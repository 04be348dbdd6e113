"""Builds cosine and sine tables, one copy for all the ops on a device that need it."""

import threading
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rope_kernels.runtime.devices import is_capturing
from rope_kernels.tables.frequencies import Frequencies, pair_frequencies, table_amplitude

# Angles are formed in FP32, which holds every position up to here exactly.
MAX_POSITIONS = 2**24
ANGLES_PER_STEP = 2**20

_lock = threading.Lock()
_tables: "WeakValueDictionary[object, torch.Tensor]" = WeakValueDictionary()
_checksums = WeakTensorKeyDictionary()


def cos_sin_table(
    frequencies: Frequencies, rotary_dim: int, max_positions: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The shared table, `[max_positions, rotary_dim]`: cosines, then sines. It is freed with its last holder."""
    key = (frequencies, rotary_dim, max_positions, dtype, device)
    with _lock:
        table = _tables.get(key)
        if table is None or not _is_whole(table, (max_positions, rotary_dim), dtype, device):
            table = _allocate(max_positions, rotary_dim, dtype, device)
            _checksums[table] = _fill(table, frequencies)
            _tables[key] = table
        elif not (table.is_meta or is_capturing(device)) and _checksum(table) != _checksums[table]:  # it was wiped
            _fill(table, frequencies)
        return table


def refill(table: torch.Tensor, frequencies: Frequencies, shape: tuple[int, int], dtype: torch.dtype) -> None:
    if is_capturing(table.device):
        raise RuntimeError("refill_table() cannot run during a CUDA graph capture: call it before or after")
    if not _is_whole(table, shape, dtype, table.device):
        raise RuntimeError("the op's table has been freed or reshaped, so it cannot be refilled: construct another op")
    with _lock:
        _fill(table, frequencies)


def _is_whole(table: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> bool:
    needed = table.storage_offset() * dtype.itemsize + table.nbytes
    as_built = (table.shape, table.dtype, table.device) == (shape, dtype, device) and table.is_contiguous()
    return as_built and table.untyped_storage().nbytes() >= needed


def _checksum(table: torch.Tensor) -> int:
    """The sum of a table's bits. It wraps round, since a wider sum would copy the table."""
    return int(table.view(torch.int32).sum(dtype=torch.int32)) % 2**32


def _allocate(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if is_capturing(device):
        raise RuntimeError("prepare() cannot build a table during a CUDA graph capture: call it before the capture")
    try:
        with torch.inference_mode(False):
            return torch.empty(rows, columns, dtype=dtype, device=device)
    except RuntimeError as error:
        raise RuntimeError(
            f"a table of max_positions={rows} by {columns} needs {rows * columns * dtype.itemsize / 2**30:.1f} GiB, "
            f"which {device} cannot allocate"
        ) from error


def _fill(table: torch.Tensor, frequencies: Frequencies) -> int:
    """Fill the table and return its checksum. The CPU computes it, for the same bits everywhere, a part at a time."""
    rows, rotary_dim = table.shape
    per_pair, amplitude = pair_frequencies(frequencies, rotary_dim, rows), table_amplitude(frequencies)
    step, checksum = max(1, ANGLES_PER_STEP // len(per_pair)), 0
    for start in range(0, rows, step):
        positions = torch.arange(start, min(start + step, rows), device="cpu").float()
        angles = positions[:, None] * per_pair
        part = (torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude).to(table.dtype)
        table[start : start + step].copy_(part)  # it blocks, so the table is complete for every stream
        checksum += _checksum(part)
    return checksum % 2**32
