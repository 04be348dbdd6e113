"""QK-norm, RoPE and the paged KV write in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from rope_kernels.arguments import FusedArguments, output_places
from rope_kernels.checks.options import finite, flag, one_of
from rope_kernels.checks.tensors import Operand, TensorChecks, require_absent
from rope_kernels.configs import ConfigSource, fused_options
from rope_kernels.devices import Stream
from rope_kernels.dtypes import STORAGE_TYPES
from rope_kernels.ops.text import TextRotaryForward
from rope_kernels.reference.fused import rms_norm, write_cache
from rope_kernels.reference.rotation import TokenAngles, as_heads, rotate_into
from rope_kernels.spec import FusedSpec, Norm

# A thread keeps its share of a normalized head in registers.
MAX_NORMED_HEAD_DIM = 1024


class FusedRoPEForward(TextRotaryForward):
    """Normalizes each Q and K head, rotates it, and writes K and V to a paged cache, reading each input once.

    The norm is `x * rsqrt(mean(x²) + eps) * (weight + weight_offset)`. It and the rotation are FP32, with one
    rounding at the end.

    Args:
        qk_norm: Apply RMSNorm to Q and K. Without it, the results have the bits of `RoPEForward`.
        norm_weights: The norm of Q and K has weights.
        v_norm: Also normalize V, with no weight, on its way to the cache.
        eps: Added to the mean square.
        weight_offset: Added to each weight: 1 for Gemma-3, Qwen3.5 and MiniMax M3.
        cache_dtype: `None` for no cache write, else `dtype` or `torch.float8_e4m3fn`.
        **rope_options: Every option of `RoPEForward`.

    Raises:
        TypeError: An option is of the wrong kind.
        ValueError: The geometry is impossible, or the options contradict each other.

    Examples:
        >>> fused = rk.FusedRoPEForward(
        ...     num_heads=32, num_kv_heads=8, head_dim=128, cache_dtype=torch.bfloat16,
        ...     frequencies=rk.Frequencies(1e6), max_positions=4096,
        ... ).prepare("cpu")
        >>> q, k, v = torch.randn(4, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], dim=1)
        >>> q_weight, k_weight = torch.ones(2, 128, dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.zeros(2, 10, 16, 8, 128, dtype=torch.bfloat16)
        >>> fused.execute(
        ...     q, k, v, positions=torch.arange(4), q_out=q, q_weight=q_weight, k_weight=k_weight,
        ...     k_cache=k_cache, v_cache=v_cache, slots=torch.tensor([16, 17, 18, -1]),
        ... )
        >>> torch.equal(v_cache[1, :3], v[:3])
        True
    """

    _OUTPUTS = output_places(FusedArguments, q_out="q", k_out="k", k_cache=None, v_cache=None)

    def __init__(
        self,
        *,
        qk_norm: bool = True,
        norm_weights: bool = True,
        v_norm: bool = False,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        cache_dtype: torch.dtype | None = None,
        **rope_options: Any,
    ) -> None:
        super().__init__(**rope_options)
        weighted = flag("qk_norm", qk_norm) & flag("norm_weights", norm_weights)
        self._norm = Norm(
            qk_norm, flag("v_norm", v_norm), weighted, finite("eps", eps), finite("weight_offset", weight_offset)
        )
        self._cache_dtype = one_of("cache_dtype", cache_dtype, (None, self._dtype, torch.float8_e4m3fn))
        if eps < 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        if v_norm and cache_dtype is None:
            raise ValueError("v_norm=True needs a cache_dtype, since V is written nowhere else, got None")
        if cache_dtype is not None and not self._k_heads:
            raise ValueError("a cache needs num_kv_heads of at least 1, got 0")
        if (qk_norm or v_norm) and self._rotation.head_dim > MAX_NORMED_HEAD_DIM:
            raise ValueError(
                f"head_dim must be at most {MAX_NORMED_HEAD_DIM} with a norm, got {self._rotation.head_dim}"
            )

    @classmethod
    def from_config(cls, config: ConfigSource, *, layer_type: str | None = None, **overrides: Any) -> Self:
        """Construct the op, with the model's norm. The arguments are those of `RoPEForward.from_config`."""
        return cls(**fused_options(config, layer_type, overrides))

    def execute(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None = None,
        v: torch.Tensor | None = None,
        *,
        positions: torch.Tensor,
        q_out: torch.Tensor,
        k_out: torch.Tensor | None = None,
        q_weight: torch.Tensor | None = None,
        k_weight: torch.Tensor | None = None,
        k_cache: torch.Tensor | None = None,
        v_cache: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
        k_scale: torch.Tensor | None = None,
        v_scale: torch.Tensor | None = None,
        cos_sin: torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Check the arguments and launch one kernel. Errors are those of `RoPEForward.execute`.

        Args:
            q: `[T, num_heads, head_dim]` or `[T, num_heads * head_dim]`, with any token and head strides.
            k: Likewise with `num_kv_heads`.
            v: With a cache, shaped like `k`. It is only read.
            positions: As in `RoPEForward.execute`. A padding row is still normalized, and cached if its slot is valid.
            q_out: Exactly `q`, or a tensor that shares no element with any other argument.
            k_out: Likewise for `k`. With a cache, `None` sends K to the cache alone.
            q_weight: With a weighted norm, `[head_dim]` in `dtype`.
            k_weight: Likewise.
            k_cache: With a cache, `[pages, page_size, num_kv_heads, head_dim]` in `cache_dtype`, with any strides on
                the first three axes. A permuted view gives the head-major layout.
            v_cache: Shaped like `k_cache`.
            slots: With a cache, int32 or int64 `[T]`: page `slot // page_size`, row `slot % page_size`. One that is
                negative or past the cache writes nothing. Tokens that share a slot leave a mix of their values.
            k_scale: With an FP8 cache, a one-element FP32 tensor on the device. The cache holds K divided by it.
                It must lie between 1e-20 and 1e20, which the host cannot check.
            v_scale: Likewise for V.
            cos_sin: As in `RoPEForward.execute`.
            stream: A `torch.cuda.Stream`, a `CUstream` or a handle. By default torch's current stream.
        """
        self._execute(
            (q, q_out, k, k_out, positions, cos_sin, v, q_weight, k_weight, k_cache, v_cache, slots, k_scale, v_scale),
            stream,
        )

    def _spec(self, access: int, in_place: bool) -> FusedSpec:
        rope = super()._spec(access, in_place=False)  # one kernel serves both, and skips what is unchanged
        cache_dtype = None if self._cache_dtype is None else STORAGE_TYPES[self._cache_dtype]
        return FusedSpec(**vars(rope), norm=self._norm, cache_dtype=cache_dtype)

    def _describe(self, checks: TensorChecks, *tensors: Any) -> Sequence[Operand | None]:
        q, q_out, k, k_out, positions, cos_sin, v, q_weight, k_weight, k_cache, v_cache, slots, *scales = tensors
        cached = self._cache_dtype is not None
        operands = self._describe_heads(checks, self._q_heads, q=q, q_out=q_out)
        operands += self._describe_heads(checks, self._k_heads, k=k)
        operands += [None] if cached and k_out is None else self._describe_heads(checks, self._k_heads, k_out=k_out)
        operands += self._describe_angles(checks, positions, cos_sin)
        if not cached:
            require_absent("cache_dtype is None", v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
        operands += self._describe_heads(checks, self._k_heads if cached else 0, v=v)
        operands += self._describe_weights(checks, q_weight, k_weight)
        return [
            *operands,
            *self._describe_cache(checks, k_cache, v_cache, slots),
            *self._describe_scales(checks, *scales),
        ]

    def _describe_weights(self, checks: TensorChecks, q_weight: object, k_weight: object) -> list[Operand | None]:
        if not self._norm.weighted:
            require_absent("qk_norm or norm_weights is False", q_weight=q_weight, k_weight=k_weight)
            return [None, None]
        expected = (self._dtype, self._rotation.head_dim, self._vector)
        if not self._k_heads:
            require_absent("num_kv_heads is 0", k_weight=k_weight)
            return [checks.weight("q_weight", q_weight, *expected), None]
        return [checks.weight("q_weight", q_weight, *expected), checks.weight("k_weight", k_weight, *expected)]

    def _describe_cache(self, checks: TensorChecks, k_cache: Any, v_cache: Any, slots: Any) -> list[Operand | None]:
        if self._cache_dtype is None:
            return [None, None, None]
        shape = ("pages", "page_size", self._k_heads, self._rotation.head_dim)
        return [
            checks.pages("k_cache", k_cache, self._cache_dtype, shape, self._vector),
            checks.pages("v_cache", v_cache, self._cache_dtype, k_cache.shape, self._vector),
            checks.indices("slots", slots, (checks.tokens,)),
        ]

    def _describe_scales(self, checks: TensorChecks, k_scale: object, v_scale: object) -> list[Operand | None]:
        if self._cache_dtype is torch.float8_e4m3fn:
            return [checks.scale("k_scale", k_scale), checks.scale("v_scale", v_scale)]
        require_absent("the cache is not FP8", k_scale=k_scale, v_scale=v_scale)
        return [None, None]

    def _reference(self, *tensors: Any) -> None:
        q, q_out, k, k_out, positions, cos_sin, v, q_weight, k_weight, k_cache, v_cache, slots, k_scale, v_scale = (
            tensors
        )
        angles, head_dim = self._look_up(positions, cos_sin), self._rotation.head_dim
        as_heads(q_out, head_dim).copy_(self._norm_and_rotate(q, q_weight, angles))
        if k is None:
            return
        k = self._norm_and_rotate(k, k_weight, angles)
        if k_out is not None:
            as_heads(k_out, head_dim).copy_(k)
        if self._cache_dtype is not None:
            v = as_heads(v, head_dim)
            write_cache(k_cache, k, slots, k_scale)
            write_cache(v_cache, rms_norm(v, self._norm, None).to(v.dtype) if self._norm.of_v else v, slots, v_scale)

    def _norm_and_rotate(self, x: torch.Tensor, weight: torch.Tensor | None, angles: TokenAngles) -> torch.Tensor:
        x = as_heads(x, self._rotation.head_dim)
        values = rms_norm(x, self._norm, weight) if self._norm.of_qk else x
        result = values.to(x.dtype, copy=True)
        rotate_into(result, values, self._rotation, angles)
        return result
