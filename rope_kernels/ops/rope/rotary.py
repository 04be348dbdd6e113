"""What the RoPE ops share: the rotation's options, the table, and the specs of Q, K and the angles."""

from collections.abc import Mapping
from typing import Any, ClassVar, get_args

import torch

from rope_kernels.checks.options import flag, integer, one_of
from rope_kernels.checks.tensors import Heads, Table, TensorSpec
from rope_kernels.checks.views import View
from rope_kernels.dtypes import STORAGE_TYPES, TORCH_TYPES
from rope_kernels.ops.rope import reference
from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.runtime.forward import OWN_TABLE, Forward
from rope_kernels.spec import Angles, FmaOrder, Rotation
from rope_kernels.tables.cos_sin import MAX_POSITIONS, cos_sin_table, refill
from rope_kernels.tables.frequencies import Frequencies, pair_frequencies

MAX_HEADS = 2**14
MAX_HEAD_DIM = 2**15


def checked_rotation(
    head_dim: int,
    rotary_dim: int | None,
    rotary_offset: int | None,
    interleaved: bool,
    inverse: bool,
    fma_order: FmaOrder,
    narrowest: int = 2,
) -> Rotation:
    """The checked rotation. `rotary_dim=None` is the whole head, and `rotary_offset=None` is the head's end."""
    head_dim = integer(
        "head_dim", head_dim, minimum=2, maximum=MAX_HEAD_DIM, multiple_of=2 if rotary_dim is None else 1
    )
    width = head_dim if rotary_dim is None else integer("rotary_dim", rotary_dim, minimum=narrowest, multiple_of=2)
    offset = max(0, head_dim - width) if rotary_offset is None else integer("rotary_offset", rotary_offset, minimum=0)
    if offset + width > head_dim:
        window = f"rotary_offset + rotary_dim must be at most head_dim={head_dim}, got {offset} + {width}"
        raise ValueError(window if offset else f"rotary_dim must be at most head_dim={head_dim}, got {width}")
    order: FmaOrder = one_of("fma_order", fma_order, get_args(FmaOrder))
    return Rotation(head_dim, width, offset, flag("interleaved", interleaved), flag("inverse", inverse), order)


class RotaryForward(Forward):
    """An op that runs the RoPE kernel, or one built on it."""

    _FEWEST_HEADS: ClassVar[int] = 1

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
        self._q_heads = integer("num_heads", num_heads, minimum=self._FEWEST_HEADS, maximum=MAX_HEADS)
        self._k_heads = integer("num_kv_heads", num_kv_heads, minimum=0, maximum=MAX_HEADS)
        self._rotation, self._angles, self._frequencies = rotation, angles, frequencies
        self._table_dtype = TORCH_TYPES[angles.dtype]
        self._table_width = 2 * angles.columns(rotation.pairs)
        if frequencies is not None and not isinstance(frequencies, Frequencies):
            raise TypeError(f"frequencies must be a Frequencies or None, got {frequencies!r}")
        if (frequencies is None) != (max_positions is None):
            raise ValueError(
                f"frequencies and max_positions go together, got frequencies={frequencies} and {max_positions=}"
            )
        if frequencies is not None:
            self._max_positions = integer("max_positions", max_positions, maximum=MAX_POSITIONS)
            if rotation.rotary_dim:
                pair_frequencies(frequencies, self._table_width, self._max_positions)  # raises if they do not fit

    def _derived_options(self) -> dict[str, Any]:
        return vars(self._rotation) | {
            "num_heads": self._q_heads,
            "num_kv_heads": self._k_heads,
            "max_positions": None if self._frequencies is None else self._max_positions,
            "mrope_section": self._angles.sections or None,
            "mrope_interleaved": self._angles.routing == "mrope_interleaved",
        }

    def _spec(self, access: int, mode: bool) -> RopeSpec:
        dtype = STORAGE_TYPES[self._dtype]
        return RopeSpec(dtype, access, self._q_heads, self._k_heads, self._rotation, self._angles, in_place=mode)

    def _modes(self) -> tuple[bool, ...]:
        """Whether the call is wholly in place."""
        return (False, True)

    def _mode(self, given: Mapping[str, View]) -> bool:
        pairs = [(name, *sources) for name, sources in self._declaration.outputs.items() if name in given]
        return all(source in given and given[name].address == given[source].address for name, source in pairs)

    def _reference(self, tensors: Any) -> None:
        reference.run(self._widest, tensors)

    @property
    def _widest(self) -> RopeSpec:
        """The spec with the widest accesses that the op admits, which its tensors must allow on any device."""
        return self._spec(self._alignment, False)

    def _heads(self, count: int, **more: Any) -> Heads:
        declared = Heads(self._dtype, count, self._rotation.head_dim, vector=self._widest.widest_vector, **more)
        return declared.only_if(count, "num_kv_heads is 0")

    def _q_and_k(self) -> dict[str, TensorSpec]:
        q, k = self._heads(self._q_heads), self._heads(self._k_heads)
        return {"q": q, "q_out": q.output("q"), "k": k, "k_out": k.output("k")}

    def _angle_rows(self, rows: str, width: int, dtype: torch.dtype | None = None, role: str = "table") -> TensorSpec:
        """The spec of a caller's angles, which an op with its own table refuses."""
        declared = Table(dtype or self._table_dtype, rows, width, vector=self._widest.angle_vector, role=role)
        return declared.only_if(self._frequencies is None, "the op has frequencies, and so its own table")

    def _own_table(self) -> dict[str, TensorSpec]:
        vector = self._widest.angle_vector
        table = Table(self._table_dtype, "max_positions", self._table_width, vector=vector, role="table", optional=True)
        return {OWN_TABLE: table}

    def _build_table(self, device: torch.device) -> torch.Tensor | None:
        if self._frequencies is None or not self._table_width:
            return None
        return cos_sin_table(self._frequencies, self._table_width, self._max_positions, self._table_dtype, device)

    def _refill_table(self, table: torch.Tensor) -> None:
        assert self._frequencies is not None
        refill(table, self._frequencies, (self._max_positions, self._table_width), self._table_dtype)
