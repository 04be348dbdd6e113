"""RoPE on the last channels of each head, as in DeepSeek V4."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from rope_kernels.checks.tensors import Operand, TensorChecks, require_absent
from rope_kernels.configs import ConfigSource, tail_options
from rope_kernels.devices import Stream
from rope_kernels.ops.rotary import RotaryForward, checked_rotation
from rope_kernels.spec import Angles, DType, FmaOrder
from rope_kernels.tables.frequencies import Frequencies


class TailRoPEForward(RotaryForward):
    """Rotates the tail of each head in adjacent pairs. It copies the prefix, or in place leaves it untouched.

    Args:
        num_heads: Heads.
        head_dim: Channels in a head.
        rotary_dim: How many channels at the end turn: any even number.
        frequencies: With `max_positions`, `prepare` builds the table and `execute` takes `positions`. Without,
            `execute` takes `cos` and `sin`.
        max_positions: The rows of the op's own table.
        inverse: Turn by the opposite angle, as the attention output does.
        fma_order: See `RoPEForward`.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible.

    Examples:
        >>> compressed = rk.Frequencies(160_000.0, rk.YaRN(factor=16, original_max_positions=65536, amplitude=1.0))
        >>> rope = rk.TailRoPEForward(
        ...     num_heads=64, head_dim=512, frequencies=compressed, max_positions=4096
        ... ).prepare("cpu")
        >>> x = torch.randn(4, 64, 512, dtype=torch.bfloat16)
        >>> rope.execute(x, out=x, positions=torch.arange(4))
    """

    def __init__(
        self,
        *,
        num_heads: int,
        head_dim: int,
        rotary_dim: int = 64,
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        per_token = frequencies is None
        super().__init__(
            num_heads=num_heads,
            num_kv_heads=0,
            rotation=checked_rotation(head_dim, rotary_dim, None, True, inverse, fma_order),
            angles=Angles(DType.FP32, "split", "token") if per_token else Angles(DType.FP32, "halves", "position"),
            frequencies=frequencies,
            max_positions=max_positions,
            dtype=dtype,
            alignment=alignment,
            pdl=pdl,
        )

    @classmethod
    def from_config(cls, config: ConfigSource, *, layer_type: str | None = None, **overrides: Any) -> Self:
        """Construct the op for a model's query heads. The arguments are those of `RoPEForward.from_config`."""
        return cls(**tail_options(config, layer_type, overrides))

    def execute(
        self,
        x: torch.Tensor,
        *,
        out: torch.Tensor,
        positions: torch.Tensor | None = None,
        cos: torch.Tensor | None = None,
        sin: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides.
            out: Exactly `x`, or a tensor that shares no element with any other argument.
            positions: With `frequencies`, int32 or int64 `[T]`.
            cos: Without `frequencies`, FP32 `[T, rotary_dim / 2]`.
            sin: Likewise.
            stream: A `torch.cuda.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        self._execute((x, out, None, None, positions, cos, sin), stream)

    def _describe(self, checks: TensorChecks, *tensors: Any) -> Sequence[Operand | None]:
        x, out, _, _, positions, cos, sin = tensors
        heads = [*self._describe_heads(checks, self._q_heads, x=x, out=out), None, None]
        if self._frequencies is not None:
            table = self._describe_own_table(checks, cos=cos, sin=sin)
            return [*heads, checks.indices("positions", positions, (checks.tokens,)), table, None]
        require_absent("the op has no frequencies, and so takes cos and sin", positions=positions)
        shape, parts = (checks.tokens, self._rotation.pairs), {"cos": cos, "sin": sin}
        return [*heads, None, *(checks.rows(*part, torch.float32, shape, self._angle_vector) for part in parts.items())]
