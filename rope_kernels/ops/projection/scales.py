"""Loads the scales of FP8 operands. A load's register is read later, so that several can be in flight."""

from typing import Any

from cutlass import Float32, Uint8, Uint32, cute

from rope_kernels.dsl.fragments import Fragment, zeros
from rope_kernels.dsl.memory import load, offset
from rope_kernels.dsl.scales import ScaleRow
from rope_kernels.dsl.select import Condition
from rope_kernels.ops.projection.spec import SCALE_BLOCK, ProjectionSpec
from rope_kernels.spec import FP32_MANTISSA_BITS, DType, Index


class OperandScales:
    """Each method returns the register for `scale_value`. A scale that does not exist is 0."""

    def __init__(self, spec: ProjectionSpec, arguments: Any) -> None:
        self.spec, self.arguments = spec, arguments

    def of_weight(self, row: Index, column: Index, exists: Condition) -> Fragment:
        register = zeros(DType.FP32, 1)
        load(self.weight_address(row, column), register, 4, exists)
        return register

    def of_x(self, token: Index, column: Index, exists: Condition) -> Fragment:
        quantizer, scales = self.spec.x_quantizer, self.arguments.x_scale
        assert quantizer is not None
        register = cute.make_rmem_tensor(1, Uint8 if quantizer.has_byte_scales else Float32)
        register.fill(0)
        width = self.spec.in_features
        address = ScaleRow(quantizer, scales, token, width).address(column) if quantizer.has_scales else scales.address
        load(address, register, 4, exists)
        return register

    def weight_address(self, row: Index, column: Index) -> Index:
        start, row_stride, column_stride = self.arguments.weight_scale
        if self.spec.has_block_scales:
            return offset(start, (row // SCALE_BLOCK, row_stride), (column // SCALE_BLOCK, column_stride))
        return offset(start, (row, row_stride))


def scale_value(register: Fragment) -> Float32:
    if register.element_type is Float32:
        return register[0]
    return ((Uint32(register[0]) & 0xFF) << FP32_MANTISSA_BITS).bitcast(Float32)
