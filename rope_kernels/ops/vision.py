"""Two-dimensional RoPE for vision towers."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from rope_kernels.checks.options import integer, one_of
from rope_kernels.checks.tensors import Operand, TensorChecks, require_absent
from rope_kernels.devices import Stream
from rope_kernels.ops.rotary import RotaryForward, checked_rotation
from rope_kernels.spec import Angles, DType, FmaOrder
from rope_kernels.tables.frequencies import Frequencies


class VisionRoPEForward(RotaryForward):
    """Rotates whole heads of Q and K by their patches' rows and columns. Image size never causes a compile.

    Args:
        num_heads: Heads of Q, and of K.
        head_dim: Channels in a head: even, and a multiple of 4 with `frequencies`.
        layout: `"moonvit"` pairs adjacent channels, which turn by column and row alternately. `"qwen_vl"` pairs
            the two halves (NeoX), and turns the first half of the pairs by row and the rest by column.
        frequencies: With `max_positions`, `prepare` builds one `[max_positions, head_dim / 2]` table for both axes,
            and `execute` takes `positions`. Without, `execute` takes `freqs_cis`.
        max_positions: The longest side of a grid, in patches.
        inverse: See `RoPEForward`.
        fma_order: See `RoPEForward`.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible.

    Examples:
        >>> rope = rk.VisionRoPEForward(
        ...     num_heads=12, head_dim=128, frequencies=rk.Frequencies(), max_positions=512
        ... ).prepare("cpu")
        >>> q, k, v = torch.randn(24, 3, 12, 128, dtype=torch.bfloat16).unbind(1)
        >>> rope.execute(q, k, q_out=q, k_out=k, positions=rk.grid_positions([(1, 4, 6)]))
    """

    def __init__(
        self,
        *,
        num_heads: int,
        head_dim: int,
        layout: Literal["moonvit", "qwen_vl"] = "moonvit",
        frequencies: Frequencies | None = None,
        max_positions: int | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        one_of("layout", layout, ("moonvit", "qwen_vl"))
        if frequencies is None:
            angles = Angles(DType.FP32, "complex", "token")
        else:
            per_axis = integer("head_dim", head_dim, multiple_of=4) // 4
            angles = Angles(DType.FP32, "halves", layout, (per_axis, per_axis))
        super().__init__(
            num_heads=num_heads,
            num_kv_heads=num_heads,
            rotation=checked_rotation(head_dim, None, 0, layout == "moonvit", inverse, fma_order),
            angles=angles,
            frequencies=frequencies,
            max_positions=max_positions,
            dtype=dtype,
            alignment=alignment,
            pdl=pdl,
        )

    def execute(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        *,
        q_out: torch.Tensor,
        k_out: torch.Tensor,
        positions: torch.Tensor | None = None,
        freqs_cis: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, such as a view of packed QKV.
            k: Likewise.
            q_out: Exactly `q`, or a tensor that shares no element with any other argument.
            k_out: Likewise for `k`.
            positions: With `frequencies`, int32 or int64 `[T, 2]` as (row, column): see `grid_positions`.
            freqs_cis: Without `frequencies`, complex64 `[T, head_dim / 2]`.
            stream: A `torch.cuda.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        # Torch conjugates lazily, by a flag that is no part of a tensor's layout or memory.
        if isinstance(freqs_cis, torch.Tensor) and freqs_cis.is_conj():
            raise ValueError("freqs_cis must not be a lazy conjugate: call resolve_conj(), or use inverse=True")
        self._execute((q, q_out, k, k_out, positions, freqs_cis, None), stream)

    def _describe(self, checks: TensorChecks, *tensors: Any) -> Sequence[Operand | None]:
        q, q_out, k, k_out, positions, freqs_cis, _ = tensors
        heads = self._describe_heads(checks, self._q_heads, q=q, q_out=q_out, k=k, k_out=k_out)
        if self._frequencies is not None:
            table = self._describe_own_table(checks, freqs_cis=freqs_cis)
            return [*heads, checks.indices("positions", positions, (checks.tokens, 2)), table, None]
        require_absent("the op has no frequencies, and so takes freqs_cis", positions=positions)
        shape = (checks.tokens, self._rotation.pairs)
        return [*heads, None, checks.rows("freqs_cis", freqs_cis, torch.complex64, shape, self._angle_vector), None]
