"""The options and angles that `RoPEForward` and `FusedRoPEForward` share."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Indices, TensorSpec
from rope_kernels.dtypes import FLOAT_DTYPES, STORAGE_TYPES
from rope_kernels.ops.rope.rotary import RotaryForward, checked_rotation
from rope_kernels.spec import Angles, DType, FmaOrder
from rope_kernels.tables.frequencies import Frequencies


class TextRotaryForward(RotaryForward):
    _NARROWEST_ROTARY_DIM: ClassVar[int] = 2

    def __init__(
        self,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rotary_dim: int | None = None,
        rotary_offset: int = 0,
        interleaved: bool = False,
        table_dtype: torch.dtype = torch.float32,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        offset = integer("rotary_offset", rotary_offset, minimum=0)
        rotation = checked_rotation(
            head_dim, rotary_dim, offset, interleaved, inverse, fma_order, self._NARROWEST_ROTARY_DIM
        )
        storage = STORAGE_TYPES[one_of("table_dtype", table_dtype, FLOAT_DTYPES)]
        super().__init__(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            rotation=rotation,
            angles=_checked_angles(
                storage, rotation.pairs, mrope_section, flag("mrope_interleaved", mrope_interleaved)
            ),
            frequencies=frequencies,
            max_positions=max_positions,
            dtype=dtype,
            alignment=alignment,
            pdl=pdl,
        )

    def _positions_and_table(self) -> dict[str, TensorSpec]:
        positions = Indices(shapes=((3, "tokens"), ("tokens",))) if self._angles.sections else Indices()
        tensor_specs = {"positions": positions, "cos_sin": self._angle_rows("max_positions", self._table_width)}
        return {
            name: replace(declared, ignored=not self._table_width) for name, declared in tensor_specs.items()
        } | self._own_table()


_TEXT_OPTIONS = tuple(inspect.signature(TextRotaryForward).parameters)


def text_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a subclass's constructor that `TextRotaryForward` takes."""
    return {name: arguments[name] for name in _TEXT_OPTIONS if name in arguments}


def _checked_angles(dtype: DType, pairs: int, section: Sequence[int] | None, interleaved: bool) -> Angles:
    if section is None:
        if interleaved:
            raise ValueError("mrope_interleaved=True needs mrope_section, got None")
        return Angles(dtype, "halves", "position")
    if not isinstance(section, Sequence) or isinstance(section, str):
        raise TypeError(f"mrope_section must be a sequence of three integers, got {section!r}")
    sections = tuple(integer(f"mrope_section[{axis}]", size, minimum=0) for axis, size in enumerate(section))
    if len(sections) != 3 or (pairs and sum(sections) != pairs):
        raise ValueError(
            f"mrope_section must be three counts that sum to rotary_dim / 2 = {pairs}, got {list(sections)}"
        )
    return Angles(dtype, "halves", "mrope_interleaved" if interleaved else "mrope", sections)
