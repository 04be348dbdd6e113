"""Two-dimensional RoPE for vision towers."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from rope_kernels.checks.options import integer, one_of
from rope_kernels.checks.tensors import Indices, TensorSpec
from rope_kernels.checks.views import require_floats, require_shape, show
from rope_kernels.dtypes import FLOAT_DTYPES, STORAGE_TYPES
from rope_kernels.ops.rope.rotary import RotaryForward, checked_rotation
from rope_kernels.runtime import tracing
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.dispatch import Binding, function, new_like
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
        cos_sin_dtype: FP32, BF16 or FP16: `execute` takes `cos` and `sin` of this dtype, in place of `freqs_cis`.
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
        cos_sin_dtype: torch.dtype | None = None,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        one_of("layout", layout, ("moonvit", "qwen_vl"))
        if one_of("cos_sin_dtype", cos_sin_dtype, (None, *FLOAT_DTYPES)) is not None and frequencies is not None:
            raise ValueError(f"cos_sin_dtype must be None for an op with frequencies, got {cos_sin_dtype}")
        if cos_sin_dtype is not None:
            angles = Angles(STORAGE_TYPES[cos_sin_dtype], "split", "token")
        elif frequencies is None:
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
        q: Tensor,
        k: Tensor,
        *,
        q_out: Tensor,
        k_out: Tensor,
        positions: Tensor | None = None,
        freqs_cis: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, such as a view of packed QKV.
            k: Likewise.
            q_out: Exactly `q`, or a tensor that shares no element with any other argument.
            k_out: Likewise for `k`.
            positions: With `frequencies`, int32 or int64 `[T, 2]` as (row, column): see `grid_positions`.
            freqs_cis: Without `frequencies` or `cos_sin_dtype`, complex64 `[T, head_dim / 2]`.
            cos: With `cos_sin_dtype`, `[T, head_dim / 2]`: a column for each pair.
            sin: Likewise.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        tensors = {
            "q": q, "k": k, "q_out": q_out, "k_out": k_out,
            "positions": positions, "freqs_cis": freqs_cis, "cos": cos, "sin": sin,
        }  # fmt: skip
        self._execute(tensors, stream)

    def _derived_options(self) -> dict[str, Any]:
        return super()._derived_options() | {
            "layout": "moonvit" if self._rotation.interleaved else "qwen_vl",
            "cos_sin_dtype": self._table_dtype if self._angles.storage == "split" else None,
        }

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        pairs, split = self._rotation.pairs, self._angles.storage == "split"
        positions = Indices(shapes=(("tokens", 2),))
        return {
            **self._q_and_k(),
            "positions": positions.only_if(self._frequencies, "the op has no frequencies, and so takes the angles"),
            "freqs_cis": self._angle_rows("tokens", pairs, torch.complex64).only_if(not split, "cos_sin_dtype is set"),
            "cos": self._angle_rows("tokens", pairs).only_if(split, "cos_sin_dtype is None"),
            "sin": self._angle_rows("tokens", pairs, role="sin").only_if(split, "cos_sin_dtype is None"),
            **self._own_table(),
        }


def vision_rope(q: Tensor, k: Tensor, freqs_cis: Tensor, *, pdl: bool = True) -> tuple[Tensor, Tensor]:
    """Rotate adjacent pairs of Q and K by complex factors, as MoonViT does.

    Args:
        q: `[..., T, heads, head_dim]`, such as a view of packed QKV.
        k: Shaped like `q`.
        freqs_cis: complex64 `[..., T, head_dim / 2]`.
        pdl: See `Forward`.

    Returns:
        New contiguous Q and K.

    Raises:
        TypeError: An argument is of the wrong kind, or `q` and `k` differ in dtype.
        ValueError: Shapes or devices disagree, or a tensor requires grad.

    Examples:
        >>> q, k, v = torch.randn(6, 3, 12, 128).unbind(1)
        >>> q_out, k_out = rk.vision_rope(q, k, torch.polar(torch.ones(6, 64), torch.rand(6, 64)))
    """
    q_out, k_out = new_like("q", q), new_like("k", k)
    if isinstance(freqs_cis, Tensor):
        freqs_cis = freqs_cis.resolve_conj()
    _vision_rope.call({"q": q, "k": k, "freqs_cis": freqs_cis, "q_out": q_out, "k_out": k_out}, (pdl,))
    return q_out, k_out


@function("q", {"q_out": (), "k_out": ()})
def _vision_rope(views: Any, pdl: bool) -> Binding:
    dtype = require_floats(views.q, views.k)
    if len(views.q.shape) < 3:
        raise ValueError(f"q must have shape [..., tokens, heads, head_dim], got {show(views.q.shape)}")
    *leading, heads, head_dim = views.q.shape
    require_shape(views.k, views.q.shape)
    require_shape(views.freqs_cis, (*leading, head_dim // 2))
    if not views.freqs_cis.dtype.is_complex:
        raise TypeError(f"freqs_cis must have dtype torch.complex64, got {views.freqs_cis.dtype}")
    options = {"num_heads": int(heads), "head_dim": int(head_dim), "dtype": dtype, "pdl": pdl}
    sources = {name: name for name in vars(views)}
    return Binding("vision_rope", VisionRoPEForward, options, sources, lambda _, x: x.flatten(0, len(leading) - 1))


tracing.define_op(
    "vision_rope(Tensor q, Tensor k, Tensor freqs_cis) -> (Tensor, Tensor)",
    vision_rope,
    lambda q, k, _: (new_like("q", q), new_like("k", k)),
)
