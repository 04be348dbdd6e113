"""RoPE on the last channels of each head, as in DeepSeek V4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from rope_kernels.checks.tensors import Form, Indices
from rope_kernels.checks.views import require_floats, require_shape
from rope_kernels.configs import ConfigSource, tail_options
from rope_kernels.ops.rope.rotary import RotaryForward, checked_rotation
from rope_kernels.runtime import tracing
from rope_kernels.runtime.devices import Stream
from rope_kernels.runtime.dispatch import Binding, function, new_like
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
        x: Tensor,
        *,
        out: Tensor,
        positions: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides.
            out: Exactly `x`, or a tensor that shares no element with any other argument.
            positions: With `frequencies`, int32 or int64 `[T]`.
            cos: Without `frequencies`, FP32 `[T, rotary_dim / 2]`.
            sin: Likewise.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        self._execute({"x": x, "out": out, "positions": positions, "cos": cos, "sin": sin}, stream)

    def _options(self) -> dict[str, Any]:
        return self._pick_options("num_heads head_dim rotary_dim frequencies max_positions inverse fma_order")

    def _tensors(self, mode: bool) -> Mapping[str, Form]:
        x, pairs = self._heads(self._q_heads, role="q"), self._rotation.pairs
        return {
            "x": x,
            "out": x.output("x", role="q_out"),
            "positions": Indices().only_if(self._frequencies, "the op has no frequencies, and so takes cos and sin"),
            "cos": self._angle_rows("tokens", pairs),
            "sin": self._angle_rows("tokens", pairs, role="sin"),
            **self._own_table(),
        }


def tail_rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, out: Tensor | None = None, inverse: bool = False, pdl: bool = True
) -> Tensor:
    """Rotate the last channels of each head in adjacent pairs, as DeepSeek V4 does.

    Args:
        x: `[T, heads, head_dim]` or `[T, head_dim]`.
        cos: FP32 `[T, rotary_dim / 2]`.
        sin: Shaped like `cos`.
        out: Exactly `x`, which touches the tail alone, or a separate tensor of its shape. By default a new one.
        inverse: Turn by the opposite angle.
        pdl: See `Forward`.

    Returns:
        `out`.

    Raises:
        TypeError: An argument is of the wrong kind, or `out` and `x` differ in dtype.
        ValueError: Shapes or devices disagree, `out` overlaps an input, or a tensor requires grad.

    Examples:
        >>> x, angles = torch.randn(4, 8, 512), torch.rand(4, 32)
        >>> torch.equal(rk.tail_rope(x, angles.cos(), angles.sin())[..., :448], x[..., :448])
        True
    """
    out = new_like("x", x) if out is None else out
    _tail_rope.call({"x": x, "cos": cos, "sin": sin, "out": out}, (inverse, pdl))
    return out


@function("x", {"out": ("x",)})
def _tail_rope(views: Any, inverse: bool, pdl: bool) -> Binding:
    x, dtype = views.x, require_floats(views.x, views.out)
    require_floats(views.cos, views.sin)
    require_shape(x, ("tokens", "heads", "head_dim"), ("tokens", "head_dim"))
    require_shape(views.out, x.shape)
    require_shape(views.cos, (x.shape[0], "rotary_dim / 2"))
    require_shape(views.sin, views.cos.shape)
    options = {
        "num_heads": int(x.shape[1]) if len(x.shape) == 3 else 1,
        "head_dim": int(x.shape[-1]),
        "rotary_dim": 2 * int(views.cos.shape[1]),
        "inverse": inverse,
        "dtype": dtype,
        "pdl": pdl,
    }
    return Binding("tail_rope", TailRoPEForward, options, {name: name for name in vars(views)})


tracing.define_op(
    "tail_rope(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor",
    lambda x, cos, sin, inverse: tail_rope(x, cos, sin, inverse=inverse),
    lambda x, *_: new_like("x", x),
)
tracing.define_writer(
    "tail_rope_into(Tensor x, Tensor cos, Tensor sin, Tensor(a!) out, bool inverse) -> ()",
    lambda x, cos, sin, out, inverse: _tail_rope.trace({"x": x, "cos": cos, "sin": sin, "out": out}, (inverse, True)),
)
