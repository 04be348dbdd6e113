"""What a projection computes. Each mainloop's spec adds how its threads share that."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, TypeVar

from rope_kernels.ops.projection.epilogues import Epilogue
from rope_kernels.spec import DType, Quantizer, Spec

Chosen = TypeVar("Chosen", bound="ProjectionSpec")
WeightFormat = Literal["fp8_tensor", "fp8_channel", "fp8_block"]

# A kernel is compiled for each of these limits on the tokens. Only some projections have the last.
MAX_TOKENS, WIDE_TOKENS = 64, 128
TOKEN_TILES = (8, 16, 32, MAX_TOKENS, WIDE_TOKENS)
MAX_CLUSTER = 8
# The rows and the columns that share a block scale, and the columns that share a group scale of `x`.
SCALE_BLOCK = 128
# The tensor cores round toward zero, so terms of one sign lose about 1e-7 of their sum for each MMA. After this many
# columns that is a fifth of FP16's least step, and the sum must be promoted: added to another in plain FP32.
PROMOTION_COLUMNS = 2**14


def usable_sms(sm_count: int, cluster: int) -> int:
    """A cluster lies within one GPC, so those of more than two blocks leave some SMs unused."""
    return sm_count - sm_count // {3: 8, 6: 4}.get(cluster, 11) if cluster > 2 else sm_count


@dataclass(frozen=True)
class ProjectionSpec(Spec):
    """See `ProjectionForward`. The epilogue of a plain GEMM is the identity activation."""

    in_features: int
    then: Spec
    epilogue_type: Callable[[Any], Epilogue]
    has_bias: bool
    weight_format: WeightFormat | None
    x_quantizer: Quantizer | None
    constant_weights: bool

    def with_mainloop(self, kind: Callable[..., "Chosen"], *own: int) -> "Chosen":
        """The same projection as a spec of that kind, with its `own` fields."""
        return kind(*(getattr(self, each.name) for each in fields(ProjectionSpec)), *own)

    @cached_property
    def epilogue(self) -> Epilogue:
        return self.epilogue_type(self.then)

    @property
    def out_features(self) -> int:
        return sum(self.epilogue.inputs.values())

    @property
    def weight_dtype(self) -> DType:
        return DType.FP8 if self.weight_format else self.dtype

    @property
    def x_dtype(self) -> DType:
        return DType.FP8 if self.x_quantizer else self.dtype

    @property
    def has_block_scales(self) -> bool:
        """Whether the weight's scale changes along a row, so that the mainloop applies it, and not the epilogue."""
        return self.weight_format == "fp8_block"

    @property
    def has_group_scales(self) -> bool:
        """The same for `x`."""
        return bool(self.x_quantizer and self.x_quantizer.group)

    @property
    def token_tiles(self) -> tuple[int, ...]:
        """The widest gains only by an early start, and in FP8 only if a thread has registers for nothing but sums."""
        is_lean = bool(self.x_quantizer) and self.epilogue.is_identity and not self.has_scale_tables
        return TOKEN_TILES if self.constant_weights and (is_lean or not self.weight_format) else TOKEN_TILES[:-1]

    @property
    def has_scale_tables(self) -> bool:
        return self.has_block_scales or self.has_group_scales

    def uses(self) -> dict[str, object]:
        own = {"bias": self.has_bias, "weight_scale": self.weight_format, "x_scale": self.x_quantizer}
        return self.then.uses() | own

    def needs_fp8(self) -> bool:
        return bool(self.weight_format) or self.then.needs_fp8()
