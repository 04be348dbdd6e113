"""The descriptors by which TMA reads a matrix. They hold its address, so the host encodes them for each launch."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_uint32, c_uint64, c_void_p

from rope_kernels.runtime import driver
from rope_kernels.spec import BOX_BYTES, TensorMapSpec

MAP_BYTES, MAP_ALIGNMENT = 128, 64
# Values of the driver's enums.
UINT8, NO_INTERLEAVE, SWIZZLE_128, L2_PROMOTION_256, ZERO_FILL = 0, 0, 3, 3, 0
# Engines use the same few addresses in every step, and encoding takes longer than the rest of a call.
KEPT_MAPS = 1024


def encoder(spec: TensorMapSpec, device_index: int) -> Callable[[int, int, int], bytes]:
    """A function from the fields of a `RowsArg` to its tensor map."""

    @functools.lru_cache(KEPT_MAPS)
    def encode(address: int, row_stride: int, rows: int) -> bytes:
        room = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
        target = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_ALIGNMENT
        sizes = (c_uint64 * 2)(spec.row_bytes, rows)
        strides = (c_uint64 * 1)(row_stride if rows > 1 else spec.row_bytes)  # one row's stride is not checked
        box, steps = (c_uint32 * 2)(BOX_BYTES, spec.box_rows), (c_uint32 * 2)(1, 1)
        matrix = UINT8, 2, c_void_p(address), sizes, strides
        with driver.in_context(device_index):
            status = driver.library().cuTensorMapEncodeTiled(
                c_void_p(target), *matrix, box, steps, NO_INTERLEAVE, SWIZZLE_128, L2_PROMOTION_256, ZERO_FILL
            )
        driver.check(status, f"describe {spec.role} for TMA")
        return ctypes.string_at(target, MAP_BYTES)

    return encode
