"""Builds cosine and sine tables, one copy for all the ops on a device that need it."""

import threading
from weakref import WeakValueDictionary

import torch

from rope_kernels.devices import is_capturing
from rope_kernels.tables.frequencies import Frequencies, pair_frequencies, table_amplitude

# Angles are formed in FP32, which holds every position up to here exactly.
MAX_POSITIONS = 2**24
ANGLES_PER_STEP = 2**20

_lock = threading.Lock()
_tables: "WeakValueDictionary[object, torch.Tensor]" = WeakValueDictionary()


def cos_sin_table(
    frequencies: Frequencies, rotary_dim: int, max_positions: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """[max_positions, rotary_dim], cosines then sines. It lives as long as someone holds it."""
    key = (frequencies, rotary_dim, max_positions, dtype, device)
    with _lock:
        table = _tables.get(key)
        if table is None:
            table = _allocate(max_positions, rotary_dim, dtype, device)
            _fill(table, frequencies)
            _tables[key] = table
        return table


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


def _fill(table: torch.Tensor, frequencies: Frequencies) -> None:
    """Compute on the CPU, so that every device gets the same bits, and in steps, to bound the host's memory."""
    rows, rotary_dim = table.shape
    per_pair, amplitude = pair_frequencies(frequencies, rotary_dim, rows), table_amplitude(frequencies)
    step = max(1, ANGLES_PER_STEP // len(per_pair))
    for start in range(0, rows, step):
        positions = torch.arange(start, min(start + step, rows), device="cpu").float()
        angles = positions[:, None] * per_pair
        # A blocking copy, so the table is complete for every stream.
        table[start : start + step].copy_((torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude).to(table.dtype))
