"""What the RoPE ops share: the rotation's options, the table, and the checks of Q, K and the angles."""

from typing import Any, get_args

import torch

from rope_kernels.arguments import RopeArguments, output_places
from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Operand, TensorChecks, require_absent
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.forward import Forward
from rope_kernels.reference.rotation import TokenAngles, look_up, rope
from rope_kernels.spec import Angles, FmaOrder, RopeSpec, Rotation
from rope_kernels.tables.cos_sin import MAX_POSITIONS, cos_sin_table
from rope_kernels.tables.frequencies import Frequencies, pair_frequencies
from rope_kernels.tiling import HeadTiles, Tiling

MAX_HEADS = 2**14
MAX_HEAD_DIM = 2**15


def checked_rotation(
    head_dim: int,
    rotary_dim: int | None,
    rotary_offset: int | None,
    interleaved: bool,
    inverse: bool,
    fma_order: FmaOrder,
) -> Rotation:
    """`rotary_dim=None` is the whole head, and `rotary_offset=None` puts the window at the head's end."""
    head_dim = integer(
        "head_dim", head_dim, minimum=2, maximum=MAX_HEAD_DIM, multiple_of=2 if rotary_dim is None else 1
    )
    width = head_dim if rotary_dim is None else integer("rotary_dim", rotary_dim, minimum=2, multiple_of=2)
    offset = max(0, head_dim - width) if rotary_offset is None else integer("rotary_offset", rotary_offset, minimum=0)
    if offset + width > head_dim:
        window = f"rotary_offset + rotary_dim must be at most head_dim={head_dim}, got {offset} + {width}"
        raise ValueError(window if offset else f"rotary_dim must be at most head_dim={head_dim}, got {width}")
    order: FmaOrder = one_of("fma_order", fma_order, get_args(FmaOrder))
    return Rotation(head_dim, width, offset, flag("interleaved", interleaved), flag("inverse", inverse), order)


class RotaryForward(Forward):
    """An op whose tensors start as those of `RopeArguments` do."""

    _OUTPUTS = output_places(RopeArguments, q_out="q", k_out="k")
    _TABLE = RopeArguments._fields.index("table")

    def __init__(
        self,
        *,
        num_heads: int,
        num_kv_heads: int,
        rotation: Rotation,
        angles: Angles,
        frequencies: Frequencies | None,
        max_positions: int | None,
        dtype: torch.dtype,
        alignment: int,
        pdl: bool,
    ) -> None:
        super().__init__(dtype=dtype, alignment=alignment, pdl=pdl)
        self._q_heads = integer("num_heads", num_heads, maximum=MAX_HEADS)
        self._k_heads = integer("num_kv_heads", num_kv_heads, minimum=0, maximum=MAX_HEADS)
        self._rotation, self._angles, self._frequencies = rotation, angles, frequencies
        self._table_dtype: torch.dtype = getattr(torch, angles.dtype.value)
        self._table_width = 2 * angles.columns(rotation.pairs)
        if frequencies is not None and not isinstance(frequencies, Frequencies):
            raise TypeError(f"frequencies must be a Frequencies or None, got {frequencies!r}")
        if (frequencies is None) != (max_positions is None):
            raise ValueError(
                f"frequencies and max_positions go together, got frequencies={frequencies} and {max_positions=}"
            )
        if frequencies is not None:
            self._max_positions = integer("max_positions", max_positions, maximum=MAX_POSITIONS)
            pair_frequencies(frequencies, self._table_width, self._max_positions)  # raises if they do not fit
        spec = RotaryForward._spec(self, self._alignment, in_place=False)
        self._vector = spec.widest_vector
        self._angle_vector = len(angles.runs(HeadTiles(spec, Tiling(self._vector)).cell_size // 2)[0])

    def _spec(self, access: int, in_place: bool) -> RopeSpec:
        whole_head = not in_place and self._rotation.rotary_dim < self._rotation.head_dim
        dtype = STORAGE_TYPES[self._dtype]
        return RopeSpec(dtype, access, self._q_heads, self._k_heads, self._rotation, self._angles, in_place, whole_head)

    def _build_table(self, device: torch.device) -> torch.Tensor | None:
        if self._frequencies is None:
            return None
        return cos_sin_table(self._frequencies, self._table_width, self._max_positions, self._table_dtype, device)

    def _describe_heads(self, checks: TensorChecks, heads: int, **tensors: object) -> list[Operand | None]:
        if not heads:
            require_absent("num_kv_heads is 0", **tensors)
            return [None] * len(tensors)
        head_dim = self._rotation.head_dim
        return [checks.heads(name, x, self._dtype, heads, head_dim, self._vector) for name, x in tensors.items()]

    def _describe_own_table(self, checks: TensorChecks, **callers: object) -> Operand:
        require_absent("the op has frequencies, and so its own table", **callers)
        return self._describe_table(checks, "the op's table", self._table)

    def _describe_table(self, checks: TensorChecks, name: str, table: object) -> Operand:
        return checks.table(name, table, self._table_dtype, self._table_width, self._angle_vector)

    def _reference(self, *tensors: Any) -> None:
        q, q_out, k, k_out, positions, table, sin = tensors
        angles = self._look_up(positions, table, sin)
        rope(q, q_out, self._rotation, angles)
        if k is not None:
            rope(k, k_out, self._rotation, angles)

    def _look_up(self, positions: torch.Tensor | None, table: Any, sin: torch.Tensor | None = None) -> TokenAngles:
        if positions is not None and positions.dim() == 1:
            positions = positions[:, None]
        elif positions is not None and self._angles.routing.startswith("mrope"):
            positions = positions.T
        return look_up(
            self._angles, self._rotation.pairs, table if self._table is None else self._table, sin, positions
        )
