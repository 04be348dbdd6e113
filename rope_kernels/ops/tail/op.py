"""The tail op's options and tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from rope_kernels.checks.options import flag, integer
from rope_kernels.checks.tensors import Heads, Indices, TensorSpec
from rope_kernels.configs import ConfigSource, tail_options
from rope_kernels.ops.rope.rotary import RotaryForward, checked_rotation
from rope_kernels.ops.rope.spec import RopeSpec
from rope_kernels.ops.tail import reference
from rope_kernels.ops.tail.spec import QuantizedTailSpec, TailSpec
from rope_kernels.quantization import layouts
from rope_kernels.quantization.formats import Format, checked_format
from rope_kernels.quantization.tensors import codes_spec, scale_specs
from rope_kernels.runtime.devices import Stream
from rope_kernels.spec import Angles, DType, FmaOrder, Quantizer
from rope_kernels.tables.frequencies import Frequencies


class TailRoPEForward(RotaryForward):
    """Rotates the tail of each head in adjacent pairs. It copies the prefix, or in place leaves it untouched.

    Args:
        num_heads: Heads.
        head_dim: Channels in a head.
        rotary_dim: How many channels at the end turn: any even number.
        frequencies: With `max_positions`, `prepare` builds the table and `execute` takes `positions`. Without,
            `execute` takes `cos` and `sin`.
        takes_table: `execute` takes `positions` and the caller's `cos_sin` instead.
        max_positions: The rows of the op's own table.
        inverse: Turn by the opposite angle, as the attention output does.
        fma_order: See `RoPEForward`.
        quantize: A `Format`, but not one with a scale per token. The outputs are then its codes and scales of what the
            plain op would have stored, with all of a token's heads as one row.
        round_trip: With `quantize`, the output is what those codes stand for, rounded to `dtype`.
        out_groups: With codes, `out` is `[T, out_groups, ·]`: that many runs of heads, with any stride between them.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible, or the format does not take `head_dim`.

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
        takes_table: bool = False,
        inverse: bool = False,
        fma_order: FmaOrder = "cos",
        quantize: Format | None = None,
        round_trip: bool = False,
        out_groups: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        alignment: int = 16,
        pdl: bool = True,
    ) -> None:
        self._takes_table = flag("takes_table", takes_table)
        if takes_table and frequencies is not None:
            raise ValueError(f"frequencies must be None with takes_table, got {frequencies}")
        per_token = frequencies is None and not takes_table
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
        self._quantize = checked_format(quantize, "head_dim", self._rotation.head_dim)
        self._round_trip = flag("round_trip", round_trip)
        if round_trip and not self._quantize:
            raise ValueError("round_trip needs a format in quantize, got None")
        if self._quantize and self._quantize._quantizer().is_per_token:
            raise ValueError(f"quantize must not have a scale per token in the tail, got {quantize}")
        if self._quantize and head_dim % 2:
            raise ValueError(f"head_dim must be even with quantize, got {head_dim}")
        self._out_groups = None if out_groups is None else integer("out_groups", out_groups)
        if out_groups and (not self._quantize or round_trip or num_heads % out_groups):
            raise ValueError(f"out_groups needs an output of codes, and must divide {num_heads=}, got {out_groups}")

    @classmethod
    def from_config(
        cls, config: ConfigSource, *, layer_type: str | None = None, tp_size: int = 1, **overrides: Any
    ) -> Self:
        """Construct the op for a model's query heads. The arguments are those of `RoPEForward.from_config`."""
        return cls(**tail_options(config, layer_type, overrides, tp_size))

    def execute(
        self,
        x: Tensor,
        *,
        out: Tensor,
        scales_out: Tensor | None = None,
        scale: Tensor | None = None,
        positions: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        cos_sin: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            x: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides.
            out: Exactly `x`, or a tensor that shares no element with any other argument. Codes have the forms of
                `x`, halved for FP4, and are never `x`.
            scales_out: The scales of `[T, num_heads * head_dim]` values, in the format's layout. A round trip has none.
            scale: For `StaticFP8` and `NVFP4`, an FP32 tensor of one element.
            positions: With `frequencies` or `takes_table`, int32 or int64 `[T]`.
            cos: With neither, FP32 `[T, rotary_dim / 2]`.
            sin: Likewise.
            cos_sin: With `takes_table`, FP32 `[max_positions, rotary_dim]`: cosines, and then sines.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        self._execute(
            {
                "x": x,
                "out": out,
                "scales_out": scales_out,
                "scale": scale,
                "positions": positions,
                "cos": cos,
                "sin": sin,
                "cos_sin": cos_sin,
            },
            stream,
        )

    def _modes(self) -> tuple[bool, ...]:
        """A quantizer gains nothing by being in place. Its mode is whether the call chooses bytes for its scales."""
        if not self._quantize:
            return super()._modes()
        return (False, True) if self._quantize._quantizer().has_byte_option and not self._round_trip else (False,)

    def _mode(self, given: Mapping[str, Any]) -> bool:
        return layouts.are_bytes(given.get("scales_out")) if self._quantize else super()._mode(given)

    def _quantizer(self, mode: bool) -> Quantizer | None:
        return self._quantize._quantizer()._replace(as_bytes=mode) if self._quantize else None

    def _spec(self, access: int, mode: bool) -> RopeSpec:
        if quantizer := self._quantizer(mode):
            rope = vars(super()._spec(access, False))
            run = self._q_heads // (self._out_groups or self._q_heads)
            return QuantizedTailSpec(**rope, quantizer=quantizer, round_trip=self._round_trip, heads_per_run=run)
        return TailSpec(**vars(super()._spec(access, mode)))

    def _reference(self, tensors: Any) -> None:
        reference.run(self._widest, tensors)

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        x, pairs = self._heads(self._q_heads, role="q"), self._rotation.pairs
        quantizer, head_dim = self._quantizer(mode), self._rotation.head_dim
        out: TensorSpec = x.output("x", role="q_out")
        if quantizer and not self._round_trip:
            runs = self._out_groups or self._q_heads
            width = quantizer.code_bytes(self._q_heads // runs * head_dim)
            codes = Heads(layouts.codes_dtype(quantizer), runs, width, role="q_out")
            out = codes_spec(codes, self._widest, quantizer, head_dim)
        by_token, table = not self._takes_table, self._angle_rows("max_positions", self._table_width)
        return {
            "x": x,
            "out": out,
            **scale_specs(quantizer, self._q_heads * head_dim, kept=not self._round_trip),
            "positions": Indices().only_if(self._angles.axes, "the op has no frequencies, and so takes cos and sin"),
            "cos": self._angle_rows("tokens", pairs).only_if(by_token, "takes_table is True"),
            "sin": self._angle_rows("tokens", pairs, role="sin").only_if(by_token, "takes_table is True"),
            "cos_sin": table.only_if(self._takes_table, "takes_table is False"),
            **self._own_table(),
        }
