"""Frozen descriptions of what a kernel computes: the base of every op's spec, and the parts that several share.

Pickles of ops name these classes, so they stay in this module and a new field needs a default.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from math import gcd
from typing import Any, Literal, NamedTuple, Protocol

FmaOrder = Literal["cos", "sin", "complex"]
Layout = Literal["rows", "columns", "packed", "tiled"]

# The rows of a tile of scales, in the tiled layout.
TILE_ROWS = 128
FP32_MANTISSA_BITS = 23
E4M3_NAN = 0x7F
# The divisor that replaces a caller's scale of 0, since 0 / 0 would be NaN.
LEAST_SCALE = 1e-20
# The bytes of each row in one of TMA's boxes, which is the width of its widest swizzle.
BOX_BYTES = 128

# Index arithmetic is written once for Python integers, their symbols, torch tensors and the DSL's integers.
Index = Any


class DType(Enum):
    """A storage type, by its torch name."""

    BF16 = "bfloat16"
    FP16 = "float16"
    FP32 = "float32"
    FP8 = "float8_e4m3fn"
    FP8_E5M2 = "float8_e5m2"

    @property
    def itemsize(self) -> int:
        return {DType.FP32: 4, DType.FP8: 1, DType.FP8_E5M2: 1}.get(self, 2)


@dataclass(frozen=True)
class Tiling:
    """One thread's share of the work. It never changes a result's bits.

    Attributes:
        vector: Elements in one memory access.
        repeat: Heads that share one read of the angles, or vectors of an activation.
        max_threads_per_sm: A launch with more threads than this for each SM gets a later tiling. None is no limit.
        late_trigger: Trigger the next kernel (PDL) after the loads of the positions, and not straight after the wait.
        threads: The size of a block, or None for the schedule to choose.
        min_blocks_per_sm: The launch bound of that name, which limits a thread's registers.
        persistent_threads_per_sm: The size of a persistent grid, whose threads loop over the work.
        max_tokens: The most tokens that it serves, in a kernel where every block works on all of them.
        cluster: Blocks in a thread block cluster.
        shared_bytes: A block's dynamic shared memory.
    """

    vector: int
    repeat: int = 1
    max_threads_per_sm: int | None = None
    late_trigger: bool = False
    threads: int | None = None
    min_blocks_per_sm: int | None = None
    persistent_threads_per_sm: int | None = None
    max_tokens: int | None = None
    cluster: int = 1
    shared_bytes: int = 0


class Gpu(NamedTuple):
    """What an op may fit its kernel to."""

    sm_count: int
    has_wgmma: bool


class TensorMapSpec(NamedTuple):
    """A `RowsArg` that the kernel reads through TMA, in swizzled boxes of `box_rows` rows of `BOX_BYTES`."""

    role: str
    row_bytes: int
    box_rows: int


class Tiles(Protocol):
    """How a tiling divides a token among threads, and the bytes that each of them moves."""

    threads_per_token: int
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True)
class Spec(ABC):
    """What one kernel computes. With a tiling and an architecture, it keys the compiled code.

    Attributes:
        access: The widest memory access, in bytes, that the kernel may use.
    """

    dtype: DType
    access: int

    @abstractmethod
    def tilings(self) -> tuple[Tiling, ...]:
        """The tilings that `prepare` compiles, in order of the size of the launches that they serve."""

    @abstractmethod
    def tiles(self, tiling: Tiling) -> Tiles: ...

    @property
    @abstractmethod
    def kernel(self) -> str:
        """The `Kernel` subclass, as "module:Class". It is a name so that only a compile imports the DSL."""

    def uses(self) -> dict[str, object]:
        """For each argument that only some options need, whether this kernel uses it."""
        return {}

    def unused(self) -> set[str]:
        """The arguments to leave out of a launch. Each 64 bytes of them would be a miss in the constant cache."""
        return {name for name, is_used in self.uses().items() if not is_used}

    def needs_fp8(self) -> bool:
        return False

    def tensor_maps(self, tiling: Tiling) -> tuple[TensorMapSpec, ...]:
        """The kernel's parameters that follow its records."""
        return ()

    def code_access(self, quantizer: "Quantizer") -> int:
        """The widest store of codes, in bytes. It holds as many values as a load, so `alignment` means one thing."""
        return max(1, int(quantizer.code_bytes(self.access // self.dtype.itemsize)))


@dataclass(frozen=True)
class Rotation:
    """Which channels of a head rotate, how they pair up, and in which order the products round."""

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
        storage: A row holds cosines then sines, or complex numbers. Or cosines and sines are two tensors, with a
            column for each pair or for each channel.
        routing: What picks the table's row: the token's index, its position, or one of several position axes.
        sections: For several axes, how many pairs each one rotates.
    """

    dtype: DType
    storage: Literal["halves", "complex", "split", "channels"]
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
class Norm:
    """RMSNorm over each head."""

    of_qk: bool
    of_v: bool
    weighted: bool
    eps: float
    weight_offset: float


class Quantizer(NamedTuple):
    """A quantization format, as the kernels and the checks read it.

    Attributes:
        group: The values that share a scale, or None for a whole row.
        floor: The lower bound on a group's amax.
        as_bytes: The call has uint8 scales, where the format's own are FP32 powers of two.
    """

    kind: Literal["static", "fp8", "mxfp4", "nvfp4"]
    group: int | None = None
    power_of_two: bool = False
    floor: float = 0.0
    layout: Layout = "rows"
    as_bytes: bool = False

    @property
    def is_fp4(self) -> bool:
        return self.kind in ("mxfp4", "nvfp4")

    @property
    def limit(self) -> float:
        """The value of the largest code."""
        return 6.0 if self.is_fp4 else 448.0

    @property
    def needs_fp8(self) -> bool:
        return self.kind != "mxfp4"

    @property
    def is_per_token(self) -> bool:
        return self.kind == "fp8" and self.group is None

    @property
    def takes_scale(self) -> bool:
        return self.kind in ("static", "nvfp4")

    @property
    def has_scales(self) -> bool:
        return self.kind != "static"

    @property
    def has_byte_scales(self) -> bool:
        return self.is_fp4 or self.as_bytes or self.layout in ("packed", "tiled")

    @property
    def has_byte_option(self) -> bool:
        """Whether a call may choose `as_bytes`."""
        return self.power_of_two and not self.has_byte_scales

    @property
    def is_column_major(self) -> bool:
        return self.layout in ("columns", "packed")

    def groups(self, width: Index) -> Index:
        return width // self.group if self.group else 1

    def code_bytes(self, values: Index) -> Index:
        return values // 2 if self.is_fp4 else values
