"""RoPE for text models."""

from collections.abc import Mapping
from typing import Any

import torch
from typing_extensions import Self

from rope_kernels.checks.tensors import TensorSpec
from rope_kernels.configs import ConfigSource, rope_options
from rope_kernels.ops.rope.text import TextRotaryForward
from rope_kernels.runtime.devices import Stream


class RoPEForward(TextRotaryForward):
    """Rotates Q and K by their tokens' positions, in one launch.

    Args:
        num_heads: Q heads.
        num_kv_heads: K heads, or 0 for no K.
        head_dim: Channels in a head.
        rotary_dim: How many channels turn: any even number. By default all of them.
        rotary_offset: The first channel that turns.
        interleaved: Pair adjacent channels, instead of channel i with i + rotary_dim / 2 (NeoX).
        table_dtype: The table's dtype: FP32, BF16 or FP16. The op's own table is built in FP32 and rounded to it.
        mrope_section: For MRoPE, how many pairs turn by time, height and width. They sum to rotary_dim / 2.
        mrope_interleaved: The three axes alternate, instead of taking consecutive runs of pairs.
        frequencies: With `max_positions`, `prepare` builds the table. Without, `execute` takes `cos_sin`.
        max_positions: The rows of the op's own table.
        inverse: Turn by the opposite angle.
        fma_order: Which product is rounded before the FMA: `"cos"`, `"sin"` or `"complex"`.
        dtype: See `Forward`.
        alignment: See `Forward`.
        pdl: See `Forward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible.

    Examples:
        >>> rope = rk.RoPEForward(
        ...     num_heads=32, num_kv_heads=8, head_dim=128, frequencies=rk.Frequencies(5e5), max_positions=4096
        ... ).prepare("cpu")
        >>> q, k, v = torch.randn(16, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], dim=1)
        >>> rope.execute(q, k, positions=torch.arange(16), q_out=q, k_out=k)
    """

    @classmethod
    def from_config(
        cls, config: ConfigSource, *, layer_type: str | None = None, tp_size: int = 1, **overrides: Any
    ) -> Self:
        """Construct the op that a model needs.

        Args:
            config: A transformers config, its dict, or the path of a `config.json`.
            layer_type: Which layers, in a model whose kinds of layer rotate differently.
            tp_size: The ranks of tensor parallelism. The op gets one rank's heads, as vLLM and SGLang divide them.
                With fewer KV heads than ranks, each rank has a copy of one. MLA divides only the heads of Q.
            **overrides: Constructor options that replace the config's. A head count given here is one rank's
                already, and `tp_size` does not divide it.

        Raises:
            ValueError: The scaling type is unknown, a key is missing, two keys conflict, or the heads cannot be shared
                evenly among `tp_size` ranks.
        """
        return cls(**rope_options(config, layer_type, overrides, tp_size))

    def execute(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        *,
        positions: torch.Tensor,
        q_out: torch.Tensor,
        k_out: torch.Tensor | None = None,
        cos_sin: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel.

        Args:
            q: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides.
            k: Likewise with `num_kv_heads`, or None if that is 0.
            positions: int32 or int64 `[T]`, or for MRoPE also `[3, T]`. A negative one marks a padding row, which is
                not rotated. One past the table turns the channels that it would rotate into NaN.
            q_out: Exactly `q`, or a tensor that shares no element with any other argument.
            k_out: Likewise for `k`.
            cos_sin: Without `frequencies`, `[max_positions, rotary_dim]` in `table_dtype`: cosines, then sines.
            stream: A `torch.Stream`, a `CUstream` or a handle. By default torch's current stream.

        Raises:
            TypeError: A tensor is missing, or has the wrong dtype.
            ValueError: A shape, stride, alignment or device is wrong, an output overlaps, or a tensor requires grad.
            RuntimeError: The op is not prepared.
        """
        self._execute(
            {"q": q, "k": k, "positions": positions, "q_out": q_out, "k_out": k_out, "cos_sin": cos_sin}, stream
        )

    def _tensors(self, mode: bool) -> Mapping[str, TensorSpec]:
        return self._q_and_k() | self._positions_and_table()
