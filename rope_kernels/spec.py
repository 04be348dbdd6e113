"""Frozen descriptions of what a kernel computes. With a tiling and an architecture, they key the compile cache."""

from dataclasses import dataclass
from enum import Enum
from math import gcd
from typing import Any, Literal

FmaOrder = Literal["cos", "sin", "complex"]
Gating = Literal["plain", "halves", "alternating"]

# Index arithmetic is written once for Python integers, torch tensors and the DSL's device integers.
Index = Any


class DType(Enum):
    """A storage type, by its torch name."""

    BF16 = "bfloat16"
    FP16 = "float16"
    FP32 = "float32"
    FP8 = "float8_e4m3fn"

    @property
    def itemsize(self) -> int:
        return {DType.FP32: 4, DType.FP8: 1}.get(self, 2)


@dataclass(frozen=True)
class Rotation:
    """Which channels of a head turn, how they pair up, and in which order the products round."""

    head_dim: int
    rotary_dim: int
    rotary_offset: int
    interleaved: bool
    inverse: bool
    fma_order: FmaOrder

    @property
    def pairs(self) -> int:
        return self.rotary_dim // 2

    @property
    def contiguous_run(self) -> int:
        """The longest run of channels that tiles a head without crossing into another kind of channel."""
        return gcd(self.head_dim, self.rotary_offset, self.rotary_dim if self.interleaved else self.pairs)


@dataclass(frozen=True)
class Angles:
    """Where each pair of a token finds its cosine and sine.

    Attributes:
        storage: A row holds cosines then sines, or complex numbers, or cosines and sines are two tensors.
        routing: The row is the token's own, or its position's, or that of one of several position axes.
        sections: For several axes, how many pairs each one turns.
    """

    dtype: DType
    storage: Literal["halves", "complex", "split"]
    routing: Literal["token", "position", "mrope", "mrope_interleaved", "moonvit", "qwen_vl"]
    sections: tuple[int, ...] = ()

    @property
    def axes(self) -> int:
        return 0 if self.routing == "token" else max(1, len(self.sections))

    def columns(self, pairs: int) -> int:
        """How many angles a table row holds. The two vision axes share theirs."""
        return pairs // 2 if self.routing in ("moonvit", "qwen_vl") else pairs

    def route(self, pair: Index) -> tuple[Index, Index]:
        """The position axis that picks a pair's table row, and the pair's column in that row."""
        if self.routing == "mrope":
            time, height, _ = self.sections
            return (pair >= time) * 1 + (pair >= time + height) * 1, pair
        if self.routing == "mrope_interleaved":
            _, height, width = self.sections
            by_height, by_width = (pair % 3 == 1) & (pair < 3 * height), (pair % 3 == 2) & (pair < 3 * width)
            return by_height * 1 + by_width * 2, pair
        if self.routing == "moonvit":
            return 1 - pair % 2, pair // 2
        if self.routing == "qwen_vl":
            return pair // self.sections[0], pair % self.sections[0]
        return 0, pair

    def runs(self, pairs: int) -> list[range]:
        """Split a thread's aligned group of `pairs` into runs that are neighbours in one table row."""
        if self.routing == "moonvit":
            return [range(start, pairs, 2) for start in range(min(2, pairs))]
        length = 1 if self.routing == "mrope_interleaved" else gcd(pairs, *self.sections)
        return [range(start, start + length) for start in range(0, pairs, length)]


@dataclass(frozen=True)
class RopeSpec:
    """A rotation of Q and K.

    Attributes:
        access: The widest memory access, in bytes, that the kernel may use.
        in_place: Whether each output is known to be its input, which saves the arithmetic of its addresses.
        whole_head: Whether the channels that do not rotate are visited too.
    """

    dtype: DType
    access: int
    q_heads: int
    k_heads: int
    rotation: Rotation
    angles: Angles
    in_place: bool
    whole_head: bool

    @property
    def widest_vector(self) -> int:
        return gcd(self.access // self.dtype.itemsize, self.rotation.contiguous_run)


@dataclass(frozen=True)
class Norm:
    """RMSNorm over each head."""

    of_qk: bool
    of_v: bool
    weighted: bool
    eps: float
    weight_offset: float


@dataclass(frozen=True)
class FusedSpec(RopeSpec):
    """A rotation with a norm before it and a cache write after it, each optional."""

    norm: Norm
    cache_dtype: DType | None


@dataclass(frozen=True)
class ActivationSpec:
    """An elementwise activation of rows that have `width` outputs."""

    dtype: DType
    access: int
    name: str
    gating: Gating
    parameters: tuple[tuple[str, float | None], ...]
    width: int
    round_activation: bool

    @property
    def widest_vector(self) -> int:
        return gcd(self.access // self.dtype.itemsize, self.width)


Spec = RopeSpec | ActivationSpec
